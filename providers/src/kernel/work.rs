//! Converts work requests to the encoding that libibverbs and the kernel share, and their
//! completions from it.

use rsocket_verbs::{
    Completion, CompletionKind, Failure, Operation, Payload, RemoteAddress, Segment, SendRequest,
};

use super::abi::{self, WorkCompletion};

/// Bounds the copy of a scatter list that [`without_empty`] makes on the stack.
pub const MAX_SEGMENTS: u32 = 32;

pub struct WorkRequest<'a> {
    pub id: u64,
    pub opcode: u32,
    pub flags: u32,
    /// In network byte order.
    pub immediate: u32,
    pub remote: RemoteAddress,
    pub data: WorkData<'a>,
}

/// The same receive, `count` times.
pub struct Receives<'a> {
    pub id: u64,
    pub into: &'a [Segment],
    pub count: u32,
}

/// A request's payload. Neither the bytes nor any segment is empty, though the list may be.
#[derive(Clone, Copy)]
pub enum WorkData<'a> {
    Inline(&'a [u8]),
    Segments(&'a [Segment]),
}

/// Calls `post` with the request as a driver takes it. Gives `None` for a kind that we do not know.
#[inline]
pub fn translate<T>(
    request: &SendRequest<'_>,
    post: impl FnOnce(&WorkRequest<'_>) -> T,
) -> Option<T> {
    let nowhere = RemoteAddress::default();
    let sends = [abi::WR_SEND, abi::WR_SEND_WITH_IMM];
    let writes = [abi::WR_RDMA_WRITE, abi::WR_RDMA_WRITE_WITH_IMM];
    let (opcodes, remote, immediate) = match request.operation {
        Operation::Send { immediate } => (sends, nowhere, immediate),
        Operation::Write { to, immediate } => (writes, to, immediate),
        Operation::Read { from } => ([abi::WR_RDMA_READ; 2], from, None),
        _ => return None,
    };
    let signal = abi::SEND_SIGNALED * u32::from(request.signalled);
    let post = |flags: u32, data: WorkData<'_>| {
        post(&WorkRequest {
            id: request.id,
            opcode: opcodes[usize::from(immediate.is_some())],
            flags: flags | signal,
            immediate: immediate.unwrap_or(0).to_be(),
            remote,
            data,
        })
    };
    match request.payload {
        // A device with no inline capacity may refuse the flag itself.
        Payload::Inline([]) => Some(post(0, WorkData::Segments(&[]))),
        Payload::Inline(bytes) => Some(post(abi::SEND_INLINE, WorkData::Inline(bytes))),
        Payload::Segments(list) => Some(without_empty(list, |list| {
            post(0, WorkData::Segments(list))
        })),
        _ => None,
    }
}

/// Calls `post` with the list's non-empty segments. Some NICs take a length of zero to mean 2 GiB.
#[inline]
pub fn without_empty<T>(list: &[Segment], post: impl FnOnce(&[Segment]) -> T) -> T {
    let Some(&empty) = list.iter().find(|segment| segment.len == 0) else {
        return post(list);
    };
    let mut kept = [empty; MAX_SEGMENTS as usize];
    let mut count = 0;
    for (place, segment) in kept.iter_mut().zip(list.iter().filter(|it| it.len != 0)) {
        *place = *segment;
        count += 1;
    }
    post(&kept[..count])
}

#[inline]
pub fn completion(entry: &WorkCompletion) -> Completion {
    let (bytes, immediate) = (entry.byte_len, u32::from_be(entry.imm_data));
    // Only the id, the number and the status of a failed entry mean anything.
    let outcome = match (entry.status, entry.opcode) {
        (abi::WC_SUCCESS, abi::WC_SEND) => Ok(CompletionKind::Sent),
        (abi::WC_SUCCESS, abi::WC_RDMA_WRITE) => Ok(CompletionKind::Written),
        (abi::WC_SUCCESS, abi::WC_RDMA_READ) => Ok(CompletionKind::Read),
        (abi::WC_SUCCESS, abi::WC_RECV) => Ok(CompletionKind::Received {
            bytes,
            immediate: (entry.wc_flags & abi::WC_WITH_IMM != 0).then_some(immediate),
        }),
        (abi::WC_SUCCESS, abi::WC_RECV_RDMA_WITH_IMM) => {
            Ok(CompletionKind::WriteArrived { bytes, immediate })
        }
        (abi::WC_SUCCESS, _) => Err(failure(abi::WC_GENERAL_ERR)),
        (status, _) => Err(failure(status)),
    };
    Completion::new(entry.wr_id, entry.qp_num, outcome)
}

fn failure(status: u32) -> Failure {
    match status {
        abi::WC_LOC_LEN_ERR => Failure::LocalLength,
        abi::WC_LOC_PROT_ERR | abi::WC_LOC_ACCESS_ERR => Failure::LocalProtection,
        abi::WC_WR_FLUSH_ERR => Failure::Flushed,
        abi::WC_BAD_RESP_ERR => Failure::BadResponse,
        abi::WC_REM_INV_REQ_ERR => Failure::RemoteInvalidRequest,
        abi::WC_REM_ACCESS_ERR => Failure::RemoteAccess,
        abi::WC_REM_OP_ERR => Failure::RemoteOperation,
        abi::WC_RETRY_EXC_ERR => Failure::RetryExceeded,
        abi::WC_RNR_RETRY_EXC_ERR => Failure::ReceiverNotReady,
        _ => Failure::Device {
            status: status.try_into().unwrap_or(u8::MAX),
        },
    }
}
