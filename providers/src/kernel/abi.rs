//! The constants and structures that libibverbs and the kernel's uverbs interface have in common.

use zerocopy::{FromBytes, Immutable, IntoBytes};

rsocket_sys::c_layout! {
    #![derive(Clone, FromBytes, IntoBytes, Immutable)]

    const QPS_RESET: u8 = 0 => "IBV_QPS_RESET";
    const QPS_INIT: u8 = 1 => "IBV_QPS_INIT";
    const QPS_RTR: u8 = 2 => "IBV_QPS_RTR";
    const QPS_RTS: u8 = 3 => "IBV_QPS_RTS";
    const QPS_ERR: u8 = 6 => "IBV_QPS_ERR";

    const QPT_RC: u8 = 2 => "IBV_QPT_RC";

    const QP_STATE: u32 = 1 => "IBV_QP_STATE";
    const QP_ACCESS_FLAGS: u32 = 1 << 3 => "IBV_QP_ACCESS_FLAGS";
    const QP_PKEY_INDEX: u32 = 1 << 4 => "IBV_QP_PKEY_INDEX";
    const QP_PORT: u32 = 1 << 5 => "IBV_QP_PORT";
    const QP_AV: u32 = 1 << 7 => "IBV_QP_AV";
    const QP_PATH_MTU: u32 = 1 << 8 => "IBV_QP_PATH_MTU";
    const QP_TIMEOUT: u32 = 1 << 9 => "IBV_QP_TIMEOUT";
    const QP_RETRY_CNT: u32 = 1 << 10 => "IBV_QP_RETRY_CNT";
    const QP_RNR_RETRY: u32 = 1 << 11 => "IBV_QP_RNR_RETRY";
    const QP_RQ_PSN: u32 = 1 << 12 => "IBV_QP_RQ_PSN";
    const QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13 => "IBV_QP_MAX_QP_RD_ATOMIC";
    const QP_MIN_RNR_TIMER: u32 = 1 << 15 => "IBV_QP_MIN_RNR_TIMER";
    const QP_SQ_PSN: u32 = 1 << 16 => "IBV_QP_SQ_PSN";
    const QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17 => "IBV_QP_MAX_DEST_RD_ATOMIC";
    const QP_DEST_QPN: u32 = 1 << 20 => "IBV_QP_DEST_QPN";

    const MTU_256: u8 = 1 => "IBV_MTU_256";
    const MTU_4096: u8 = 5 => "IBV_MTU_4096";

    const PORT_INIT: u8 = 2 => "IBV_PORT_INIT";
    const PORT_ARMED: u8 = 3 => "IBV_PORT_ARMED";
    const PORT_ACTIVE: u8 = 4 => "IBV_PORT_ACTIVE";
    const PORT_ACTIVE_DEFER: u8 = 5 => "IBV_PORT_ACTIVE_DEFER";

    const LINK_LAYER_ETHERNET: u8 = 2 => "IBV_LINK_LAYER_ETHERNET";
    const QPF_GRH_REQUIRED: u8 = 1 => "IBV_QPF_GRH_REQUIRED";
    const NODE_RNIC: u8 = 4 => "IBV_NODE_RNIC";

    const WR_RDMA_WRITE: u32 = 0 => "IBV_WR_RDMA_WRITE";
    const WR_RDMA_WRITE_WITH_IMM: u32 = 1 => "IBV_WR_RDMA_WRITE_WITH_IMM";
    const WR_SEND: u32 = 2 => "IBV_WR_SEND";
    const WR_SEND_WITH_IMM: u32 = 3 => "IBV_WR_SEND_WITH_IMM";
    const WR_RDMA_READ: u32 = 4 => "IBV_WR_RDMA_READ";

    const SEND_SIGNALED: u32 = 1 << 1 => "IBV_SEND_SIGNALED";
    const SEND_INLINE: u32 = 1 << 3 => "IBV_SEND_INLINE";

    const WC_SEND: u32 = 0 => "IBV_WC_SEND";
    const WC_RDMA_WRITE: u32 = 1 => "IBV_WC_RDMA_WRITE";
    const WC_RDMA_READ: u32 = 2 => "IBV_WC_RDMA_READ";
    const WC_RECV: u32 = 128 => "IBV_WC_RECV";
    const WC_RECV_RDMA_WITH_IMM: u32 = 129 => "IBV_WC_RECV_RDMA_WITH_IMM";
    const WC_WITH_IMM: u32 = 1 << 1 => "IBV_WC_WITH_IMM";

    const WC_SUCCESS: u32 = 0 => "IBV_WC_SUCCESS";
    const WC_LOC_LEN_ERR: u32 = 1 => "IBV_WC_LOC_LEN_ERR";
    const WC_LOC_PROT_ERR: u32 = 4 => "IBV_WC_LOC_PROT_ERR";
    const WC_WR_FLUSH_ERR: u32 = 5 => "IBV_WC_WR_FLUSH_ERR";
    const WC_BAD_RESP_ERR: u32 = 7 => "IBV_WC_BAD_RESP_ERR";
    const WC_LOC_ACCESS_ERR: u32 = 8 => "IBV_WC_LOC_ACCESS_ERR";
    const WC_REM_INV_REQ_ERR: u32 = 9 => "IBV_WC_REM_INV_REQ_ERR";
    const WC_REM_ACCESS_ERR: u32 = 10 => "IBV_WC_REM_ACCESS_ERR";
    const WC_REM_OP_ERR: u32 = 11 => "IBV_WC_REM_OP_ERR";
    const WC_RETRY_EXC_ERR: u32 = 12 => "IBV_WC_RETRY_EXC_ERR";
    const WC_RNR_RETRY_EXC_ERR: u32 = 13 => "IBV_WC_RNR_RETRY_EXC_ERR";
    const WC_GENERAL_ERR: u32 = 21 => "IBV_WC_GENERAL_ERR";

    const EVENT_CQ_ERR: u32 = 0 => "IBV_EVENT_CQ_ERR";
    const EVENT_QP_FATAL: u32 = 1 => "IBV_EVENT_QP_FATAL";
    const EVENT_QP_REQ_ERR: u32 = 2 => "IBV_EVENT_QP_REQ_ERR";
    const EVENT_QP_ACCESS_ERR: u32 = 3 => "IBV_EVENT_QP_ACCESS_ERR";
    const EVENT_DEVICE_FATAL: u32 = 8 => "IBV_EVENT_DEVICE_FATAL";
    const EVENT_PORT_ACTIVE: u32 = 9 => "IBV_EVENT_PORT_ACTIVE";
    const EVENT_PORT_ERR: u32 = 10 => "IBV_EVENT_PORT_ERR";
    const EVENT_LID_CHANGE: u32 = 11 => "IBV_EVENT_LID_CHANGE";
    const EVENT_PKEY_CHANGE: u32 = 12 => "IBV_EVENT_PKEY_CHANGE";
    const EVENT_SM_CHANGE: u32 = 13 => "IBV_EVENT_SM_CHANGE";
    const EVENT_CLIENT_REREGISTER: u32 = 17 => "IBV_EVENT_CLIENT_REREGISTER";
    const EVENT_GID_CHANGE: u32 = 18 => "IBV_EVENT_GID_CHANGE";

    struct WorkCompletion => "ibv_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _addressing: [u8; 8],
    }

    struct GidEntry => "ibv_gid_entry" {
        gid: [u8; 16],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
}
