//! The commands and responses of the kernel's uverbs interface, as `<rdma/ib_user_verbs.h>` has
//! them. Commands begin with the address of their response, which the kernel ignores when they come
//! by `ioctl`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

rsocket_sys::c_layout! {
    #![derive(FromBytes, IntoBytes, Immutable)]

    const IOCTL: u32 = rustix::ioctl::opcode::read_write::<IoctlHeader>(0x1b, 1) as _ => "RDMA_VERBS_IOCTL";
    const OBJECT_DEVICE: u16 = 0 => "UVERBS_OBJECT_DEVICE";
    const METHOD_INVOKE_WRITE: u16 = 0 => "UVERBS_METHOD_INVOKE_WRITE";
    const METHOD_QUERY_GID_TABLE: u16 = 5 => "UVERBS_METHOD_QUERY_GID_TABLE";
    const ATTR_F_MANDATORY: u16 = 1 => "UVERBS_ATTR_F_MANDATORY";
    const ATTR_CORE_IN: u16 = 0 => "UVERBS_ATTR_CORE_IN";
    const ATTR_CORE_OUT: u16 = 1 => "UVERBS_ATTR_CORE_OUT";
    const ATTR_WRITE_CMD: u16 = 2 => "UVERBS_ATTR_WRITE_CMD";
    const ATTR_UHW_OUT: u16 = 0x1001 => "UVERBS_ATTR_UHW_OUT";
    const ATTR_QUERY_GID_TABLE_ENTRY_SIZE: u16 = 0 => "UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE";
    const ATTR_QUERY_GID_TABLE_RESP_ENTRIES: u16 = 2 => "UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES";
    const ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES: u16 = 3 => "UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES";

    const GET_CONTEXT: u64 = 0 => "IB_USER_VERBS_CMD_GET_CONTEXT";
    const QUERY_DEVICE: u64 = 1 => "IB_USER_VERBS_CMD_QUERY_DEVICE";
    const QUERY_PORT: u64 = 2 => "IB_USER_VERBS_CMD_QUERY_PORT";
    const ALLOC_PD: u64 = 3 => "IB_USER_VERBS_CMD_ALLOC_PD";
    const DEALLOC_PD: u64 = 4 => "IB_USER_VERBS_CMD_DEALLOC_PD";
    const REG_MR: u64 = 9 => "IB_USER_VERBS_CMD_REG_MR";
    const DEREG_MR: u64 = 13 => "IB_USER_VERBS_CMD_DEREG_MR";
    const CREATE_COMP_CHANNEL: u64 = 17 => "IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL";
    const CREATE_CQ: u64 = 18 => "IB_USER_VERBS_CMD_CREATE_CQ";
    const DESTROY_CQ: u64 = 20 => "IB_USER_VERBS_CMD_DESTROY_CQ";
    const REQ_NOTIFY_CQ: u64 = 23 => "IB_USER_VERBS_CMD_REQ_NOTIFY_CQ";
    const CREATE_QP: u64 = 24 => "IB_USER_VERBS_CMD_CREATE_QP";
    const MODIFY_QP: u64 = 26 => "IB_USER_VERBS_CMD_MODIFY_QP";
    const DESTROY_QP: u64 = 27 => "IB_USER_VERBS_CMD_DESTROY_QP";
    const POST_SEND: u64 = 28 => "IB_USER_VERBS_CMD_POST_SEND";

    struct IoctlHeader => "ib_uverbs_ioctl_hdr" {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }

    struct Attribute => "ib_uverbs_attr" {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        data: u64,
    }

    struct AsyncEvent => "ib_uverbs_async_event_desc" {
        element: u64,
        event_type: u32,
        reserved: u32,
    }

    struct CompletionEvent => "ib_uverbs_comp_event_desc" {
        cq_handle: u64,
    }

    struct GetContextResponse => "ib_uverbs_get_context_resp" {
        async_fd: i32,
        num_comp_vectors: u32,
    }

    struct QueryDeviceResponse => "ib_uverbs_query_device_resp" {
        _identity_and_max_qp: [u64; 7],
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
        reserved: [u8; 4],
    }

    struct QueryPort => "ib_uverbs_query_port" {
        response: u64,
        port_num: u8,
        reserved: [u8; 7],
    }

    struct QueryPortResponse => "ib_uverbs_query_port_resp" {
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        gid_tbl_len: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        _physical: [u8; 8],
        link_layer: u8,
        flags: u8,
        reserved: u8,
    }

    struct AllocPdResponse => "ib_uverbs_alloc_pd_resp" {
        pd_handle: u32,
    }

    struct RegMr => "ib_uverbs_reg_mr" {
        response: u64,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    struct RegMrResponse => "ib_uverbs_reg_mr_resp" {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct CreateChannelResponse => "ib_uverbs_create_comp_channel_resp" {
        fd: i32,
    }

    struct CreateCq => "ib_uverbs_create_cq" {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }

    struct CreateCqResponse => "ib_uverbs_create_cq_resp" {
        cq_handle: u32,
        cqe: u32,
    }

    struct ReqNotifyCq => "ib_uverbs_req_notify_cq" {
        cq_handle: u32,
        solicited_only: u32,
    }

    struct DestroyCq => "ib_uverbs_destroy_cq" {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }

    struct DestroyCqResponse => "ib_uverbs_destroy_cq_resp" {
        comp_events_reported: u32,
        async_events_reported: u32,
    }

    struct CreateQp => "ib_uverbs_create_qp" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
    }

    struct CreateQpResponse => "ib_uverbs_create_qp_resp" {
        qp_handle: u32,
        qpn: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        reserved: u32,
    }

    struct DestroyQp => "ib_uverbs_destroy_qp" {
        response: u64,
        qp_handle: u32,
        reserved: u32,
    }

    struct DestroyQpResponse => "ib_uverbs_destroy_qp_resp" {
        events_reported: u32,
    }

    struct SendRequest => "ib_uverbs_send_wr" {
        _contents: [u64; 7],
    }

    struct PostSend => "ib_uverbs_post_send" {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }

    struct PostSendResponse => "ib_uverbs_post_send_resp" {
        bad_wr: u32,
    }
}
