//! Reading and writing a native socket. With no TCP to spill to, a full ring waits for credits.

use libc::c_int;
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{SendFlags, send};
use rustix::thread::gettid;

use super::{Native, Stage};
use crate::fd::Handle;
use crate::runtime::clock::{Deadline, Nanos};
use crate::runtime::log::Level;
use crate::runtime::signals::Shield;
use crate::socket::blocking::{partial, time_left};
use crate::socket::copying::is_next_message_readable;
use crate::socket::receive::{Request, copy, copy_from_ring};
use crate::socket::send::{HARMLESS_FLAGS, LONGEST_CALL, PIECE};
use crate::socket::{Socket, State};
use crate::sys::borrow;
use crate::wait::Spin;

/// What one attempt at a read or write came to.
enum Attempt {
    Done(Result<usize>),
    /// It has moved bytes, and could move more at once.
    Again,
    Blocked,
}

impl Native {
    /// The error that ends a call which has `moved` bytes. One that has some leaves it for the next.
    fn take_error(&mut self, moved: usize) -> Option<Errno> {
        if matches!(self.stage, Stage::Orphaned) {
            let message = "a native connection cannot be used in a forked child";
            self.news.say(Level::Error, message.into());
            return Some(Errno::CONNABORTED);
        }
        match self.stage {
            Stage::Exited(_) => Some(Errno::CONNABORTED),
            _ => self.error.take_if(|_| moved == 0),
        }
    }

    pub(in crate::socket) fn pull(&mut self, request: &mut Request<'_>) {
        if let Some(link) = self.link()
            && link.must_look_for(request.room())
        {
            link.stream.prepare_to_read();
            link.stream.anticipate();
            self.poll();
        }
        match &mut self.stage {
            Stage::Open(link) => copy_from_ring(&mut link.stream, request),
            Stage::Over(rest) => _ = copy(rest, -1, 0, request),
            _ => {}
        }
    }

    #[inline]
    fn try_receive(&mut self, request: &mut Request<'_>) -> Attempt {
        let before = request.got;
        self.pull(request);
        let is_ended = match &self.stage {
            Stage::Open(link) => self.read_shut || link.stream.inbound().is_shut(),
            Stage::Over(_) => true,
            Stage::Connecting(_) => false,
            Stage::Exited(thread) => *thread == gettid(),
            Stage::Orphaned => true,
            _ => return Attempt::Done(Err(Errno::NOTCONN)),
        };
        if let Some(result) = request.result() {
            Attempt::Done(result)
        } else if is_ended {
            Attempt::Done(self.take_error(request.got).map_or(Ok(request.got), Err))
        } else if request.got > before {
            Attempt::Again
        } else {
            Attempt::Blocked
        }
    }

    #[inline]
    fn try_send(&mut self, data: &mut Gather<'_>, sent: &mut usize) -> Attempt {
        self.poll();
        let link = match &mut self.stage {
            Stage::Open(link) if !self.write_shut => link,
            Stage::Exited(thread) if *thread != gettid() => return Attempt::Blocked,
            Stage::Connecting(_) => return Attempt::Blocked,
            stage => {
                self.write_shut |= matches!(stage, Stage::Over(_));
                return Attempt::Done(partial(
                    *sent,
                    self.take_error(*sent).unwrap_or(Errno::PIPE),
                ));
            }
        };
        let before = *sent;
        while *sent - before < PIECE {
            if !is_next_message_readable(data) {
                return Attempt::Done(partial(*sent, Errno::FAULT));
            }
            match link.stream.send(data) {
                0 => break,
                len => *sent += len,
            }
        }
        if data.is_empty() || *sent >= LONGEST_CALL - 2 * PIECE {
            return Attempt::Done(Ok(*sent));
        }
        if *sent > before || link.stream.is_over() {
            return Attempt::Again;
        }
        self.was_full = true;
        Attempt::Blocked
    }
}

impl Handle<Socket> {
    pub(in crate::socket) fn receive_native(
        &self,
        request: &mut Request<'_>,
        flags: c_int,
    ) -> Result<usize> {
        let attempt = |native: &mut Native| (native.try_receive(request), request.got);
        self.persist(&Shield::raise(), PollFlags::IN, flags, attempt)
    }

    /// Goes on with a call that has `sent` bytes already, and returns its new total.
    pub(in crate::socket) fn send_native(
        &self,
        shield: &Shield,
        mut data: Gather<'_>,
        flags: c_int,
        mut sent: usize,
    ) -> Result<usize> {
        if flags & !HARMLESS_FLAGS != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let attempt = |native: &mut Native| (native.try_send(&mut data, &mut sent), sent);
        match self.persist(shield, PollFlags::OUT, flags, attempt) {
            // The kernel's socket is not connected, so it raises the signal for us.
            Err(Errno::PIPE) if flags & libc::MSG_NOSIGNAL == 0 => {
                send(borrow(self.lock().fd()), &[], SendFlags::empty())
            }
            result => result,
        }
    }

    /// Repeats a read (`IN`) or a write (`OUT`) until it is over. `attempt` also gives the bytes moved so far.
    #[inline]
    fn persist(
        &self,
        shield: &Shield,
        direction: PollFlags,
        flags: c_int,
        mut attempt: impl FnMut(&mut Native) -> (Attempt, usize),
    ) -> Result<usize> {
        let is_read = direction == PollFlags::IN;
        let (mut spin, mut deadline) = (Spin::new(), None::<Deadline>);
        loop {
            let mut state = self.lock();
            let (outcome, moved) = state.on_native(|native| Ok(attempt(native)))?;
            match outcome {
                Attempt::Done(Err(Errno::CONNABORTED)) => return Err(state.refuse_orphan()),
                Attempt::Done(result) => {
                    spin.paid();
                    return result;
                }
                Attempt::Again => std::mem::replace(&mut spin, Spin::new()).paid(),
                Attempt::Blocked if flags & libc::MSG_DONTWAIT != 0 || state.is_nonblocking() => {
                    return partial(moved, Errno::AGAIN);
                }
                Attempt::Blocked => {
                    let deadline = deadline.get_or_insert_with(|| {
                        if is_read {
                            state.receive_timeout()
                        } else {
                            state.send_timeout()
                        }
                    });
                    let arrivals = state.ring_received();
                    drop(state);
                    match time_left(shield, deadline, moved) {
                        Err(errno) => return partial(moved, errno),
                        Ok(_) if spin.again() => {}
                        // What a peek has seen keeps the socket readable, so it waits for more to come.
                        Ok(timeout) if is_read => {
                            self.sleep(shield, direction, timeout, |state| {
                                has_any(state, PollFlags::RDHUP)
                                    || state.ring_received() != arrivals
                            });
                        }
                        Ok(timeout) => self.sleep_until(shield, direction, timeout),
                    }
                }
            }
        }
    }

    /// Sleeps unless the socket has `interest` already. It may wake for no reason.
    pub(super) fn sleep_until(&self, shield: &Shield, interest: PollFlags, timeout: Option<Nanos>) {
        self.sleep(shield, interest, timeout, |state| has_any(state, interest));
    }
}

fn has_any(state: &mut State, interest: PollFlags) -> bool {
    state
        .readiness()
        .intersects(interest | PollFlags::HUP | PollFlags::ERR)
}

impl State {
    #[cold]
    fn refuse_orphan(&mut self) -> Errno {
        let fd = self.fd();
        self.with_native(|native| native.note_use(fd));
        Errno::CONNABORTED
    }
}
