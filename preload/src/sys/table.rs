//! Lists the process's own sockets, for less than a look in `/proc` adds to every start-up.

use std::os::fd::RawFd;

use rustix::event::PollFlags;
use rustix::io::Result;

use super::sleep::{events_of, glance, watch};
use super::{errno, proc};
use crate::runtime::real;

/// The kernel's table of descriptors is at most this long in nearly every new program.
const USUAL_LENGTH: usize = 256;

/// Passes `visit` the number and the inode of each open socket.
pub fn each_socket(mut visit: impl FnMut(RawFd, u64)) -> Result<()> {
    let mut fds: [_; USUAL_LENGTH + 1] =
        std::array::from_fn(|fd| watch(fd as RawFd, PollFlags::empty()));
    let is_open = |fd: &libc::pollfd| !events_of(fd).contains(PollFlags::NVAL);
    if glance(&mut fds).is_err() || is_open(&fds[USUAL_LENGTH]) || !ends_at_usual_length() {
        return proc::each_socket_of("self", visit);
    }
    for fd in fds.into_iter().filter(is_open).map(|entry| entry.fd) {
        super::inode(fd)
            .into_iter()
            .for_each(|inode| visit(fd, inode));
    }
    Ok(())
}

/// `select` fails for a closed descriptor, unless that lies beyond the table.
fn ends_at_usual_length() -> bool {
    let (mut set, mut no_time) = ([0u64; USUAL_LENGTH / 64 + 1], [0u64; 2]);
    set[USUAL_LENGTH / 64] = 1;
    let (set, no_time) = (&raw mut set as usize, &raw mut no_time as usize);
    // SAFETY: the set reaches to the count, and zeros are a time-out.
    errno::kept(|| unsafe {
        real::syscall(libc::SYS_pselect6, USUAL_LENGTH + 1, set, 0, 0, no_time, 0) == 0
    })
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
