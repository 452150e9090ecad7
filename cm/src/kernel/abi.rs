//! The commands and responses of the kernel's connection manager, from `<rdma/rdma_user_cm.h>`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel's `rdma_cm_event_type`, which it does not export in a header.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
}

/// The kernel's `ib_qp_state`, which no header exports either.
pub mod state {
    pub const INIT: u32 = 1;
    pub const READY_TO_RECEIVE: u32 = 2;
    pub const READY_TO_SEND: u32 = 3;
}

/// A `sockaddr_storage`.
pub type Storage = [u8; 128];

rsocket_sys::c_layout! {
    #![derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]

    const CREATE_ID: u32 = 0 => "RDMA_USER_CM_CMD_CREATE_ID";
    const DESTROY_ID: u32 = 1 => "RDMA_USER_CM_CMD_DESTROY_ID";
    const RESOLVE_ROUTE: u32 = 4 => "RDMA_USER_CM_CMD_RESOLVE_ROUTE";
    const CONNECT: u32 = 6 => "RDMA_USER_CM_CMD_CONNECT";
    const LISTEN: u32 = 7 => "RDMA_USER_CM_CMD_LISTEN";
    const ACCEPT: u32 = 8 => "RDMA_USER_CM_CMD_ACCEPT";
    const REJECT: u32 = 9 => "RDMA_USER_CM_CMD_REJECT";
    const DISCONNECT: u32 = 10 => "RDMA_USER_CM_CMD_DISCONNECT";
    const INIT_QP_ATTR: u32 = 11 => "RDMA_USER_CM_CMD_INIT_QP_ATTR";
    const GET_EVENT: u32 = 12 => "RDMA_USER_CM_CMD_GET_EVENT";
    const SET_OPTION: u32 = 14 => "RDMA_USER_CM_CMD_SET_OPTION";
    const MIGRATE_ID: u32 = 18 => "RDMA_USER_CM_CMD_MIGRATE_ID";
    const QUERY: u32 = 19 => "RDMA_USER_CM_CMD_QUERY";
    const BIND: u32 = 20 => "RDMA_USER_CM_CMD_BIND";
    const RESOLVE_ADDR: u32 = 21 => "RDMA_USER_CM_CMD_RESOLVE_ADDR";

    const PORT_SPACE: u16 = 0x106 => "RDMA_PS_TCP";
    const QUERY_ADDR: u32 = 0 => "RDMA_USER_CM_QUERY_ADDR";
    const QUERY_PATH: u32 = 1 => "RDMA_USER_CM_QUERY_PATH";

    const LEVEL_ID: u32 = 0 => "RDMA_OPTION_ID";
    const LEVEL_IB: u32 = 1 => "RDMA_OPTION_IB";
    const TOS: u32 = 0 => "RDMA_OPTION_ID_TOS";
    const REUSEADDR: u32 = 1 => "RDMA_OPTION_ID_REUSEADDR";
    const AFONLY: u32 = 2 => "RDMA_OPTION_ID_AFONLY";
    const IB_PATH: u32 = 1 => "RDMA_OPTION_IB_PATH";
    const PRIMARY_PATH: u32 = 0x2b => "IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL";

    struct Header => "rdma_ucm_cmd_hdr" { cmd: u32, r#in: u16, out: u16 }
    struct CreateId => "rdma_ucm_create_id" {
        uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5],
    }
    struct Created => "rdma_ucm_create_id_resp" { id: u32 }
    struct DestroyId => "rdma_ucm_destroy_id" { response: u64, id: u32, reserved: u32 }
    struct Destroyed => "rdma_ucm_destroy_id_resp" { events_reported: u32 }
    struct MigrateId => "rdma_ucm_migrate_id" { response: u64, id: u32, fd: u32 }
    struct Migrated => "rdma_ucm_migrate_resp" { events_reported: u32 }
    struct SetOption => "rdma_ucm_set_option" {
        optval: u64, id: u32, level: u32, optname: u32, optlen: u32,
    }
    struct Bind => "rdma_ucm_bind" { id: u32, addr_size: u16, reserved: u16, addr: Storage }
    struct Listen => "rdma_ucm_listen" { id: u32, backlog: u32 }
    struct ResolveAddress => "rdma_ucm_resolve_addr" {
        id: u32, timeout_ms: u32, src_size: u16, dst_size: u16, reserved: u32,
        src_addr: Storage, dst_addr: Storage,
    }
    struct ResolveRoute => "rdma_ucm_resolve_route" { id: u32, timeout_ms: u32 }

    struct Query => "rdma_ucm_query" { response: u64, id: u32, option: u32 }
    struct Addresses => "rdma_ucm_query_addr_resp" {
        node_guid: u64, port_num: u8, reserved: u8, pkey: u16, src_size: u16, dst_size: u16,
        src_addr: Storage, dst_addr: Storage, ibdev_index: u32, reserved1: u32,
    }
    struct PathCount => "rdma_ucm_query_path_resp" { num_paths: u32, reserved: u32 }
    struct PathData => "ib_path_rec_data" { flags: u32, reserved: u32, path_rec: [u8; 64] }

    struct Parameters => "rdma_ucm_conn_param" {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    struct Connect => "rdma_ucm_connect" {
        conn_param: Parameters, id: u32, reserved: u32, ece: [u32; 2],
    }
    struct Accept => "rdma_ucm_accept" {
        uid: u64, conn_param: Parameters, id: u32, reserved: u32, ece: [u32; 2],
    }
    struct Reject => "rdma_ucm_reject" {
        id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256],
    }
    struct Disconnect => "rdma_ucm_disconnect" { id: u32 }

    struct GetEvent => "rdma_ucm_get_event" { response: u64 }
    struct Event => "rdma_ucm_event_resp" {
        uid: u64, id: u32, event: u32, status: i32, param: EventParameters, reserved: u32,
        ece: [u32; 2],
    }

    struct InitPair => "rdma_ucm_init_qp_attr" { response: u64, id: u32, qp_state: u32 }
    struct GlobalRoute => "ib_uverbs_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8,
    }
    struct Vector => "ib_uverbs_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved: u8,
    }
    struct PairAttributes => "ib_uverbs_qp_attr" {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: Vector, alt_ah_attr: Vector,
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8,
        sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port_num: u8,
        alt_timeout: u8, reserved: [u8; 5],
    }
}

/// A union, whose larger member is for datagrams.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EventParameters {
    pub conn: Parameters,
    rest: [u8; 32],
}

/// The answer to [`QUERY_PATH`], with room for the primary path alone.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Paths {
    pub count: PathCount,
    pub primary: PathData,
}

impl Event {
    /// The private data, padded to the message's limit: the wire does not say how much was filled.
    pub fn private_data(&self) -> Vec<u8> {
        let parameters = &self.param.conn;
        parameters.private_data[..parameters.private_data_len.into()].to_vec()
    }
}

#[test]
fn structures_and_constants_match_the_kernels_header() {
    let checked = rsocket_sys::layout::check(&["rdma/rdma_user_cm.h"], &facts());
    assert_eq!(checked, Ok(()));
}
