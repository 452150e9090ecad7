//! What the service thread does for a socket, and for a process whose cards are about to fail it.

use super::{Path, Socket, State};
use crate::descriptors::{self, Handle};
use crate::process;
use crate::reason::Reason;
use crate::runtime::lock::Guard;
use crate::service::{self, Agenda, Key, Task};
use crate::wait::settle::settle;

struct Tending(Handle<Socket>);

impl Task for Tending {
    fn step(&mut self, agenda: &mut Agenda<'_>) -> bool {
        let mut state = self.0.lock();
        match state.with_native(|native| native.tend(agenda)) {
            Some(goes_on) => goes_on,
            None => state.tend_link(agenda),
        }
    }
}

impl Socket {
    /// Locks a socket that a `vfork` child is about to hand back. The kernel takes no command for
    /// a card from that child, so its parent's service thread does the work.
    pub fn lock_off_card(&self) -> Guard<'_, State> {
        if self.lock().is_on_card() && !process::owns_memory() {
            self.lock().hand_back(Reason::Inherited);
            settle(|| !self.lock().is_on_card());
        }
        self.lock()
    }
}

impl State {
    fn key(&self) -> Key {
        std::ptr::from_ref(self).addr()
    }

    /// Has the service thread look at the socket now, and for as long as it needs that.
    pub(super) fn call_service(&self) -> rustix::io::Result<()> {
        // A number that is being closed has left the table already.
        let Some(socket) = self
            .fds
            .iter()
            .find_map(|&fd| descriptors::socket_in_table(fd))
        else {
            return Ok(());
        };
        service::submit(self.key(), Box::new(Tending(socket)))
    }

    pub(super) fn nudge_service(&self) {
        service::nudge(self.key());
    }

    pub(super) fn is_on_card(&self) -> bool {
        matches!(&self.path, Path::Rings(link) if link.stream.is_on_card())
    }

    /// Hands back a connection that is on a card, or is looking for its peer through one.
    pub fn leave_card(&mut self, reason: Reason) {
        if self.is_on_card() || matches!(&self.path, Path::Tcp(search) if search.is_away()) {
            self.hand_back(reason);
        }
    }

    fn tend_link(&mut self, agenda: &mut Agenda<'_>) -> bool {
        if !self.is_on_card() {
            return false;
        }
        if let Some(link) = self.link() {
            link.stream.attend();
            link.stream.probe();
            if link.is_evicted {
                self.hand_back(Reason::Inherited);
            }
        }
        self.poll_ring();
        self.shed_if_idle().inspect(|&time| agenda.wake_at(time));
        self.link()
            .map(|link| agenda.watch(link.stream.id()))
            .is_some()
    }
}
