//! A socket that other processes may hold: it is on TCP until this one is the last.

use std::sync::Arc;

use super::{Fork, Path, Socket, State};
use crate::epoll;
use crate::fd::Handle;
use crate::runtime::process;
use crate::share::holders::family::{self, Gap};
use crate::share::holders::{self, Sharing};
use crate::stats::reason::Reason;
use crate::sys::{errno, tcp};

/// Lasts while one of a shared socket's several numbers is closed, which drops the process's lock.
/// After a last `close`, dropping it does the waiting that `SO_LINGER` asks for.
pub struct Closing(Handle<Socket>, Option<Gap>);

impl Closing {
    pub fn new(socket: &Handle<Socket>, state: &State) -> Option<Self> {
        let is_shared = state.shared.is_some() && !state.fds.is_empty();
        (is_shared || state.linger.is_some())
            .then(|| Self(socket.clone(), is_shared.then(Gap::open)))
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        errno::kept(|| {
            let mut state = self.0.lock();
            state.show_again();
            self.1 = None;
            drop(state);
            self.0.linger();
        });
    }
}

impl State {
    /// Call this before another process can get the socket.
    pub(super) fn share(&mut self) {
        self.note_sharing();
        // Every holder inherits a final reason, so none will ask about the others.
        if self.shared.is_none()
            && (self.is_listener || self.reason.is_final())
            && self.unread() == 0
        {
            return;
        }
        let fd = self.fd();
        let sharing = self.shared.get_or_insert_with(Sharing::new);
        let shown = holders::prepare().and_then(|()| {
            // A `vfork` child's lock would be its own.
            if sharing.is_shown() || process::is_guest() {
                Ok(())
            } else {
                sharing.show(fd)
            }
        });
        shown.unwrap_or_else(|reason| self.explain(reason));
    }

    pub(super) fn show_again(&mut self) {
        let fd = self.fd();
        if let Some(Err(reason)) = self.shared.as_mut().map(|sharing| sharing.show(fd)) {
            self.explain(reason);
        }
    }

    /// Tells the other holders of a reason that they could not learn otherwise.
    pub(super) fn warn_holders(&self, reason: &Reason) {
        if self.shared.is_some() && reason.outlasts_holder() && process::owns_memory() {
            holders::bar(self.fd());
        }
    }

    /// The program is changing the socket's registration in a set that another process may have.
    pub fn note_shared_registration(&mut self) {
        if self.shared.is_some() {
            holders::note_registration(self.fd());
        }
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.shared.is_some() || self.relaying.stand_in.is_some()
    }

    /// Fails, with the reason, until this process alone has the real socket.
    pub(super) fn regain(&mut self, socket: &Handle<Socket>) -> Result<(), Reason> {
        let fd = self.fd();
        if let Some(sharing) = &self.shared {
            sharing.check_alone(fd)?;
            // A stand-in keeps its marks for the holders of the real socket that have yet to take it.
            let is_stale = match self.relaying.stand_in {
                Some(_) => holders::has_others_registration(fd),
                None => holders::clear_marks(fd),
            };
            if is_stale && !epoll::reconcile_after_fork(&mut self.watches, &self.fds) {
                return Err(Reason::Feature(
                    "an epoll registration that another process has changed",
                ));
            }
        }
        if self.relaying.stand_in.is_some() {
            self.leave_stand_in(socket)?;
            return self.regain(socket);
        }
        self.shared = None;
        (self.counters.lacks_reads, self.counters.lacks_writes) = (true, true);
        self.write_shut |= tcp::has_shut_writing(fd);
        Ok(())
    }

    /// Returns whether the child must show itself as a holder.
    pub fn prepare_to_fork(&mut self) -> bool {
        if let Path::Native(_) = self.path {
            return family::found().is_ok();
        }
        self.hand_back(Reason::Forked);
        if self.is_draining() {
            self.fds
                .clone()
                .into_iter()
                .for_each(|fd| epoll::forget_deleted(self, fd));
        }
        self.share();
        if let Path::Draining(leftover) = &mut self.path {
            self.relaying.may_move = true;
            if leftover.share().is_err() {
                self.abandon("the process has no memory left to share them with its child");
            }
        }
        self.shared.is_some()
    }

    pub fn expect_child(&mut self, fork: &Arc<Fork>) {
        self.with_native(|native| native.expect_child(fork));
    }

    /// In a forked child, lets go of what only the parent and its threads can use.
    pub fn leave_parent(&mut self) {
        (self.kernel_readers, self.kernel_writers, self.holds) = (0, 0, 0);
        self.buried.clear();
        self.leave_parents_record();
        self.show_again();
        let fd = self.fd();
        self.with_native(|native| native.leave_parent(fd));
    }
}
