//! io_uring and Linux AIO, whose requests reach the kernel through memory.
//!
//! They are read as they are submitted. An `epoll_ctl` is treated as that call, and any other
//! socket or epoll set that a request names is left to the kernel first.

use std::os::fd::RawFd;

use libc::{c_long, iocb};
use rsocket_intercept::uring;
use rsocket_intercept::uring::{OpaqueRing, Parameters, Sqe, SqeRequest, SubmissionQueue};
use rustix::io::Result;

use super::{epoll, vectors};
use crate::fd::tags;
use crate::lifecycle::fds::CloseGuard;
use crate::lifecycle::{blind_spots, fd_room, fds};
use crate::registry::table;
use crate::runtime::{process, stack};
use crate::stats::reason::Reason;
use crate::sys;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};

const URING: Reason = Reason::Submitted("io_uring");

fn fall_back(opaque: OpaqueRing) {
    errno::kept(|| blind_spots::fall_back(opaque.into()));
}

/// Takes the result of `io_uring_setup`.
pub unsafe fn note_setup(ring: c_long, parameters: *const Parameters) -> c_long {
    if ring >= 0 && !blind_spots::has_fallen_back() && errno::kept(process::may_track_fds) {
        // SAFETY: the kernel has just filled them in.
        let parameters = unsafe { parameters.read_unaligned() };
        match SubmissionQueue::map(sys::borrow(ring as RawFd), &parameters) {
            Ok(queue) => stack::run(|| fds::track_queue(ring as RawFd, queue)),
            Err(opaque) => fall_back(opaque),
        }
    }
    ring
}

pub unsafe fn before_register(opcode: u32, argument: usize, count: u32) {
    // SAFETY: the program gave these arguments, and the list that they point to.
    unsafe {
        match uring::registered(opcode, argument, count) {
            Ok(fds) => expose_all(fds),
            Err(opaque) => fall_back(opaque),
        }
    }
}

unsafe fn expose_all(fds: *const [RawFd]) {
    // SAFETY: the program gave this list, if any.
    for &fd in unsafe { fds.as_ref() }.unwrap_or_default() {
        fds::leave_hooks(fd, URING);
    }
}

/// `kernel` is the program's `io_uring_enter`, with another count and flags.
pub unsafe fn enter(
    ring: RawFd,
    (count, flags): (u32, u32),
    kernel: impl Fn(u32, u32) -> c_long,
) -> c_long {
    if count == 0 || blind_spots::has_fallen_back() {
        return kernel(count, flags);
    }
    let is_registered = flags & uring::ENTER_REGISTERED_RING != 0;
    let Some(queue) = table::queue(ring).filter(|_| !is_registered) else {
        // A call that submits nothing shows whether it is a ring at all.
        if errno::kept(|| kernel(0, flags & uring::ENTER_REGISTERED_RING)) >= 0 {
            fall_back(OpaqueRing::Unknown);
        }
        return kernel(count, flags);
    };
    let mut submission = Submission::default();
    // SAFETY: the program gave the queue's entries, and what they point to.
    let submit = || unsafe {
        submission.run(&queue, (count, flags), &|count, flags| {
            from_c(kernel(count, flags))
        })
    };
    let result = to_c(submit);
    stack::run(|| submission.finish());
    result as c_long
}

/// One `io_uring_enter`.
#[derive(Default)]
struct Submission {
    /// Entries that we have carried out and made no-ops, each after so many others.
    done: Vec<(u32, Sqe)>,
    closing: Vec<CloseGuard>,
    /// How many entries the kernel has taken.
    taken: u32,
}

impl Submission {
    unsafe fn run(
        &mut self,
        queue: &SubmissionQueue,
        (count, flags): (u32, u32),
        kernel: &dyn Fn(u32, u32) -> Result<usize>,
    ) -> Result<usize> {
        let without_wait = flags & !uring::ENTER_GETEVENTS;
        let mut seen = 0;
        // All are looked at, since another thread's call may take the first ones before ours does.
        for mut entry in queue.pending() {
            entry.is_independent &= seen < count;
            // SAFETY: the caller vouches for the entry.
            let has_failed = !stack::run(|| unsafe { self.prepare(seen, entry) });
            seen += 1;
            // The kernel must fail it too, before a later entry changes the answer.
            if has_failed && seen < count {
                self.submit(seen, without_wait, kernel)?;
                if self.taken < seen {
                    return Ok(self.taken as usize);
                }
            }
        }
        // No entry may go unseen. Linux does not wait when it finds fewer than it was told of.
        match seen < count {
            true => self.submit(seen, without_wait, kernel)?,
            false => self.submit(count, flags, kernel)?,
        }
        Ok(self.taken as usize)
    }

    /// Submits until the kernel has `total` entries. Once it has any, an error is not reported.
    fn submit(
        &mut self,
        total: u32,
        flags: u32,
        kernel: &dyn Fn(u32, u32) -> Result<usize>,
    ) -> Result<()> {
        match kernel(total - self.taken, flags) {
            Ok(more) => self.taken += more as u32,
            Err(errno) if self.taken == 0 => return Err(errno),
            Err(_) => {}
        }
        Ok(())
    }

    /// Returns false for an `epoll_ctl` that has failed, and is left for the kernel to fail.
    unsafe fn prepare(&mut self, position: u32, entry: Sqe) -> bool {
        let expose = |fd| fds::leave_hooks(fd, URING);
        match entry.request() {
            SqeRequest::EpollCtl { fd, .. }
                if tags::get(fd) & (tags::SOCKET | tags::EPOLL_SET) == 0 => {}
            SqeRequest::EpollCtl { fd, .. } if !entry.is_independent => expose(fd),
            SqeRequest::EpollCtl { .. } if !entry.disable() => {}
            SqeRequest::EpollCtl {
                set,
                operation,
                fd,
                event,
            } => {
                // SAFETY: the program gave this event.
                if let Err(errno) = from_c(unsafe { epoll::epoll_ctl(set, operation, fd, event) }) {
                    entry.restore();
                    if let Some((set, socket)) = table::set(set).zip(table::socket(fd)) {
                        crate::epoll::prepare_kernel_to_refuse(&set.kernel, &socket, fd, errno);
                    }
                    return false;
                }
                self.done.push((position, entry));
            }
            SqeRequest::Close(fd) => {
                // The kernel may refuse it or put it off, and the descriptor must work meanwhile.
                fds::leave_hooks(fd, Reason::Feature("io_uring"));
                // If ours cannot be moved, the program is closing a number that it never had.
                let _ = fd_room::vacate(fd);
                self.closing.extend(fds::untrack(fd));
            }
            SqeRequest::Send(fd, message) => {
                expose(fd);
                // SAFETY: the program gave this header.
                unsafe { vectors::each_passed(message, super::send::release) };
            }
            // SAFETY: the program gave this list.
            SqeRequest::Register(fds) => unsafe { expose_all(fds) },
            SqeRequest::Use(fds) => fds.into_iter().for_each(expose),
            SqeRequest::Unknown(opcode) => fall_back(OpaqueRing::Operation(opcode)),
        }
        true
    }

    /// The program may submit an entry again as it is. One that is still queued stays a no-op.
    fn finish(self) {
        let taken = self
            .done
            .iter()
            .filter(|(position, _)| *position < self.taken);
        taken.for_each(|(_, entry)| entry.restore());
    }
}

pub unsafe fn before_aio_submit(requests: *const *const iocb, count: c_long) {
    let count = if requests.is_null() {
        0
    } else {
        count.max(0) as usize
    };
    // SAFETY: the program gave that many requests. The kernel stops at a null one too.
    for request in (0..count).map_while(|index| unsafe { requests.add(index).read().as_ref() }) {
        fds::leave_hooks(request.aio_fildes as RawFd, Reason::Submitted("Linux AIO"));
    }
}
