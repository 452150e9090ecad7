//! A queue pair's transitions, as the attributes that the kernel wants for each.

use rsocket_verbs::{Access, Error, Path, Result, Retries};

use super::{Port, abi};

/// A sender that finds no receive posted waits 0.64 ms before it tries again.
const RECEIVER_NOT_READY_DELAY: u8 = 12;
/// Queue pair numbers and packet sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = 0xff_ffff;

/// The fields that `mask` names are applied. All are in the encodings of [`abi`].
#[derive(Debug, Default)]
pub struct Change {
    pub mask: u32,
    pub state: u8,
    pub port: u8,
    pub access: u32,
    pub partition_index: u16,
    pub route: Route,
    pub mtu: u8,
    pub peer_number: u32,
    pub receive_sequence: u32,
    pub reads_in: u8,
    pub not_ready_delay: u8,
    pub send_sequence: u32,
    pub reads_out: u8,
    pub retries: Retries,
}

#[derive(Debug, Default)]
pub struct Route {
    pub lid: u16,
    pub service_level: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    /// Whether the remaining fields count.
    pub is_global: bool,
    pub gid: [u8; 16],
    pub source_gid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

impl Change {
    pub fn to(state: u8) -> Self {
        Self {
            mask: abi::QP_STATE,
            state,
            ..Self::default()
        }
    }

    pub fn init(port: u8, access: Access) -> Self {
        Self {
            mask: abi::QP_STATE | abi::QP_PORT | abi::QP_PKEY_INDEX | abi::QP_ACCESS_FLAGS,
            port,
            access: (access - Access::LOCAL_WRITE).bits(),
            ..Self::to(abi::QPS_INIT)
        }
    }

    /// `query` asks the card, so it is called only if the path leaves something to the port.
    pub fn ready_to_receive(
        port: u8,
        path: &Path,
        query: impl FnOnce() -> Result<Port>,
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
            mask,
            port,
            partition_index: path.partition_index,
            route: Route {
                lid: path.peer.lid,
                service_level: path.service_level,
                source_path_bits: path.source_path_bits,
                static_rate: path.static_rate,
                is_global,
                gid: path.peer.gid.0,
                source_gid_index: path.source_gid_index,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            mtu,
            peer_number: path.peer.number & NUMBER_MASK,
            receive_sequence: path.peer.sequence & NUMBER_MASK,
            reads_in: path.reads_in,
            not_ready_delay: RECEIVER_NOT_READY_DELAY,
            ..Self::to(abi::QPS_RTR)
        })
    }

    pub fn ready_to_send(sequence: u32, reads_out: u8, retries: Retries) -> Self {
        Self {
            mask: abi::QP_STATE
                | abi::QP_SQ_PSN
                | abi::QP_MAX_QP_RD_ATOMIC
                | abi::QP_TIMEOUT
                | abi::QP_RETRY_CNT
                | abi::QP_RNR_RETRY,
            send_sequence: sequence & NUMBER_MASK,
            reads_out,
            retries,
            ..Self::to(abi::QPS_RTS)
        }
    }
}

pub fn mtu_bytes(code: u8) -> u32 {
    128 << code.clamp(abi::MTU_256, abi::MTU_4096)
}

fn mtu_code(bytes: u32) -> Result<u8> {
    let code = (abi::MTU_256..=abi::MTU_4096).find(|&code| mtu_bytes(code) == bytes);
    code.ok_or(Error::Invalid(
        "a path's MTU is a power of two from 256 to 4096",
    ))
}

#[cfg(test)]
mod tests {
    use rsocket_verbs::Endpoint;

    use super::*;

    const INFINIBAND: u8 = 1;

    fn change(link_layer: u8, flags: u8, adjust: impl FnOnce(&mut Path)) -> Result<Change> {
        let mut path = Path::to(Endpoint::default());
        path.peer.lid = 7;
        adjust(&mut path);
        Change::ready_to_receive(1, &path, || {
            Ok(Port {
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
        let route = change(INFINIBAND, 0, |_| {}).unwrap().route;
        assert_eq!((route.is_global, route.lid), (false, 7));
        for global in [
            change(abi::LINK_LAYER_ETHERNET, 0, |_| {}),
            change(INFINIBAND, abi::QPF_GRH_REQUIRED, |_| {}),
            change(INFINIBAND, 0, |path| path.peer.lid = 0),
            change(INFINIBAND, 0, |path| path.is_global = Some(true)),
        ] {
            assert!(global.unwrap().route.is_global);
        }
    }

    #[test]
    fn the_mtu_is_the_paths_or_else_the_ports() {
        let mtu =
            |bytes| change(INFINIBAND, 0, |path| path.mtu = bytes).map(|it| mtu_bytes(it.mtu));
        assert_eq!(mtu(None).unwrap(), 4096);
        assert_eq!(mtu(Some(1024)).unwrap(), 1024);
        assert!(mtu(Some(1500)).is_err());
    }
}
