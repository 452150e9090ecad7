//! Calls that start another program, which may inherit sockets and epoll sets.

mod actions;
mod environment;
mod new_program;

use std::os::fd::RawFd;

pub use actions::FileActions;
pub use environment::{Environment, note_own_name};
pub use new_program::NewProgram;
use rustix::io::{FdFlags, fcntl_getfd};

use crate::descriptors::{self, each_socket};
use crate::fd::{Handle, tags};
use crate::runtime::process::owns_memory;
use crate::runtime::{config, stack};
use crate::socket::{self, Heir, Native, Socket};
use crate::stats::reason::Reason;
use crate::sys;

/// The descriptors of sockets that a new program would get.
fn inheritable(copied: &[RawFd]) -> Vec<(RawFd, Handle<Socket>)> {
    tags::having(tags::SOCKET)
        .filter_map(|fd| Some((fd, descriptors::socket_in_table(fd)?)))
        // A relay would otherwise keep a stand-in for us in vain.
        .inspect(|(_, socket)| socket.catch_up())
        .filter(|(fd, _)| copied.contains(fd) || stays_open(*fd))
        .collect()
}

fn stays_open(fd: RawFd) -> bool {
    fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Gives the kernel the epoll sets that a new program would get.
pub fn bequeath_sets(copied: &[RawFd]) {
    tags::having(tags::EPOLL_SET)
        .filter(|fd| copied.contains(fd) || stays_open(*fd))
        .for_each(|fd| bequeath_set(fd, fd));
}

/// If `fd` is an epoll set in the table, a new program is going to get it as `copy`.
pub fn bequeath_set(fd: RawFd, copy: RawFd) {
    descriptors::set_in_table(fd).inspect(|set| set.bequeath(copy));
}

/// Runs a call that replaces the program, and returns only if it fails.
pub fn while_executing<T>(exec: impl FnOnce() -> T) -> T {
    if !config::is_on() {
        return exec();
    }
    stack::run(|| {
        bequeath_sets(&[]);
        socket::bequeath(inheritable(&[]), Heir::Exec);
        if tags::has_had_private() && owns_memory() {
            // The others are about to close. A card's peer takes FIN with no farewell for a reset,
            // and the kernel would close a link with whatever its peer has sent there.
            let reason = Reason::Interrupted("tried to start another program");
            socket::leave_cards(reason.clone());
            each_socket(|state| {
                state.close_links(reason.clone());
                state.with_native(Native::flush);
            });
        }
    });
    rsocket_sys::fault_point!("exec.prepared");
    exec()
}

/// Runs a call that starts a child by itself, and gives it `copied` besides what stays open.
pub fn while_spawning<T>(copied: Vec<RawFd>, spawn: impl FnOnce() -> T) -> T {
    stack::run(|| {
        bequeath_sets(&copied);
        socket::bequeath(inheritable(&copied), Heir::Child);
    });
    spawn()
}
