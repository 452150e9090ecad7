//! `sendfile`. For a ring the file is read into a buffer and sent from there, and for TCP the kernel does it all.

use std::os::fd::RawFd;

use rsocket_core::protocol::Gather;
use rustix::fs::{FileType, SeekFrom, fstat, seek, tell};
use rustix::io::{Errno, Result, pread};

use crate::connection::{LONGEST_CALL, PIECE, SendRequest};
use crate::registry::{Socket, TcpConnection};
use crate::runtime::signals::SignalGuard;
use crate::sys::borrow;

/// Small enough to stay in cache between the file and the ring.
pub const BUFFER: usize = 64 << 10;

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
            let is_readable = is_a(FileType::RegularFile, file);
            let sent = is_readable.then(|| self.send_file_on_ring(file, offset, len));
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
                let is_large = connection
                    .link()
                    .is_some_and(|link| link.stream.outbound().is_ring_large());
                // If a small ring does not grow, the kernel sends the rest with no copy.
                let left = if is_large { left } else { left.min(PIECE) };
                drop(connection);
                match self.send_file_on_ring(file, offset.as_deref_mut(), left) {
                    Some(result) => (left, result),
                    None => (
                        left,
                        socket.send_in_kernel(socket.lock_and_take_proxy(), || {
                            kernel(offset.as_deref_mut(), left)
                        }),
                    ),
                }
            } else {
                let wanted = if connection.may_upgrade() {
                    left.min(PIECE)
                } else {
                    left
                };
                (
                    wanted,
                    socket.send_in_kernel(connection, || kernel(offset.as_deref_mut(), wanted)),
                )
            };
            match result {
                Ok(moved) if moved == wanted && moved < left => sent += moved,
                Ok(moved) => return Ok(sent + moved),
                Err(_) if sent > 0 => return Ok(sent),
                Err(errno) => return Err(errno),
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
            sent = match self
                .send_in_steps(&signal_guard, SendRequest::new(Gather::new(bytes), 0, sent))
            {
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

/// Whether to read `len` bytes of `file` for the ring, or else leave them to the kernel.
fn is_worth_copying(connection: &mut TcpConnection, file: RawFd, len: usize) -> bool {
    let stat = connection.writes_ring().then(|| fstat(borrow(file)));
    let Some(Ok(stat)) = stat else { return false };
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
        return false;
    }
    connection.refresh_kernel_state_if_due();
    connection.poll_ring();
    // On a NIC, only our own write can spill without a wait.
    connection.is_on_nic() || !connection.bypasses_small_ring(|| len.min(stat.st_size as usize))
}

pub fn is_a(kind: FileType, fd: RawFd) -> bool {
    fstat(borrow(fd)).is_ok_and(|file| FileType::from_raw_mode(file.st_mode) == kind)
}
