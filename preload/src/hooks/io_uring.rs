//! io_uring and Linux AIO, whose requests reach the kernel through memory.
//!
//! The hooks read each request as it is submitted. An `epoll_ctl` request is carried out as that call. Any
//! other socket or epoll set that a request names is first left to the kernel for good.

use std::os::fd::RawFd;

use libc::{c_long, iocb};
use rsocket_intercept::uring;
use rsocket_intercept::uring::{OpaqueRing, Parameters, Sqe, SqeRequest, SubmissionQueue};
use rustix::io::Result;

use super::{epoll, scm_rights};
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

/// Starts tracking the queue that `io_uring_setup` has returned, and passes that result on.
pub unsafe fn note_setup(ring: c_long, parameters: *const Parameters) -> c_long {
    if ring >= 0 && !blind_spots::has_fallen_back() && errno::kept(process::may_track_fds) {
        // SAFETY: the kernel has just filled in the parameters.
        let parameters = unsafe { parameters.read_unaligned() };
        match SubmissionQueue::map(sys::borrow(ring as RawFd), &parameters) {
            Ok(queue) => stack::run(|| fds::track_queue(ring as RawFd, queue)),
            Err(opaque) => fall_back(opaque),
        }
    }
    ring
}

pub unsafe fn before_register(opcode: u32, argument: usize, count: u32) {
    // SAFETY: the program gave these arguments.
    match unsafe { uring::registered(opcode, argument, count) } {
        // SAFETY: the program gave this list.
        Ok(fds) => unsafe { leave_hooks_for_all(fds) },
        Err(opaque) => fall_back(opaque),
    }
}

unsafe fn leave_hooks_for_all(fds: *const [RawFd]) {
    // SAFETY: the program gave this list, if any.
    for &fd in unsafe { fds.as_ref() }.unwrap_or_default() {
        fds::leave_hooks(fd, URING);
    }
}

/// Runs `io_uring_enter`. `kernel` makes the program's call with another count and flags.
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
        // A call that submits nothing shows whether the fd is an io_uring at all.
        if errno::kept(|| kernel(0, flags & uring::ENTER_REGISTERED_RING)) >= 0 {
            fall_back(OpaqueRing::Unknown);
        }
        return kernel(count, flags);
    };
    let mut submission = Submission::default();
    let kernel = |count, flags| from_c(kernel(count, flags));
    // SAFETY: the program gave the queue's entries, and what they point to.
    let result = to_c(|| unsafe { submission.run(&queue, (count, flags), &kernel) });
    stack::run(|| submission.finish());
    result as c_long
}

/// The real `io_uring_enter`, given a count and flags.
type Enter<'a> = &'a dyn Fn(u32, u32) -> Result<usize>;

/// The progress of one `io_uring_enter`.
#[derive(Default)]
struct Submission {
    /// The entries that the library has carried out and turned into no-ops, each with its position.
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
        kernel: Enter<'_>,
    ) -> Result<usize> {
        let without_wait = flags & !uring::ENTER_GETEVENTS;
        let mut seen = 0;
        // Every pending entry is checked, since another thread's call may take the first ones before ours does.
        for mut entry in queue.pending() {
            entry.is_independent &= seen < count;
            // SAFETY: the caller vouches for the entry.
            let has_failed = !stack::run(|| unsafe { self.prepare(seen, entry) });
            seen += 1;
            // The kernel must fail this entry too, before a later one changes the answer.
            if has_failed && seen < count {
                self.submit(seen, without_wait, kernel)?;
                if self.taken < seen {
                    return Ok(self.taken as usize);
                }
            }
        }
        // The kernel may take only the entries that were checked. Linux does not wait when it finds fewer
        // than `count`.
        match seen < count {
            true => self.submit(seen, without_wait, kernel)?,
            false => self.submit(count, flags, kernel)?,
        }
        Ok(self.taken as usize)
    }

    /// Submits until the kernel has `total` entries. Once it has any, an error is not reported.
    fn submit(&mut self, total: u32, flags: u32, kernel: Enter<'_>) -> Result<()> {
        match kernel(total - self.taken, flags) {
            Ok(more) => self.taken += more as u32,
            Err(errno) if self.taken == 0 => return Err(errno),
            Err(_) => {}
        }
        Ok(())
    }

    /// Prepares the fds that one entry names. Returns false for an `epoll_ctl` that has failed, and is left
    /// for the kernel to fail.
    unsafe fn prepare(&mut self, position: u32, entry: Sqe) -> bool {
        let leave_hooks = |fd| fds::leave_hooks(fd, URING);
        match entry.request() {
            SqeRequest::EpollCtl { fd, .. }
                if tags::get(fd) & (tags::SOCKET | tags::EPOLL_SET) == 0 => {}
            SqeRequest::EpollCtl { fd, .. } if !entry.is_independent => leave_hooks(fd),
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
                // The kernel may refuse or delay the close, and the fd must work meanwhile.
                fds::leave_hooks(fd, Reason::Feature("io_uring"));
                // If a private fd cannot be moved away, the program is closing an fd that it never had.
                let _ = fd_room::vacate(fd);
                self.closing.extend(fds::untrack(fd));
            }
            SqeRequest::Send(fd, message) => {
                leave_hooks(fd);
                // SAFETY: the program gave this header.
                unsafe { scm_rights::each_fd(message, scm_rights::prepare_to_send) };
            }
            // SAFETY: the program gave this list.
            SqeRequest::Register(fds) => unsafe { leave_hooks_for_all(fds) },
            SqeRequest::Use(fds) => fds.into_iter().for_each(leave_hooks),
            SqeRequest::Unknown(opcode) => fall_back(OpaqueRing::Operation(opcode)),
        }
        true
    }

    /// Restores the entries that the kernel has taken, which the program may reuse. One that is still queued
    /// stays a no-op.
    fn finish(self) {
        let taken = self.done.iter().filter(|(at, _)| *at < self.taken);
        taken.for_each(|(_, entry)| entry.restore());
    }
}

pub unsafe fn before_aio_submit(requests: *const *const iocb, count: c_long) {
    let count = if requests.is_null() { 0 } else { count.max(0) };
    // SAFETY: the program gave that many requests. The kernel stops at a null one too.
    for request in (0..count as usize).map_while(|at| unsafe { requests.add(at).read().as_ref() }) {
        fds::leave_hooks(request.aio_fildes as RawFd, Reason::Submitted("Linux AIO"));
    }
}
