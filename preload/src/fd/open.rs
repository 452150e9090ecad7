//! Lists the process's open fds by `poll`, which is cheaper than `/proc` and runs at every start-up.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::RawFd;

use rustix::event::PollFlags;
use rustix::io::Result;

use crate::runtime::kernel_poll::{events_of, poll_entry, poll_nowait};
use crate::sys::syscall::syscall;
use crate::sys::{errno, proc};

/// The kernel's table of descriptors is at most this long in nearly every new program.
const USUAL_LENGTH: usize = 256;

fn is_open(entry: &libc::pollfd) -> bool {
    !events_of(entry).contains(PollFlags::NVAL)
}

/// The open fds in `range`. If the kernel will not say, that is all of them.
pub fn within(range: Range<RawFd>) -> impl Iterator<Item = RawFd> {
    let mut fds: Vec<_> = range.map(|fd| poll_entry(fd, PollFlags::empty())).collect();
    let _ = poll_nowait(&mut fds);
    fds.into_iter().filter(is_open).map(|entry| entry.fd)
}

/// Passes `visit` each open socket's fd and inode.
pub fn each_socket(mut visit: impl FnMut(RawFd, u64)) -> Result<()> {
    each_fd(|fd, inode| _ = inode.map(|inode| visit(fd, inode)))
}

/// Passes `visit` each open fd, with its inode if it is a socket. Uses `/proc` only for an unusually long fd table.
pub fn each_fd(mut visit: impl FnMut(RawFd, Option<u64>)) -> Result<()> {
    let mut fds: [_; USUAL_LENGTH + 1] =
        std::array::from_fn(|fd| poll_entry(fd as RawFd, PollFlags::empty()));
    if poll_nowait(&mut fds).is_err() || is_open(&fds[USUAL_LENGTH]) || !ends_at_usual_length() {
        return proc::each_fd(visit);
    }
    for fd in fds.into_iter().filter(is_open).map(|entry| entry.fd) {
        visit(fd, crate::sys::inode(fd));
    }
    Ok(())
}

/// `select` fails for a closed descriptor, unless that lies beyond the table.
fn ends_at_usual_length() -> bool {
    let (mut set, mut no_time) = ([0u64; USUAL_LENGTH / 64 + 1], [0u64; 2]);
    set[USUAL_LENGTH / 64] = 1;
    let (count, set, no_time) = (USUAL_LENGTH + 1, &raw mut set, &raw mut no_time);
    // SAFETY: the set reaches to the count, and zeros are a timeout.
    errno::kept(|| unsafe { syscall!(libc::SYS_pselect6, count, set, 0, 0, no_time) }) == Ok(0)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn sockets_are_found_within_the_usual_table_and_beyond_it() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        for lowest in [0, 2 * USUAL_LENGTH as RawFd] {
            let copy = rustix::io::fcntl_dupfd_cloexec(&socket, lowest).unwrap();
            let mut found = Vec::new();
            each_socket(|fd, _| found.push(fd)).unwrap();
            assert!(found.contains(&copy.as_raw_fd()), "{found:?}");
        }
    }
}
