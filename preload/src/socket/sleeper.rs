//! Sleeping on a socket and its doorbell.
//!
//! Several threads and epoll sets may wait on one doorbell, and whoever silences it could rob the
//! others. So it is silenced only when no thread is asleep on it, and the sets are told.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::pollfd;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;

use super::link::Link;
use super::{Path, Socket, State};
use crate::runtime::clock::{self, Nanos};
use crate::runtime::signals::Shield;
use crate::sys::sleep::{events_of, sleep, watch};
use crate::{epoll, service};

/// A thread's claim to be woken by a socket. Dropping it, as cancellation does, withdraws that.
pub struct Sleeper<'a> {
    socket: &'a Socket,
    doorbell: Option<Arc<Descriptor>>,
    /// It relies on the kernel for input, so no ring may be offered meanwhile.
    reads_kernel: bool,
    has_rung: bool,
    has_news: bool,
    /// The kernel has just had nothing to say of the socket's input or its ending.
    has_consulted: bool,
}

impl State {
    /// Has the peer ring the doorbell with its next message. Look at the ring again afterwards.
    /// Returns false if the doorbell is still ringing for other threads.
    pub fn arm(&mut self) -> bool {
        let is_native = matches!(self.path, Path::Native(_));
        let Some(link) = self.any_link() else {
            return true;
        };
        let silences = (link.has_rung || link.stream.may_have_rung()) && link.sleepers == 0;
        if silences {
            link.has_rung = false;
            if !link.stream.answer_doorbell() {
                link.kernel |= PollFlags::IN;
                if is_native || link.stream.is_on_nic() {
                    link.stream.attend();
                }
            }
        }
        link.stream.arm();
        let is_silent = !link.has_rung;
        if silences {
            epoll::notify_all(&mut self.watches);
        }
        is_silent
    }

    pub fn note_doorbell(&mut self) {
        if let Some(link) = self.any_link() {
            link.has_rung = true;
        }
    }
}

impl<'a> Sleeper<'a> {
    /// Arms the socket, whose state this is. `None` means that the caller should yield and try again.
    pub fn new(socket: &'a Socket, state: &mut State, for_input: bool) -> Option<Self> {
        if !state.arm() {
            return None;
        }
        let reads_kernel = for_input && !state.reads_ring();
        state.kernel_readers += u32::from(reads_kernel);
        let doorbell = state.any_link().and_then(|link| {
            let doorbell = link.doorbell().cloned()?;
            link.sleepers += 1;
            Some(doorbell)
        });
        let doorbell = doorbell.or_else(|| state.with_native(|native| native.bell(for_input))?);
        Some(Self {
            socket,
            doorbell,
            reads_kernel,
            has_rung: false,
            has_news: false,
            has_consulted: false,
        })
    }

    pub fn doorbell(&self) -> pollfd {
        watch(
            self.doorbell
                .as_ref()
                .map_or(-1, |doorbell| doorbell.as_raw_fd()),
            PollFlags::IN,
        )
    }

    /// Takes what the sleep found on the socket and on the doorbell.
    pub fn woke(&mut self, socket: &pollfd, doorbell: &pollfd) {
        self.has_rung = doorbell.revents != 0;
        self.has_news = socket.revents != 0 || !(events_of(doorbell) - PollFlags::IN).is_empty();
        self.has_consulted = !self.has_news && socket.events & libc::POLLIN != 0;
    }

    /// Leaves the link, if `doorbell` is its own. Returns whether any thread still sleeps on it.
    fn withdraw(&self, doorbell: &Arc<Descriptor>, link: &mut Link) -> bool {
        if link
            .doorbell()
            .is_some_and(|own| Arc::ptr_eq(own, doorbell))
        {
            link.sleepers -= 1;
            link.has_rung |= self.has_rung;
            if self.has_consulted && link.stream.is_on_nic() {
                link.consulted = clock::last_tick();
            }
        }
        link.sleepers > 0
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let mut state = self.socket.lock();
        state.kernel_readers -= u32::from(self.reads_kernel);
        if self.has_news {
            state.expect_news();
        }
        let Some(doorbell) = &self.doorbell else {
            return;
        };
        let is_left_ringing = state.any_link().is_some_and(|link| {
            !self.withdraw(doorbell, link)
                && link.stream.is_on_nic()
                && (link.has_rung || link.stream.may_have_rung())
        });
        if is_left_ringing {
            // Some cards ignore an arming until the last event has been read, and a set may have armed under us.
            epoll::notify_all(&mut state.watches);
        }
        state
            .buried
            .extract_if(.., |link| {
                !self.withdraw(doorbell, link) && link.stream.is_stopped()
            })
            .for_each(service::dispose);
    }
}

impl Socket {
    /// Sleeps until the socket has one of `interest` or the ring has a message, unless `is_ready`
    /// finds, once the socket is armed, that there is no need. Returns the kernel's events.
    pub(super) fn sleep(
        &self,
        shield: &Shield,
        interest: PollFlags,
        timeout: Option<Nanos>,
        is_ready: impl FnOnce(&mut State) -> bool,
    ) -> PollFlags {
        let mut state = self.lock();
        let sleeper = Sleeper::new(self, &mut state, interest.contains(PollFlags::IN));
        let (is_ready, fd) = (is_ready(&mut state), state.fd());
        drop(state);
        let Some(mut sleeper) = sleeper else {
            rustix::thread::sched_yield();
            return PollFlags::empty();
        };
        let mut fds = [
            watch(if self.is_native { -1 } else { fd }, interest),
            sleeper.doorbell(),
        ];
        if !is_ready && fd >= 0 {
            // The caller looks at the shield and the socket again, whatever ended the sleep.
            let _ = sleep(shield, &mut fds, super::reclaim::before_wait(timeout), None);
            sleeper.woke(&fds[0], &fds[1]);
        }
        events_of(&fds[0])
    }
}
