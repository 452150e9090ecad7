//! A socket can outlive its connection and make another, which must get nothing of the first.

use rustix::io::{Errno, Result};

use super::search::Search;
use super::{Counters, Path, Socket, State};
use crate::fd::Handle;
use crate::stats::reason::Reason;
use crate::sys::{self, label, sandbox, tcp};

impl Handle<Socket> {
    /// As `connect` with no address family: resets the connection, and drops what is unread.
    pub fn disconnect_tcp(&self) -> Result<()> {
        // Held across the call, so that no other thread links the old connection again.
        let mut state = self.lock();
        if state.relaying.stand_in.is_some() && !state.reason.is_final() && !sandbox::is_deadly() {
            // The real socket has the port and the network namespace that the next connection needs.
            let _ = state.regain(self);
        }
        state.forget_connection();
        rustix::net::connect_unspec(sys::borrow(state.fd()))
    }

    /// `kernel` makes the program's own call. After a non-blocking `connect`, the next one
    /// disconnects a socket that has died since.
    pub fn connect_tcp(&self, kernel: impl FnOnce() -> Result<usize>) -> Result<usize> {
        let has_died = self.lock().has_died();
        let result = kernel();
        let is_unchanged = matches!(
            result,
            Err(Errno::ISCONN | Errno::ALREADY | Errno::INVAL | Errno::FAULT | Errno::AFNOSUPPORT)
        );
        if has_died && !is_unchanged {
            self.lock().forget_connection();
        }
        result
    }
}

impl State {
    /// It makes no system call for a socket that has never been used.
    fn has_died(&self) -> bool {
        let bytes = self.counters.tcp_read + self.counters.tcp_written;
        (self.addresses.is_some() || bytes > 0) && tcp::addresses(self.fd()).is_none()
    }

    fn forget_connection(&mut self) {
        // A listener's other holders are not counted, and a proxy socket has another connection behind it.
        self.hand_back(match self.is_listener || self.is_shared() {
            true => Reason::Feature("a disconnect"),
            false => Reason::Interrupted("disconnected it"),
        });
        if self.relaying.inode.is_some() && !sandbox::is_deadly() {
            label::erase(self.fd());
        }
        (self.relaying.stand_in, self.relaying.origin) = (None, None);
        self.discard();
        (self.addresses, self.history) = (None, Default::default());
        (self.was_accepted, self.write_shut, self.owes_reset) = (false, false, false);
        // Kernels differ in whether a disconnect clears their counts.
        self.counters = Counters {
            lacks_reads: true,
            lacks_writes: true,
            ..Counters::default()
        };
        if let Path::Tcp(search) = &mut self.path
            && !self.reason.is_final()
            && !search.is_open()
        {
            *search = Search::new(0);
            self.search_again();
        }
    }
}
