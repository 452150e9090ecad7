//! The structures of libibverbs that we fill in or read, as `<infiniband/verbs.h>` has them.

use std::ffi::{c_int, c_void};

use rsocket_verbs::Segment;
use zerocopy::FromZeros;

use crate::kernel::abi::WorkCompletion;
use crate::kernel::transition::ModifyQp;

// A completion queue's tag travels in a pointer.
const _: () = assert!(size_of::<usize>() == size_of::<u64>());

pub enum Device {}
pub enum Pd {}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Element {
    pub qp: *mut Qp,
    pub port_num: c_int,
}

type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut WorkCompletion) -> c_int;
type ReqNotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
type Post<W> = unsafe extern "C" fn(*mut Qp, *mut W, *mut *mut W) -> c_int;

rsocket_sys::c_layout! {
    #![derive(Clone, Copy)]

    /// The data path has no symbols: the header calls the driver through this table.
    struct Operations => "ibv_context_ops" {
        _before_poll: [usize; 11],
        poll_cq: PollCq,
        req_notify_cq: ReqNotifyCq,
        _before_post: [usize; 12],
        post_send: Post<SendWr>,
        post_recv: Post<RecvWr>,
        _after_post: [usize; 5],
    }

    struct Context => "ibv_context" {
        device: *mut Device,
        ops: Operations,
        cmd_fd: c_int,
        async_fd: c_int,
    } .. "locks"

    struct CompChannel => "ibv_comp_channel" {
        context: *mut Context,
        fd: c_int,
        refcnt: c_int,
    }

    struct Cq => "ibv_cq" {
        context: *mut Context,
    } .. "handles and locks"

    struct Qp => "ibv_qp" {
        context: *mut Context,
        qp_context: usize,
        _domain_and_queues: [usize; 4],
        handle: u32,
        qp_num: u32,
    } .. "state and locks"

    struct Mr => "ibv_mr" {
        _domain_and_range: [usize; 4],
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    #[derive(FromZeros)]
    struct DeviceAttr => "ibv_device_attr" {
        _identity_and_max_qp: [u64; 14],
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        _max_sge_rd_and_max_cq: [u32; 2],
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        _other_read_limits: [u32; 2],
        max_qp_init_rd_atom: u32,
        _other_limits: [u8; 67],
        phys_port_cnt: u8,
    }

    #[derive(FromZeros)]
    struct PortAttr => "ibv_port_attr" {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        _physical: [u8; 8],
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        _spare: [u32; 8],
    } .. "later versions add fields, which `_spare` has room for"

    struct AsyncEvent => "ibv_async_event" {
        element: Element,
        event_type: u32,
    }

    #[derive(FromZeros)]
    struct QpCap => "ibv_qp_cap" {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    #[derive(FromZeros)]
    struct QpInitAttr => "ibv_qp_init_attr" {
        qp_context: usize,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut c_void,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    #[derive(FromZeros)]
    struct GlobalRoute => "ibv_global_route" {
        _alignment: [u64; 0],
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    #[derive(FromZeros)]
    struct AhAttr => "ibv_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    #[derive(FromZeros)]
    struct QpAttr => "ibv_qp_attr" {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: QpCap,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    #[derive(FromZeros)]
    struct SendWr => "ibv_send_wr" {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *const Segment,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr: u64 => "wr.rdma.remote_addr",
        rkey: u32 => "wr.rdma.rkey",
        _other_operations: [u32; 19],
    }

    #[derive(FromZeros)]
    struct RecvWr => "ibv_recv_wr" {
        wr_id: u64,
        next: *mut RecvWr,
        sg_list: *const Segment,
        num_sge: c_int,
    }
}

/// Converts the kernel's form of a queue pair transition to libibverbs's.
pub fn qp_attributes(change: &ModifyQp) -> QpAttr {
    let route = &change.dest;
    QpAttr {
        qp_state: change.qp_state.into(),
        path_mtu: change.path_mtu.into(),
        rq_psn: change.rq_psn,
        sq_psn: change.sq_psn,
        dest_qp_num: change.dest_qp_num,
        qp_access_flags: change.qp_access_flags,
        ah_attr: AhAttr {
            grh: GlobalRoute {
                _alignment: [],
                dgid: route.dgid,
                flow_label: route.flow_label,
                sgid_index: route.sgid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            },
            dlid: route.dlid,
            sl: route.sl,
            src_path_bits: route.src_path_bits,
            static_rate: route.static_rate,
            is_global: route.is_global,
            port_num: route.port_num,
        },
        pkey_index: change.pkey_index,
        max_rd_atomic: change.max_rd_atomic,
        max_dest_rd_atomic: change.max_dest_rd_atomic,
        min_rnr_timer: change.min_rnr_timer,
        port_num: change.port_num,
        timeout: change.timeout,
        retry_cnt: change.retry_cnt,
        rnr_retry: change.rnr_retry,
        ..FromZeros::new_zeroed()
    }
}
