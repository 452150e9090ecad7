//! The steps of a random sequence that copy, shut down and close a socket.

use libc::*;
use rsocket_tests::sys::Fd;

use crate::model::End;
use crate::player::{Descriptor, Player, skip};
use crate::quiescence::{through_nic, until};

/// A thread outlives its work by a moment, and `dup3` onto an open fd leaves the ring if there is one.
fn await_only_thread() {
    let threads = || {
        std::fs::read_dir("/proc/self/task")
            .expect("the threads")
            .count()
    };
    // On a NIC the library has a thread of its own.
    until("the other threads end", || through_nic() || threads() == 1);
}

impl Player {
    pub fn add_copy(&mut self, end: End, fd: Fd) {
        // On a NIC, the library's thread may be holding the lowest fd: see docs/limits.md.
        if !through_nic() {
            println!("  descriptor {}", fd.number());
        }
        self.model.copies_made += 1;
        let serial = self.model.copies_made;
        self.copies[end as usize].push(Descriptor { fd, serial });
    }

    pub fn dup(&mut self, end: End, how: &str) {
        if how == "dup3" && through_nic() {
            self.excuse();
        }
        let socket = self.socket(end);
        let copy = match how {
            "dup" => socket.dup(),
            "dup3" => {
                await_only_thread();
                socket.dup3(Fd::file_with(b"").leak(), O_CLOEXEC)
            }
            _ => socket.dup_by_fcntl(F_DUPFD_CLOEXEC, 20),
        };
        let copy = copy.expect("a copy");
        copy.fcntl(F_SETFD, FD_CLOEXEC).expect("F_SETFD");
        self.add_copy(end, copy);
    }

    pub fn close_copy(&mut self, end: End, which: &str) {
        match &mut self.copies[end as usize] {
            copies if copies.len() == 1 => skip("it is the only one"),
            copies if which == "oldest" => drop(copies.remove(0)),
            copies => drop(copies.pop()),
        }
        self.note_closed_copies(end);
    }

    pub fn set_linger(&mut self, end: End, seconds: usize) {
        let linger = linger {
            l_onoff: 1,
            l_linger: seconds as c_int,
        };
        let set = self.socket(end).setsockopt(SOL_SOCKET, SO_LINGER, linger);
        println!("  {set:?}");
        self.model[end].linger = Some(seconds);
    }

    pub fn shutdown(&mut self, end: End, how: &str) {
        let (how, reading, writing) = match how {
            "read" => (SHUT_RD, true, false),
            "write" => (SHUT_WR, false, true),
            _ => (SHUT_RDWR, true, true),
        };
        // The call's result depends on whether the peer's end of file has got through.
        if reading || self.model[end].flood > 0 || self.model[end].shut_write {
            self.drain_floods();
        }
        if reading {
            self.excuse();
        }
        println!("  {:?}", self.socket(end).shutdown(how));
        self.model[end].shut_read |= reading;
        self.model[end].shut_write |= writing;
        self.await_quiescence();
    }

    pub fn close(&mut self, end: End) {
        if self.in_child {
            return skip("the parent holds it too");
        }
        self.before_last_close(end);
        self.copies[end as usize].clear();
        self.after_last_close(end);
    }

    fn closing_resets(&self, end: End) -> bool {
        self.model.unread(end) > 0 || self.model[end].linger == Some(0)
    }

    /// A reset would lose an unknown part of a flood, and a lingering close would wait for it.
    pub fn before_last_close(&mut self, end: End) {
        let disturbs = self.closing_resets(end) || self.model[end].linger.is_some();
        let ends_behind_flood = self.model[end].flood > 0 && self.model[end.peer()].shut_write;
        if ends_behind_flood || disturbs && self.model[end.peer()].flood > 0 {
            self.drain_floods();
        }
    }

    pub fn after_last_close(&mut self, end: End) {
        self.model.reset |= self.closing_resets(end);
        self.model.fallbacks += 1;
        let socket = &mut self.model[end];
        (socket.closed, socket.shut_write) = (true, true);
        let was_flooded = std::mem::take(&mut socket.flood) > 0;
        self.await_quiescence();
        if was_flooded {
            self.forget_edges();
        }
    }
}
