//! What Soft-RoCE adds to the kernel's uverbs interface, as `<rdma/rdma_user_rxe.h>` has it: the
//! queues that it shares with us, and their entries.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of this interface, as sysfs gives it.
pub const VERSION: u32 = 2;

rsocket_sys::c_layout! {
    #![derive(FromBytes, IntoBytes, Immutable)]

    const DRIVER_ID: u32 = 14 => "RDMA_DRIVER_RXE";

    struct MapInfo => "mminfo" {
        offset: u64,
        size: u32,
        pad: u32,
    }

    struct CreateCqResponse => "rxe_create_cq_resp" {
        mi: MapInfo,
    }

    struct CreateQpResponse => "rxe_create_qp_resp" {
        rq_mi: MapInfo,
        sq_mi: MapInfo,
    }

    /// The entries follow.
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
    struct Transfer => "rxe_dma_info" {
        length: u32,
        resid: u32,
        cur_sge: u32,
        num_sge: u32,
        sge_offset: u32,
        reserved: u32,
    }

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

    struct ReceiveEntry => "rxe_recv_wqe" {
        wr_id: u64,
        _reserved: u64,
        dma: Transfer,
    }
}
