//! `sendfile` and `splice`, on a socket that may use shared rings. For a ring the bytes are copied through
//! a buffer, and for TCP the kernel does it all. A byte leaves a pipe or a socket only when the other side
//! will take it, since it could not be put back.
//!
//! To *spill* is to send by TCP while the connection has rings. [`crate::connection`] defines the other terms.

use std::os::fd::RawFd;

use libc::{SPLICE_F_NONBLOCK, c_uint};
use rsocket_core::engine::Stream;
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use rustix::fs::{FileType, SeekFrom, fstat, seek, tell};
use rustix::io::{Errno, Result, ioctl_fionread, pread};

use super::blocking::time_left;
use crate::connection::{
    self, LONGEST_CALL, PIECE, ReceiveRequest, Scatter, SendRequest, Syscall, partial,
};
use crate::registry::{LockedSocket, Socket, TcpConnection, TcpSocket};
use crate::runtime::clock::{Deadline, SECOND};
use crate::runtime::kernel_poll::{poll_entry, poll_one, poll_timeout, sleep};
use crate::runtime::pipe;
use crate::runtime::signals::SignalGuard;
use crate::sys::{self, borrow};

/// Small enough to stay in cache between the file and the ring.
const BUFFER: usize = 64 << 10;

impl Socket {
    /// Sends `len` bytes of `file`, from `offset` or else from the file's own position, and moves
    /// that on. `kernel` makes the program's own call with another offset and length.
    pub fn send_file(
        &self,
        file: RawFd,
        mut offset: Option<&mut i64>,
        len: usize,
        mut kernel: impl FnMut(Option<&mut i64>, usize) -> Result<usize>,
    ) -> Result<usize> {
        let Self::Tcp(socket) = self else {
            // A native socket has no TCP, so the kernel cannot send for it.
            let is_regular = is_a(FileType::RegularFile, file);
            let sent = is_regular.then(|| self.send_file_on_ring(file, offset, len));
            return sent.flatten().unwrap_or(Err(Errno::INVAL));
        };
        if len > LONGEST_CALL || offset.is_some() {
            // Linux refuses a range that overflows before it cuts the length.
            let position = || tell(borrow(file)).unwrap_or(0) as i64;
            let start = offset.as_deref().copied().unwrap_or_else(position);
            if i64::try_from(len).map_or(true, |len| start.checked_add(len).is_none()) {
                return self.send_unchecked(|| kernel(offset, len));
            }
        }
        let (len, mut sent) = (len.min(LONGEST_CALL), 0);
        loop {
            let mut connection = socket.lock_and_take_proxy();
            connection.advance_upgrade();
            let left = len - sent;
            let (wanted, result) = if left > 0 && is_worth_copying(&mut connection, file, left) {
                let is_large = connection.link_is(|link| link.stream.outbound().is_ring_large());
                // If a small ring does not grow, the kernel sends the rest with no copy.
                let wanted = if is_large { left } else { left.min(PIECE) };
                drop(connection);
                let on_ring = self.send_file_on_ring(file, offset.as_deref_mut(), wanted);
                let call = || kernel(offset.as_deref_mut(), wanted);
                (wanted, on_ring.unwrap_or_else(|| self.send_unchecked(call)))
            } else {
                let may_upgrade = connection.may_upgrade();
                let wanted = if may_upgrade { left.min(PIECE) } else { left };
                let call = || kernel(offset.as_deref_mut(), wanted);
                (wanted, socket.send_in_kernel(connection, call))
            };
            match result {
                Ok(moved) if moved == wanted && moved < left => sent += moved,
                Ok(moved) => return Ok(sent + moved),
                Err(errno) => return partial(sent, errno),
            }
        }
    }

    /// `None` if the file cannot be read this way, so that the kernel should give its own answer.
    fn send_file_on_ring(
        &self,
        file: RawFd,
        offset: Option<&mut i64>,
        len: usize,
    ) -> Option<Result<usize>> {
        let file = borrow(file);
        let start = match &offset {
            Some(offset) => u64::try_from(**offset).ok()?,
            None => tell(file).ok()?,
        };
        let signal_guard = SignalGuard::new();
        let (mut buffer, mut sent) = (Vec::with_capacity(len.min(BUFFER)), 0);
        while sent < len {
            let space = &mut buffer.spare_capacity_mut()[..(len - sent).min(BUFFER)];
            let bytes = match pread(file, space, start + sent as u64) {
                Ok((bytes @ [_, ..], _)) => &*bytes,
                Err(_) if sent == 0 => return None,
                _ => break,
            };
            let whole = sent + bytes.len();
            let request = SendRequest::new(Gather::new(bytes), 0, sent);
            sent = match self.send_in_steps(&signal_guard, request) {
                Ok(total) => total,
                Err(errno) => return Some(Err(errno)),
            };
            if sent < whole {
                break;
            }
        }
        let end = start + sent as u64;
        match offset {
            Some(offset) => *offset = end as i64,
            // A file that has just been read can be sought.
            None => _ = seek(file, SeekFrom::Start(end)),
        }
        Some(Ok(sent))
    }
}

/// Whether to read `len` bytes of `file` for the ring. If not, the kernel sends them.
fn is_worth_copying(connection: &mut TcpConnection, file: RawFd, len: usize) -> bool {
    let stat = connection.writes_ring().then(|| fstat(borrow(file)));
    let Some(Ok(stat)) = stat else { return false };
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
        return false;
    }
    connection.refresh_kernel_state_if_due();
    connection.poll_ring();
    // On a NIC, only our own write can switch to TCP without a wait.
    connection.is_on_nic() || !connection.bypasses_small_ring(|| len.min(stat.st_size as usize))
}

fn is_a(kind: FileType, fd: RawFd) -> bool {
    fstat(borrow(fd)).is_ok_and(|file| FileType::from_raw_mode(file.st_mode) == kind)
}

/// How much of a `splice` the ring took.
enum Spliced {
    /// All that was asked for, or that the pipe had.
    All,
    /// The socket is not writable.
    UntilBlocked,
    /// The kernel must do the rest.
    UntilSpill,
}

impl Socket {
    /// Moves up to `len` bytes into `pipe`. `kernel` makes the program's own call.
    pub fn splice_to(
        &self,
        pipe: RawFd,
        len: usize,
        flags: c_uint,
        kernel: impl Syscall,
    ) -> Result<usize> {
        loop {
            let mut locked = match (self.lock_and_take_proxy(), self) {
                (LockedSocket::Tcp(mut connection), Self::Tcp(socket)) => {
                    connection.advance_upgrade();
                    if !connection.reads_ring() {
                        return socket.receive_in_kernel(connection, false, kernel);
                    }
                    LockedSocket::Tcp(connection)
                }
                (native, _) => native,
            };
            if len == 0 || !is_a(FileType::Fifo, pipe) {
                drop(locked);
                return kernel();
            }
            let (mut buffer, mut moved) = (vec![0; len.min(BUFFER)], 0);
            while moved < len {
                let space = &mut buffer[..BUFFER.min(len - moved)];
                let mut peek = ReceiveRequest::new(Scatter::new(space), libc::MSG_PEEK);
                locked.copy_available(&mut peek);
                let (found, wanted) = (peek.got, space.len());
                let written = match pipe::write_now(pipe, &space[..found]) {
                    Err(Errno::AGAIN) => break,
                    Err(errno) => return partial(moved, errno),
                    Ok(written) => written,
                };
                let taken = Scatter::new(&mut space[..written]);
                locked.copy_available(&mut ReceiveRequest::new(taken, 0));
                moved += written;
                if written < wanted {
                    break;
                }
            }
            if moved > 0 {
                return Ok(moved);
            }
            drop(locked);
            // As in the kernel, the pipe is waited for first, and only that wait obeys the flag.
            let events = poll_one(pipe, PollFlags::OUT);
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
        let socket = self.tcp().ok_or(Errno::INVAL)?;
        let mut sent = 0;
        loop {
            match socket.splice_onto_ring(pipe, len, flags, &mut sent) {
                Ok(Spliced::All) => return Ok(sent),
                Ok(Spliced::UntilBlocked) => return partial(sent, Errno::AGAIN),
                Err(Errno::AGAIN) if sent == 0 => wait_for_pipe(pipe, PollFlags::IN, flags)?,
                Err(errno) => return partial(sent, errno),
                Ok(Spliced::UntilSpill) => break,
            }
        }
        // A call that has moved bytes does not wait for the pipe again.
        let flags = flags | if sent > 0 { SPLICE_F_NONBLOCK } else { 0 };
        match socket.send_in_kernel(socket.lock_and_take_proxy(), || kernel(len - sent, flags)) {
            Ok(more) => Ok(sent + more),
            Err(errno) => partial(sent, errno),
        }
    }
}

impl TcpSocket {
    /// Takes only what the ring has room for, since bytes cannot be put back in a pipe.
    fn splice_onto_ring(
        &self,
        pipe: RawFd,
        len: usize,
        flags: c_uint,
        sent: &mut usize,
    ) -> Result<Spliced> {
        let (signal_guard, mut buffer) = (SignalGuard::new(), Vec::new());
        while *sent < len {
            let mut connection = self.lock_and_take_proxy();
            connection.advance_upgrade();
            connection.refresh_kernel_state_if_due();
            connection.poll_ring();
            if !connection.writes_ring() || connection.calls.kernel_writers > 0 {
                return Ok(Spliced::UntilSpill);
            }
            let in_pipe = || (len - *sent).min(ioctl_fionread(borrow(pipe)).unwrap_or(0) as usize);
            if !connection.is_on_nic() && connection.bypasses_small_ring(in_pipe) {
                return Ok(Spliced::UntilSpill);
            }
            let room = connection.link_mut().map_or(0, |link| {
                let prefers_tcp = connection::is_near_spill(&link.stream, 0)
                    && !connection::would_spill_wait(&mut link.stream);
                if prefers_tcp { 0 } else { link.stream.room() }
            });
            let is_nonblocking = connection.is_nonblocking();
            if !is_nonblocking && connection.is_on_nic() && connection.needs_keep_alive() {
                // The write below never waits, and so would put the keep-alive off.
                connection.switch_to_tcp(Stream::detour);
            }
            // If the ring closes under bytes that have left the pipe, TCP must take them at once.
            let is_tcp_full = is_nonblocking
                && connection.link_is(|link| !link.kernel.events.contains(PollFlags::OUT))
                && !connection.refresh_kernel_state().contains(PollFlags::OUT);
            if room == 0 || is_tcp_full {
                let is_blocked = is_tcp_full || is_nonblocking && connection.update_backpressure();
                drop(connection);
                let pipe_events = poll_one(pipe, PollFlags::IN);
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
                    && self.wait_for_room(&signal_guard, 1)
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
            drop(connection);
            let whole = *sent + taken;
            if taken > 0 {
                *sent = self.send_whole(&signal_guard, &buffer[..taken], *sent)?;
            }
            if *sent < whole || taken < buffer.len() {
                break;
            }
        }
        Ok(Spliced::All)
    }

    /// As [`Self::send_in_steps`], but only a broken connection makes it stop short.
    fn send_whole(
        &self,
        signal_guard: &SignalGuard,
        mut bytes: &[u8],
        mut sent: usize,
    ) -> Result<usize> {
        loop {
            let request = SendRequest::new(Gather::new(bytes), libc::MSG_DONTWAIT, sent);
            match self.send_in_steps(signal_guard, request) {
                Ok(total) => (bytes, sent) = (&bytes[total - sent..], total),
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
            let trouble = PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL;
            let events = || self.lock_and_take_proxy().refresh_kernel_state();
            if bytes.is_empty() || events().intersects(trouble) {
                return partial(sent, Errno::PIPE);
            }
            // The ring has closed since it showed room, and TCP is full. A signal would cut a sleep short.
            let fd = self.lock_and_take_proxy().host.file.fd();
            poll_timeout(&mut [poll_entry(fd, PollFlags::OUT)], Some(SECOND));
        }
    }
}

fn wait_for_pipe(pipe: RawFd, interest: PollFlags, flags: c_uint) -> Result<()> {
    if flags & SPLICE_F_NONBLOCK != 0 || sys::is_nonblocking(pipe) {
        return Err(Errno::AGAIN);
    }
    let signal_guard = SignalGuard::new();
    // Whatever ends the sleep, `time_left` finds any signal and the caller polls the pipe again.
    let _ = sleep(&signal_guard, &mut [poll_entry(pipe, interest)], None, None);
    time_left(&signal_guard, &mut Deadline::Never, 0).map(drop)
}
