//! Reads an io_uring's submission queue, through a mapping of our own, before the kernel does. An
//! entry there can use a socket with no call that a hook would see.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU32};

use libc::{c_int, epoll_event, msghdr};
use linux_raw_sys::io_uring::io_uring_op::*;
pub use linux_raw_sys::io_uring::io_uring_params as Parameters;
use linux_raw_sys::io_uring::io_uring_register_op::*;
use linux_raw_sys::io_uring::io_uring_sqe_flags_bit::*;
use linux_raw_sys::io_uring::*;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

pub const ENTER_GETEVENTS: u32 = IORING_ENTER_GETEVENTS;
pub const ENTER_REGISTERED_RING: u32 = IORING_ENTER_REGISTERED_RING;

/// The set-up flags that leave the queue where we map it, and let the kernel take entries only during
/// `io_uring_enter`.
const KNOWN_FLAGS: u32 = (2 * IORING_SETUP_HYBRID_IOPOLL - 1)
    & !(IORING_SETUP_SQPOLL | IORING_SETUP_NO_MMAP | IORING_SETUP_REGISTERED_FD_ONLY);
const FIXED_FILE: u8 = 1 << IOSQE_FIXED_FILE_BIT as u8;
const DRAIN: u8 = 1 << IOSQE_IO_DRAIN_BIT as u8;
const LINKS: u8 = 1 << IOSQE_IO_LINK_BIT as u8 | 1 << IOSQE_IO_HARDLINK_BIT as u8;

/// Operations whose `fd` field is unused, or holds something else.
const WITHOUT_DESCRIPTOR: [io_uring_op; 16] = [
    IORING_OP_NOP,
    IORING_OP_POLL_REMOVE,
    IORING_OP_TIMEOUT,
    IORING_OP_TIMEOUT_REMOVE,
    IORING_OP_ASYNC_CANCEL,
    IORING_OP_LINK_TIMEOUT,
    IORING_OP_MADVISE,
    IORING_OP_PROVIDE_BUFFERS,
    IORING_OP_REMOVE_BUFFERS,
    IORING_OP_SOCKET,
    IORING_OP_WAITID,
    IORING_OP_FUTEX_WAIT,
    IORING_OP_FUTEX_WAKE,
    IORING_OP_FUTEX_WAITV,
    IORING_OP_FIXED_FD_INSTALL,
    IORING_OP_PIPE,
];

/// Why we cannot see all of a ring's entries. Each text follows the ring in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpaqueRing {
    #[error("has a kernel thread that polls it (SQPOLL)")]
    Polled,
    #[error("has set-up flags {0:#x}")]
    Flags(u32),
    #[error("cannot be mapped")]
    Unmapped,
    #[error("is registered, or was made elsewhere")]
    Unknown,
    #[error("has been given operation {0}")]
    Operation(u8),
    #[error("has been given registration {0}")]
    Registration(u32),
}

/// `struct io_uring_sqe`, with one name for each union.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
struct SqeFields {
    opcode: u8,
    flags: u8,
    priority: u16,
    fd: RawFd,
    offset: u64,
    address: u64,
    len: u32,
    operation_flags: u32,
    user_data: u64,
    _buffer_and_personality: u32,
    second_fd: RawFd,
    _rest: [u64; 2],
}

const _: () = assert!(size_of::<SqeFields>() == size_of::<io_uring_sqe>());

/// What a submission queue entry does with the process's fds. A negative fd stands for none.
pub enum SqeRequest {
    EpollCtl {
        set: RawFd,
        operation: c_int,
        fd: RawFd,
        event: *mut epoll_event,
    },
    Close(RawFd),
    /// The message may carry more descriptors.
    Send(RawFd, *const msghdr),
    Register(*const [RawFd]),
    Use([RawFd; 2]),
    Unknown(u8),
}

/// A submission queue entry that the kernel has not taken yet.
pub struct Sqe {
    place: NonNull<SqeFields>,
    fields: SqeFields,
    /// Whether the kernel will run the entry as it takes it, whatever becomes of other entries.
    pub is_independent: bool,
}

impl Sqe {
    pub fn request(&self) -> SqeRequest {
        let SqeFields { opcode, fd, .. } = self.fields;
        let (address, len) = (self.fields.address as usize, self.fields.len);
        let is = |operation: io_uring_op| opcode == operation as u8;
        // An index into the registered files stands for a descriptor that we saw registered.
        let is_fixed = self.fields.flags & FIXED_FILE != 0;
        let named = if is_fixed { -1 } else { fd };
        if is(IORING_OP_EPOLL_CTL) {
            SqeRequest::EpollCtl {
                set: fd,
                operation: len as c_int,
                fd: self.fields.offset as RawFd,
                event: address as _,
            }
        } else if is(IORING_OP_CLOSE) {
            let closes_fixed_slot = self.fields.second_fd != 0;
            SqeRequest::Close(if closes_fixed_slot { -1 } else { named })
        } else if is(IORING_OP_SENDMSG) || is(IORING_OP_SENDMSG_ZC) {
            SqeRequest::Send(named, address as _)
        } else if is(IORING_OP_FILES_UPDATE) {
            SqeRequest::Register(ptr::slice_from_raw_parts(address as _, len as usize))
        } else if is(IORING_OP_SPLICE) || is(IORING_OP_TEE) {
            let is_fixed = self.fields.operation_flags & SPLICE_F_FD_IN_FIXED != 0;
            SqeRequest::Use([named, if is_fixed { -1 } else { self.fields.second_fd }])
        } else if WITHOUT_DESCRIPTOR.into_iter().any(is) {
            SqeRequest::Use([-1; 2])
        } else if opcode <= IORING_OP_PIPE as u8 {
            SqeRequest::Use([named, -1])
        } else {
            SqeRequest::Unknown(opcode)
        }
    }

    /// Turns the entry into a no-op, which completes as a success. Returns false if another thread
    /// has done that.
    pub fn disable(&self) -> bool {
        self.swap_opcode(self.fields.opcode, IORING_OP_NOP as u8)
    }

    /// Undoes [`Self::disable`], unless the program has filled the entry again since.
    pub fn restore(&self) {
        let disabled = SqeFields {
            opcode: IORING_OP_NOP as u8,
            ..self.fields
        };
        // SAFETY: the entry lies in the queue's mapping, which outlives `self`.
        if unsafe { self.place.read_volatile() } == disabled {
            self.swap_opcode(disabled.opcode, self.fields.opcode);
        }
    }

    fn swap_opcode(&self, old: u8, new: u8) -> bool {
        // SAFETY: the opcode is the entry's first byte, and the mapping is writable.
        let opcode = unsafe { self.place.cast::<AtomicU8>().as_ref() };
        opcode.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }
}

struct Mapping(NonNull<u8>, usize);

impl Mapping {
    fn new(ring: BorrowedFd<'_>, offset: u32, len: usize) -> Result<Self, OpaqueRing> {
        let (anywhere, access) = (ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new.
        let start = unsafe { mmap(anywhere, len, access, MapFlags::SHARED, ring, offset.into()) };
        let start = start.ok().and_then(|start| NonNull::new(start.cast()));
        Ok(Self(start.ok_or(OpaqueRing::Unmapped)?, len))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.1) };
    }
}

/// Our mapping of a ring's submission queue. The mapping keeps the ring alive, so drop it with the
/// ring's last fd.
pub struct SubmissionQueue {
    ring: Mapping,
    entries: Mapping,
    offsets: io_sqring_offsets,
    capacity: u32,
    entry_bytes: usize,
    has_index_array: bool,
}

// SAFETY: the kernel and other threads share the memory anyway, and it is reached by atomics and copies.
unsafe impl Send for SubmissionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for SubmissionQueue {}

impl SubmissionQueue {
    /// Maps the queue, given what `io_uring_setup` has just returned and filled in.
    pub fn map(ring: BorrowedFd<'_>, parameters: &Parameters) -> Result<Self, OpaqueRing> {
        let (flags, offsets) = (parameters.flags, parameters.sq_off);
        if flags & IORING_SETUP_SQPOLL != 0 {
            return Err(OpaqueRing::Polled);
        } else if flags & !KNOWN_FLAGS != 0 {
            return Err(OpaqueRing::Flags(flags & !KNOWN_FLAGS));
        }
        let capacity = parameters.sq_entries as usize;
        let entry_bytes = size_of::<SqeFields>() << u32::from(flags & IORING_SETUP_SQE128 != 0);
        let has_index_array = flags & IORING_SETUP_NO_SQARRAY == 0;
        let ring_bytes = match has_index_array {
            true => offsets.array as usize + capacity * size_of::<u32>(),
            false => parameters.cq_off.cqes as usize,
        };
        Ok(Self {
            ring: Mapping::new(ring, IORING_OFF_SQ_RING, ring_bytes)?,
            entries: Mapping::new(ring, IORING_OFF_SQES, capacity * entry_bytes)?,
            offsets,
            capacity: parameters.sq_entries,
            entry_bytes,
            has_index_array,
        })
    }

    fn word(&self, offset: u32) -> u32 {
        // SAFETY: the kernel gave the offset, of an aligned word in the ring.
        let word: &AtomicU32 = unsafe { self.ring.0.add(offset as usize).cast().as_ref() };
        word.load(Acquire)
    }

    /// The entries that a submission would take, in order. They must not outlive the queue.
    pub fn pending(&self) -> impl Iterator<Item = Sqe> {
        let head = self.word(self.offsets.head);
        let count = self.word(self.offsets.tail).wrapping_sub(head);
        let (mut follows_link, mut has_drain) = (false, false);
        // The kernel too stops at an index that is out of range.
        (0..count.min(self.capacity)).map_while(move |number| {
            let mut index = head.wrapping_add(number) & (self.capacity - 1);
            if self.has_index_array {
                index = self.word(self.offsets.array + index * size_of::<u32>() as u32);
            }
            let offset = (index < self.capacity).then_some(index as usize * self.entry_bytes)?;
            // SAFETY: the entry lies in the mapping, and any bytes are valid fields.
            let (place, fields) = unsafe {
                let place = self.entries.0.add(offset).cast::<SqeFields>();
                (place, place.read_volatile())
            };
            // A no-op would give these two fields meanings of its own, so only an entry without them
            // can be disabled.
            let is_plain = fields.priority == 0 && fields.operation_flags == 0;
            let is_linked = std::mem::replace(&mut follows_link, fields.flags & LINKS != 0);
            has_drain |= fields.flags & DRAIN != 0;
            let is_independent =
                is_plain && !is_linked && !has_drain && fields.flags & (LINKS | FIXED_FILE) == 0;
            Some(Sqe {
                place,
                fields,
                is_independent,
            })
        })
    }
}

/// The descriptors that an `io_uring_register` gives to the ring.
///
/// # Safety
/// The arguments must be those of that call.
pub unsafe fn registered(
    opcode: u32,
    argument: usize,
    count: u32,
) -> Result<*const [RawFd], OpaqueRing> {
    let opcode = opcode & !(IORING_REGISTER_USE_REGISTERED_RING as u32);
    let is = |known: io_uring_register_op| opcode == known as u32;
    // SAFETY: the caller vouches that each of these takes such a structure.
    let (start, count) = unsafe {
        if argument == 0 {
            (0, 0)
        } else if is(IORING_REGISTER_FILES) {
            (argument as u64, count)
        } else if is(IORING_REGISTER_FILES_UPDATE) {
            let update = (argument as *const io_uring_rsrc_update).read_unaligned();
            (update.data, count)
        } else if is(IORING_REGISTER_FILES2) {
            let files = (argument as *const io_uring_rsrc_register).read_unaligned();
            (files.data, files.nr)
        } else if is(IORING_REGISTER_FILES_UPDATE2) {
            let files = (argument as *const io_uring_rsrc_update2).read_unaligned();
            (files.data, files.nr)
        } else if is(IORING_REGISTER_RESTRICTIONS)
            || is(IORING_REGISTER_RESIZE_RINGS)
            || opcode > IORING_REGISTER_MEM_REGION as u32
        {
            // A restriction could refuse our no-ops, and a new size moves the queue.
            return Err(OpaqueRing::Registration(opcode));
        } else {
            (0, 0)
        }
    };
    Ok(ptr::slice_from_raw_parts(start as _, count as usize))
}
