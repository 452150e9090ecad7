//! `splice` between a socket and a pipe. A byte leaves one only when the other will take it.

use std::os::fd::RawFd;

use libc::{SPLICE_F_NONBLOCK, c_uint};
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::{Errno, Result, ioctl_fionread};

use super::blocking::{partial, time_left};
use super::receive::Request;
use super::transfer::{BUFFER, is_a};
use super::{Scatter, Socket, State};
use crate::fd::Handle;
use crate::runtime::clock::{Deadline, SECOND};
use crate::runtime::signals::Shield;
use crate::sys::sleep::{doze, glance_at, sleep, watch};
use crate::sys::{self, borrow, pipe};

/// How much of a `splice` the ring took.
enum Spliced {
    /// All that was asked for, or that the pipe had.
    All,
    /// The socket is not writable.
    UntilBlocked,
    /// The kernel must do the rest.
    UntilSpill,
}

impl Handle<Socket> {
    /// Moves up to `len` bytes into `pipe`. `kernel` makes the program's own call.
    pub fn splice_to(
        &self,
        pipe: RawFd,
        len: usize,
        flags: c_uint,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        loop {
            let mut state = self.lock();
            state.advance(self);
            if !state.reads_ring() {
                return self.receive_in_kernel(state, false, kernel);
            }
            if len == 0 || !is_a(FileType::Fifo, pipe) {
                drop(state);
                return kernel();
            }
            let (mut buffer, mut moved) = (vec![0; len.min(BUFFER)], 0);
            while moved < len {
                let space = &mut buffer[..BUFFER.min(len - moved)];
                let mut peek = Request::new(Scatter::new(space), libc::MSG_PEEK);
                state.read_now(&mut peek);
                let (found, wanted) = (peek.got, space.len());
                let written = match pipe::write_now(pipe, &space[..found]) {
                    Err(Errno::AGAIN) => break,
                    Err(errno) => return partial(moved, errno),
                    Ok(written) => written,
                };
                state.read_now(&mut Request::new(Scatter::new(&mut space[..written]), 0));
                moved += written;
                if written < wanted {
                    break;
                }
            }
            if moved > 0 {
                return Ok(moved);
            }
            drop(state);
            // As in the kernel, the pipe is waited for first, and only it obeys the flag.
            let events = glance_at(pipe, PollFlags::OUT);
            if events.contains(PollFlags::ERR)
                || !events.contains(PollFlags::OUT) && !pipe::is_writer(pipe)
            {
                return kernel();
            } else if events.is_empty() {
                wait_for_pipe(pipe, PollFlags::OUT, flags)?;
            } else if self.peek_at_next(0)? == 0 {
                return Ok(0);
            }
        }
    }

    /// Moves up to `len` bytes out of `pipe`. `kernel` makes the program's own call with another
    /// length and flags.
    pub fn splice_from(
        &self,
        pipe: RawFd,
        len: usize,
        flags: c_uint,
        kernel: impl FnOnce(usize, c_uint) -> Result<usize>,
    ) -> Result<usize> {
        if self.is_native {
            return Err(Errno::INVAL);
        }
        let mut sent = 0;
        loop {
            match self.splice_onto_ring(pipe, len, flags, &mut sent) {
                Ok(Spliced::All) => return Ok(sent),
                Ok(Spliced::UntilBlocked) => return partial(sent, Errno::AGAIN),
                Err(Errno::AGAIN) if sent == 0 => wait_for_pipe(pipe, PollFlags::IN, flags)?,
                Err(errno) => return partial(sent, errno),
                Ok(Spliced::UntilSpill) => break,
            }
        }
        // A call that has moved bytes does not wait for the pipe again.
        let flags = flags | if sent > 0 { SPLICE_F_NONBLOCK } else { 0 };
        match self.send_in_kernel(self.lock(), || kernel(len - sent, flags)) {
            Ok(more) => Ok(sent + more),
            Err(errno) => partial(sent, errno),
        }
    }

    /// Takes only what the ring has room for, since bytes cannot be put back in a pipe.
    fn splice_onto_ring(
        &self,
        pipe: RawFd,
        len: usize,
        flags: c_uint,
        sent: &mut usize,
    ) -> Result<Spliced> {
        let (shield, mut buffer) = (Shield::raise(), Vec::new());
        while *sent < len {
            let mut state = self.lock();
            state.advance(self);
            state.consult_if_due();
            state.poll_ring();
            if !state.writes_ring() || state.kernel_writers > 0 {
                return Ok(Spliced::UntilSpill);
            }
            let in_pipe = || (len - *sent).min(ioctl_fionread(borrow(pipe)).unwrap_or(0) as usize);
            if !state.is_on_nic() && state.skip_small_ring(in_pipe) {
                return Ok(Spliced::UntilSpill);
            }
            let room = state.link().map_or(0, |link| {
                let prefers_tcp = link.is_near_spill(0) && !link.would_spill_wait();
                if prefers_tcp { 0 } else { link.stream.room() }
            });
            let is_nonblocking = state.is_nonblocking();
            if !is_nonblocking && state.is_on_nic() && state.needs_keep_alive() {
                // The write below never waits, and so would put the keep-alive off.
                state.leave_ring(rsocket_core::engine::Stream::detour);
            }
            // If the ring closes under bytes that have left the pipe, TCP must take them at once.
            let is_tcp_full = is_nonblocking
                && state
                    .link()
                    .is_some_and(|link| !link.kernel.contains(PollFlags::OUT))
                && !state.consult().contains(PollFlags::OUT);
            if room == 0 || is_tcp_full {
                let is_blocked = is_tcp_full || is_nonblocking && state.update_backpressure();
                drop(state);
                let pipe_events = glance_at(pipe, PollFlags::IN);
                let has_input = pipe_events.contains(PollFlags::IN);
                if !has_input && *sent > 0 {
                    break;
                } else if pipe_events.is_empty()
                    && is_a(FileType::Fifo, pipe)
                    && !pipe::is_writer(pipe)
                {
                    return Err(Errno::AGAIN);
                } else if is_blocked && has_input {
                    return Ok(Spliced::UntilBlocked);
                } else if !is_nonblocking
                    && flags & SPLICE_F_NONBLOCK == 0
                    && self.wait_for_room(&shield, 1)
                {
                    continue;
                }
                return Ok(Spliced::UntilSpill);
            }
            buffer.resize(room.min(BUFFER).min(len - *sent), 0);
            let taken = match pipe::read_now(pipe, &mut buffer) {
                Err(errno) if errno != Errno::AGAIN => return Ok(Spliced::UntilSpill),
                taken => taken?,
            };
            drop(state);
            let whole = *sent + taken;
            if taken > 0 {
                *sent = self.send_whole(&shield, &buffer[..taken], *sent)?;
            }
            if *sent < whole || taken < buffer.len() {
                break;
            }
        }
        Ok(Spliced::All)
    }

    /// As [`Self::send_in_steps`], but only a broken connection makes it stop short.
    fn send_whole(&self, shield: &Shield, mut bytes: &[u8], mut sent: usize) -> Result<usize> {
        loop {
            match self.send_in_steps(shield, Gather::new(bytes), libc::MSG_DONTWAIT, sent) {
                Ok(total) => (bytes, sent) = (&bytes[total - sent..], total),
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
            let trouble = PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL;
            if bytes.is_empty() || self.lock().consult().intersects(trouble) {
                return partial(sent, Errno::PIPE);
            }
            // The ring has closed since it showed room, and TCP is full. A signal would cut a sleep short.
            let fd = self.lock().fd();
            doze(&mut [watch(fd, PollFlags::OUT)], Some(SECOND));
        }
    }
}

impl State {
    /// Copies what there is, and leaves any ending or error to the next read.
    fn read_now(&mut self, request: &mut Request<'_>) {
        if self.with_native(|native| native.pull(request)).is_none() {
            self.pull(request);
        }
    }
}

fn wait_for_pipe(pipe: RawFd, interest: PollFlags, flags: c_uint) -> Result<()> {
    if flags & SPLICE_F_NONBLOCK != 0 || sys::is_nonblocking(pipe) {
        return Err(Errno::AGAIN);
    }
    let shield = Shield::raise();
    // The shield shows a signal, and the caller looks at the pipe again.
    let _ = sleep(&shield, &mut [watch(pipe, interest)], None, None);
    time_left(&shield, &mut Deadline::Never, 0).map(drop)
}
