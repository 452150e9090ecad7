//! Gives the kernel the sockets and epoll sets that a new program will inherit.

use std::os::fd::RawFd;

use rustix::io::{FdFlags, fcntl_getfd};

use crate::epoll::sets;
use crate::fd::tags;
use crate::lifecycle::all_sockets;
use crate::lifecycle::all_sockets::Start;
use crate::registry::{nic_service, table};
use crate::runtime::{config, process, stack};
use crate::stats::reason::Reason;
use crate::sys;

/// `copied` are the fds that the program gets besides those without close-on-exec.
fn is_inherited(fd: RawFd, copied: &[RawFd]) -> bool {
    copied.contains(&fd)
        || fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Takes our entries out of the epoll sets that a new program will inherit.
pub fn prepare_sets(copied: &[RawFd]) {
    for fd in tags::fds_with(tags::EPOLL_SET).filter(|&fd| is_inherited(fd, copied)) {
        table::set_in_table(fd).inspect(|set| sets::prepare_for_exec(&set.kernel, fd));
    }
}

fn prepare(copied: &[RawFd], start: Start) {
    prepare_sets(copied);
    let sockets = tags::fds_with(tags::SOCKET)
        .filter_map(|fd| Some((fd, table::socket_in_table(fd)?)))
        // A relay would otherwise keep a proxy socket for us in vain.
        .inspect(|(_, socket)| socket.take_proxy())
        .filter(|&(fd, _)| is_inherited(fd, copied));
    all_sockets::prepare_for_exec(sockets.collect(), start);
}

/// Runs a call that replaces the program, and returns only if it fails.
pub fn while_executing<T>(exec: impl FnOnce() -> T) -> T {
    if !config::is_on() {
        return exec();
    }
    stack::run(|| {
        prepare(&[], Start::Exec);
        if tags::has_had_private() && process::check_is_owner() {
            // The other sockets are about to close. A peer on a NIC takes FIN with no close message for
            // a reset, and the kernel would close a doorbell with whatever fds the peer has sent there.
            let reason = Reason::Interrupted("tried to start another program");
            nic_service::leave_nics(reason.clone());
            all_sockets::close_doorbells(&reason);
            table::each_native(|native| native.prepare_for_exec());
        }
    });
    rsocket_sys::fault_point!("exec.prepared");
    exec()
}

/// Runs a call that starts a child by itself, and gives it `copied` besides what stays open.
pub fn while_spawning<T>(copied: Vec<RawFd>, spawn: impl FnOnce() -> T) -> T {
    stack::run(|| prepare(&copied, Start::Child));
    spawn()
}
