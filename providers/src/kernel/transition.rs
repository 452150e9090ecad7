//! Encodes a queue pair's transitions as the kernel's `MODIFY_QP` command, which `rxe` sends as it
//! is and `ibverbs` converts.

use rsocket_verbs::{Access, Error, Path, Result, Retries};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi;

/// A sender that finds no receive posted waits 0.64 ms before it tries again.
const RECEIVER_NOT_READY_DELAY: u8 = 12;
/// Queue pair numbers and packet sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = 0xff_ffff;

rsocket_sys::c_layout! {
    #![derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]

    struct Destination => "ib_uverbs_qp_dest" {
        dgid: [u8; 16],
        flow_label: u32,
        dlid: u16,
        reserved: u16,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    /// Only the fields that `attr_mask` names are applied.
    struct ModifyQp => "ib_uverbs_modify_qp" {
        dest: Destination,
        alt_dest: Destination,
        qp_handle: u32,
        attr_mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        en_sqd_async_notify: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 2],
    }
}

/// A port's attributes, in the encodings of [`super::abi`].
pub struct RawPort {
    pub state: u8,
    pub link_layer: u8,
    pub flags: u8,
    pub mtu: u8,
    pub max_message: u32,
    pub lid: u16,
    pub gid_table_len: u32,
}

impl ModifyQp {
    pub fn to(state: u8) -> Self {
        Self {
            attr_mask: abi::QP_STATE,
            qp_state: state,
            ..Self::new_zeroed()
        }
    }

    pub fn init(port: u8, access: Access) -> Self {
        Self {
            attr_mask: abi::QP_STATE | abi::QP_PORT | abi::QP_PKEY_INDEX | abi::QP_ACCESS_FLAGS,
            port_num: port,
            qp_access_flags: (access - Access::LOCAL_WRITE).bits(),
            ..Self::to(abi::QPS_INIT)
        }
    }

    /// `query` costs a command to the NIC, so it is called only if `path` leaves the MTU or the
    /// routing header to the port.
    pub fn ready_to_receive(
        port: u8,
        path: &Path,
        query: impl FnOnce() -> Result<RawPort>,
    ) -> Result<Self> {
        let mtu = path.mtu.map(mtu_code).transpose()?;
        let (mtu, is_global) = match (mtu, path.is_global) {
            (Some(mtu), Some(is_global)) => (mtu, is_global),
            (mtu, is_global) => {
                let port = query()?;
                let needs_header = port.link_layer == abi::LINK_LAYER_ETHERNET
                    || port.flags & abi::QPF_GRH_REQUIRED != 0
                    || path.peer.lid == 0;
                (mtu.unwrap_or(port.mtu), is_global.unwrap_or(needs_header))
            }
        };
        let mut mask = abi::QP_STATE
            | abi::QP_AV
            | abi::QP_PATH_MTU
            | abi::QP_DEST_QPN
            | abi::QP_RQ_PSN
            | abi::QP_MAX_DEST_RD_ATOMIC
            | abi::QP_MIN_RNR_TIMER;
        if path.partition_index != 0 {
            mask |= abi::QP_PKEY_INDEX;
        }
        Ok(Self {
            attr_mask: mask,
            port_num: port,
            pkey_index: path.partition_index,
            dest: Destination {
                dgid: path.peer.gid.0,
                flow_label: path.flow_label,
                dlid: path.peer.lid,
                reserved: 0,
                sgid_index: path.source_gid_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
                sl: path.service_level,
                src_path_bits: path.source_path_bits,
                static_rate: path.static_rate,
                is_global: is_global.into(),
                port_num: port,
            },
            path_mtu: mtu,
            dest_qp_num: path.peer.number & NUMBER_MASK,
            rq_psn: path.peer.sequence & NUMBER_MASK,
            max_dest_rd_atomic: path.reads_in,
            min_rnr_timer: RECEIVER_NOT_READY_DELAY,
            ..Self::to(abi::QPS_RTR)
        })
    }

    pub fn ready_to_send(sequence: u32, reads_out: u8, retries: Retries) -> Self {
        Self {
            attr_mask: abi::QP_STATE
                | abi::QP_SQ_PSN
                | abi::QP_MAX_QP_RD_ATOMIC
                | abi::QP_TIMEOUT
                | abi::QP_RETRY_CNT
                | abi::QP_RNR_RETRY,
            sq_psn: sequence & NUMBER_MASK,
            max_rd_atomic: reads_out,
            timeout: retries.timeout,
            retry_cnt: retries.transport,
            rnr_retry: retries.receiver_not_ready,
            ..Self::to(abi::QPS_RTS)
        }
    }
}

pub fn mtu_bytes(code: u8) -> u32 {
    128 << code.clamp(abi::MTU_256, abi::MTU_4096)
}

fn mtu_code(bytes: u32) -> Result<u8> {
    let code = (abi::MTU_256..=abi::MTU_4096).find(|&code| mtu_bytes(code) == bytes);
    let unfit = Error::Invalid("a path's MTU is a power of two from 256 to 4096");
    code.ok_or(unfit)
}

#[cfg(test)]
mod tests {
    use rsocket_verbs::Endpoint;

    use super::*;

    const INFINIBAND: u8 = 1;

    fn change(link_layer: u8, flags: u8, adjust: impl FnOnce(&mut Path)) -> Result<ModifyQp> {
        let mut path = Path::to(Endpoint::default());
        path.peer.lid = 7;
        adjust(&mut path);
        ModifyQp::ready_to_receive(1, &path, || {
            Ok(RawPort {
                state: abi::PORT_ACTIVE,
                link_layer,
                flags,
                mtu: abi::MTU_4096,
                max_message: 1 << 30,
                lid: 3,
                gid_table_len: 1,
            })
        })
    }

    #[test]
    fn infiniband_routes_by_lid_unless_something_needs_a_routing_header() {
        let route = change(INFINIBAND, 0, |_| {}).unwrap().dest;
        assert_eq!((route.is_global, route.dlid), (0, 7));
        for global in [
            change(abi::LINK_LAYER_ETHERNET, 0, |_| {}),
            change(INFINIBAND, abi::QPF_GRH_REQUIRED, |_| {}),
            change(INFINIBAND, 0, |path| path.peer.lid = 0),
            change(INFINIBAND, 0, |path| path.is_global = Some(true)),
        ] {
            assert_eq!(global.unwrap().dest.is_global, 1);
        }
    }

    #[test]
    fn the_mtu_is_the_paths_or_else_the_ports() {
        let mtu =
            |bytes| change(INFINIBAND, 0, |path| path.mtu = bytes).map(|it| mtu_bytes(it.path_mtu));
        assert_eq!(mtu(None).unwrap(), 4096);
        assert_eq!(mtu(Some(1024)).unwrap(), 1024);
        assert!(mtu(Some(1500)).is_err());
    }
}
