//! What Soft-RoCE adds to uverbs: the queues that it shares with us, and their entries.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::kernel::layout::c_layout;

c_layout! {
    const DRIVER_ID: u32 = 14 => "RDMA_DRIVER_RXE";

    #[derive(FromBytes, IntoBytes, Immutable)]
    struct MapInfo => "mminfo" {
        offset: u64,
        size: u32,
        pad: u32,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    struct CreateCqResponse => "rxe_create_cq_resp" {
        mi: MapInfo,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    struct CreateQpResponse => "rxe_create_qp_resp" {
        rq_mi: MapInfo,
        sq_mi: MapInfo,
    }

    /// The entries follow.
    #[derive(FromBytes, IntoBytes, Immutable)]
    struct QueueHeader => "rxe_queue_buf" {
        log2_elem_size: u32,
        index_mask: u32,
        pad_1: [u32; 30],
        producer_index: u32,
        pad_2: [u32; 31],
        consumer_index: u32,
        pad_3: [u32; 31],
    }

    /// The segments, or the inline bytes, follow.
    #[derive(FromBytes, IntoBytes, Immutable)]
    struct Transfer => "rxe_dma_info" {
        length: u32,
        resid: u32,
        cur_sge: u32,
        num_sge: u32,
        sge_offset: u32,
        reserved: u32,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    struct SendEntry => "rxe_send_wqe" {
        wr_id: u64 => "wr.wr_id",
        _num_sge: u32,
        opcode: u32 => "wr.opcode",
        send_flags: u32 => "wr.send_flags",
        imm_data: u32 => "wr.ex.imm_data",
        remote_addr: u64 => "wr.wr.rdma.remote_addr",
        rkey: u32 => "wr.wr.rdma.rkey",
        _other_operations: [u32; 27],
        status: u32,
        state: u32,
        iova: u64,
        _progress: [u32; 6],
        dma: Transfer,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    struct ReceiveEntry => "rxe_recv_wqe" {
        wr_id: u64,
        _reserved: u64,
        dma: Transfer,
    }
}
