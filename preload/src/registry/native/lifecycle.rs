//! What a native socket does at `dup`, `close`, `fork`, `exec` and exit, and on the service thread.

use std::os::fd::RawFd;
use std::sync::Arc;

use rsocket_core::engine::native::UnreadBytes;
use rsocket_core::engine::wait::retry::retry_until;
use rustix::event::PollFlags;
use rustix::io::{FdFlags, fcntl_getfd};

use super::fork::{self, Fork};
use super::state::NativeState;
use crate::connection::{KernelSocket, TcpFd, closing};
use crate::fd::tags;
use crate::registration::Registration;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::log::Level;
use crate::runtime::service::TaskContext;
use crate::share::holders::fork_tree;
use crate::stats::reason::Reason;
use crate::stats::record;
use crate::sys::{borrow, tcp};

/// How often a process that holds a shared listener's port checks whether another wants it.
const HANDOVER_PERIOD: Nanos = 20 * MILLISECOND;

impl NativeState {
    /// A native socket has no TCP to fall back to, so this only warns.
    pub fn fall_back(&mut self, reason: Reason) {
        if reason == Reason::StandardStream && self.socket.is_orphaned() {
            fork::note_use(self.file.fd());
        }
        let message = format_args!("native mode has no TCP to go back to, though {reason}");
        self.log(Level::Warn, message);
    }

    /// If a forked child has tried its parent's connection, tells the log and the parent.
    #[cold]
    pub fn note_failed_call(&self) {
        if self.socket.is_orphaned() {
            fork::note_use(self.file.fd());
            let message = format_args!("a native connection cannot be used in a forked child");
            self.log(Level::Error, message);
        }
    }

    pub fn add_fd(&mut self, copy: RawFd) {
        self.file.fds.push(copy);
        // Without this tag, `poll` would ask the kernel, whose idle socket reports a hang-up.
        tags::set(copy, tags::RING);
        if let Some(reason) = Reason::for_streams_on(copy) {
            self.fall_back(reason);
        }
    }

    /// `fd` is about to be closed. If it is not `is_valid`, it was closed unseen.
    pub fn remove_fd(&mut self, fd: RawFd, is_valid: bool) {
        if !is_valid {
            self.file.abandon(fd);
        }
        if self.file.has_other_fd(fd) {
            let doorbell = self.doorbell();
            let _ = self.file.registrations.purge_deleted(fd, doorbell);
        } else {
            self.prepare_to_close("closed");
            if !self.is_in_use() {
                self.start_close();
            } else if let Some(doorbell) = self.doorbell().filter(|_| !self.socket.is_on_nic()) {
                // A forked child cannot find the socket in the table, and closes the fd by this tag.
                tags::set(doorbell, tags::PRIVATE | tags::CLOSING);
            }
            if self.socket.is_closing() {
                let time = closing::linger_time(TcpFd(self.file.fd()).linger());
                self.linger_until = time.map(|time| clock::now() + time);
            }
        }
        // An entry that was restored would report the idle socket's hang-up for ever.
        let registrations = self.file.registrations.iter_mut();
        registrations
            .filter(|entry| entry.fd == fd)
            .for_each(Registration::disarm);
        self.file.remove(fd);
    }

    /// Does the part of the last `close` that needs the program's fd.
    fn prepare_to_close(&mut self, ending: &str) {
        let (fd, addresses, counts) = (self.file.fd(), self.addresses(), self.counts());
        let level = addresses.map_or(Level::Debug, |_| Level::Info);
        record::log_ending(fd, addresses, level, ending, None, counts);
        self.stats.end(counts);
        let may_write = self.socket.is_open() && !self.socket.is_write_shut();
        let is_claimed =
            (self.fork.take()).is_some_and(|fork| may_write && fork.await_claim_on(fd));
        self.socket
            .set_resets_on_close(is_claimed || tcp::resets_on_close(fd));
        if is_claimed {
            let message = format_args!("reset, because a forked child has it, and cannot use it");
            self.log(Level::Error, message);
        }
        self.file.registrations.remove_doorbell(self.doorbell());
        self.alarm = Default::default();
    }

    /// Whether a thread waits on the connection. Linux keeps such a socket open past its last `close`.
    fn is_in_use(&self) -> bool {
        self.socket.is_open() && self.sleepers + self.blocked_calls > 0
    }

    /// Call this when a thread stops waiting on the socket.
    pub fn close_if_unused(&mut self) {
        if self.file.fds.is_empty() && !self.socket.is_closed() && !self.is_in_use() {
            self.start_close();
        }
    }

    /// On a NIC the service thread finishes the close.
    fn start_close(&mut self) {
        self.update(|native| native.socket.close(UnreadBytes::Reset));
        self.wake_service();
    }

    /// Waits for a NIC to finish ending the connection. The socket gives up by itself in time.
    pub fn finish_closing(&mut self) {
        while self.socket.is_closing() {
            retry_until(|| self.update(|native| native.socket.advance_close()));
        }
    }

    /// Closes a connection. The kernel closes a listener soon enough.
    pub fn prepare_to_exit(&mut self) {
        if self.socket.is_open() {
            self.socket.note_exit();
            if !self.file.fds.is_empty() {
                self.prepare_to_close("open at exit");
            }
            self.start_close();
        }
        self.stats.end(self.counts());
    }

    /// Delivers what has been written, since `exec` ends the connection. A new program that inherits
    /// the fd cannot go on with the stream, so the peer must then get a reset.
    pub fn prepare_for_exec(&mut self) {
        if (self.file.fds.iter()).any(|&fd| fcntl_getfd(borrow(fd)) == Ok(FdFlags::empty())) {
            self.socket.set_resets_on_close(true);
        }
        self.update(|native| retry_until(|| native.socket.flush()));
    }

    /// Call this before `fork`, outside its handlers.
    pub fn expect_child(&mut self, fork: &Arc<Fork>) {
        self.update(|native| {
            if native.socket.is_connecting() || native.socket.is_open() {
                native.fork = Some(Arc::clone(fork));
                native.socket.set_resets_on_close(true);
            } else if native.socket.is_listening() {
                native.port_claim.share();
                native.socket.request_service();
            }
        });
    }

    /// Returns whether the parent will be able to tell that the child has yet to take its record locks.
    pub fn prepare_to_fork(&self) -> bool {
        fork_tree::map_shared_page().is_ok()
    }

    /// In a forked child, lets go of what belongs to the parent, and disturbs none of it.
    pub fn leave_parent(&mut self) {
        self.stats.leave_parent();
        self.update(|native| {
            native.socket.detach_from_parent();
            native.ended_streams.clear();
            (native.event_fd, native.alarm) = Default::default();
            (native.sleepers, native.blocked_calls) = (0, 0);
            native.port_claim.forget_parents();
        });
        if self.socket.is_orphaned() {
            fork::hold(self.file.fd());
        }
        // An inherited epoll set must poll the socket again, even if nothing is ready.
        self.file.registrations.notify(PollFlags::IN);
    }

    /// The service thread's step. Returns whether the socket needs another.
    pub fn service_step(&mut self, context: &mut TaskContext<'_>) -> bool {
        self.update(|native| {
            let fd = native.file.fd();
            if native.fork.take_if(|fork| fork.has_released(fd)).is_some() {
                native.read_options();
            }
            if !native.socket.is_listening() {
                return native.socket.step(context);
            }
            match native.port_claim.is_wanted_elsewhere() {
                Some(true) => {
                    native.socket.suspend_listening();
                    return false;
                }
                Some(false) => context.wake_after(HANDOVER_PERIOD),
                None => {}
            }
            native.socket.step(context);
            // A caller that is turned away is logged, and is no error of the program's `accept`.
            native.socket.take_error();
            true
        })
    }
}
