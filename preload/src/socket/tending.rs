//! What the service thread does for a socket, and for a process whose cards are about to fail it.

use rsocket_core::engine::wait::settle::settle;

use super::{Path, Socket, State};
use crate::descriptors;
use crate::fd::Handle;
use crate::runtime::lock::Guard;
use crate::runtime::{config, process};
use crate::service::{self, Agenda, Key, Task};
use crate::stats::reason::Reason;

struct Tending(Handle<Socket>);

impl Task for Tending {
    fn step(&mut self, agenda: &mut Agenda<'_>) -> bool {
        let mut state = self.0.lock();
        let goes_on = match state.with_native(|native| native.tend(agenda)) {
            Some(goes_on) => goes_on,
            None => state.tend_link(agenda),
        };
        let next_step = state.go_on_closing();
        next_step.inspect(|&time| agenda.wake_at(time));
        let goes_on = goes_on || next_step.is_some();
        if !goes_on {
            service::lock_desk().sockets.remove(&state.key());
        }
        goes_on
    }
}

/// The sockets that may be using a card, though the program may have closed them.
fn tended_sockets() -> Vec<Handle<Socket>> {
    let may_have_any = config::may_use_service() && process::owns_memory();
    let sockets = may_have_any.then(|| service::lock_desk().sockets.values().cloned().collect());
    sockets.unwrap_or_default()
}

/// Takes every connection off its card, and waits for them all together.
pub fn leave_cards(reason: Reason) {
    let sockets = [descriptors::all_sockets(), tended_sockets()].concat();
    for socket in &sockets {
        socket.lock().start_leaving();
    }
    for socket in &sockets {
        let mut state = socket.lock();
        state.leave_card(reason.clone());
        state.finish_closing();
    }
}

/// Waits for every connection that has begun to leave its card, and so for their descriptors.
pub fn finish_leaving() {
    for socket in tended_sockets() {
        let mut state = socket.lock();
        if state.is_leaving() {
            state.retire(false);
        }
        state.finish_closing();
    }
}

/// Waits for the closes that the service thread has yet to finish: all, or those of connections
/// with `port` at either end.
pub fn finish_closes(port: Option<u16>) {
    for socket in tended_sockets() {
        let mut state = socket.lock();
        let ports = state.addresses.map(|ends| [ends.0.port(), ends.1.port()]);
        if port.is_none_or(|port| ports.is_some_and(|ports| ports.contains(&port))) {
            state.finish_closing();
        }
    }
}

impl Socket {
    /// Locks a socket that a `vfork` child is about to hand back. The kernel takes no command for
    /// a card from that child, so its parent's service thread does the work.
    pub fn lock_off_card(&self) -> Guard<'_, State> {
        if self.lock().is_on_nic() && !process::owns_memory() {
            self.lock().hand_back(Reason::Inherited);
            settle(|| !self.lock().is_on_nic());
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
        service::submit(self.key(), Box::new(Tending(socket.clone())))?;
        service::lock_desk().sockets.insert(self.key(), socket);
        Ok(())
    }

    pub(super) fn is_tended(&self) -> bool {
        service::lock_desk().sockets.contains_key(&self.key())
    }

    pub(super) fn nudge_service(&self) {
        service::nudge(self.key());
    }

    pub fn is_on_nic(&self) -> bool {
        matches!(&self.path, Path::Rings(link) if link.stream.is_on_nic())
    }

    /// Hands back a connection that is on a card, or is looking for its peer through one.
    fn leave_card(&mut self, reason: Reason) {
        if self.is_on_nic() || matches!(&self.path, Path::Tcp(search) if search.is_away()) {
            self.hand_back(reason);
        }
    }

    fn tend_link(&mut self, agenda: &mut Agenda<'_>) -> bool {
        if !self.is_on_nic() {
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
        self.send_fin_if_landed();
        self.shed_if_idle().inspect(|&time| agenda.wake_at(time));
        let Some(link) = self.link() else {
            return false;
        };
        agenda.watch(link.stream.id());
        link.next_step().inspect(|&time| agenda.wake_at(time));
        true
    }
}
