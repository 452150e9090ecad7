//! A listening kernel socket. The kernel does all its work, and we only keep the reason, if any, that
//! the connections which it accepts must stay on TCP.

use std::os::fd::RawFd;

use rsocket_core::config::stats::{Counts, SocketStatus};

use crate::runtime::lock::Lock;
use crate::runtime::log::Level;
use crate::runtime::{config, sandbox};
use crate::stats::reason::{InheritedReason, Reason};
use crate::stats::record::{StatsRecord, log_about};
use crate::sys::option_table::OptionId;
use crate::sys::{socket_options, tcp};

pub type Listener = Lock<ListenerState>;

pub struct ListenerState {
    pub fds: Vec<RawFd>,
    reason: InheritedReason,
    pub stats: StatsRecord,
}

impl ListenerState {
    /// `reason` comes from what the program did to the socket before it listened.
    pub fn new(fds: Vec<RawFd>, reason: InheritedReason) -> Self {
        let stats = StatsRecord::default();
        Self { fds, reason, stats }
    }

    fn fd(&self) -> RawFd {
        self.fds.first().copied().unwrap_or(-1)
    }

    /// Call this after the program's `listen`.
    pub fn note_listening(&mut self) {
        if !config::settings().ports.is_everything()
            && let Some(local) = tcp::local_address(self.fd())
            && let Err(reason) = Reason::check_port(local.port())
        {
            self.note_reason(&reason);
        }
        if self.reason.get().is_some() {
            self.start_stats();
        }
    }

    /// Returns the reason that a connection which has just been accepted starts with.
    pub fn note_accept(&mut self) -> Reason {
        if let (None, Err(reason)) = (self.reason.get(), Reason::check_coverage()) {
            // The listener's record names the cause for the connections that have none.
            self.note_reason(&reason);
            self.start_stats();
        }
        self.renew_stats();
        self.reason.get().cloned().unwrap_or(Reason::NotBusy)
    }

    /// Keeps `reason` if it is of a kind that accepted connections inherit.
    fn note_reason(&mut self, reason: &Reason) {
        let message = format_args!("on TCP, because {reason}");
        log_about(self.fd(), None, Level::Debug, message);
        self.reason.note(reason);
        self.publish_stats();
    }

    /// The program has set an option that needs TCP while it `is_on`.
    pub fn note_option(&mut self, id: OptionId, is_on: bool) {
        if is_on {
            self.note_reason(&Reason::Option(id));
        } else if !sandbox::has_kill_filter() && self.reason.forget_reversible() {
            let other = socket_options::find_fallback_option(self.fd());
            other.inspect(|&id| self.reason.note(&Reason::Option(id)));
            self.publish_stats();
        }
    }

    /// The listener is being left to a caller that no hook sees, so no `accept` will show it.
    pub fn leave_hooks(&mut self, reason: &Reason) {
        self.note_reason(reason);
        if *reason != Reason::Passed {
            self.start_stats();
        }
    }

    /// Asks for a new statistics record, if the listener has had one and the status board has come or gone since.
    pub fn renew_stats(&mut self) {
        if self.stats.is_outdated() {
            self.start_stats();
        }
    }

    pub fn end_stats(&mut self) {
        self.stats.end(Counts::default());
    }

    fn start_stats(&mut self) {
        self.stats.claim(self.fd());
        self.publish_stats();
    }

    fn publish_stats(&self) {
        self.stats.publish(Counts::default(), || SocketStatus {
            is_listener: true,
            cause: self.reason.get().map(Reason::cause),
            ..SocketStatus::default()
        });
    }

    pub fn remove_fd(&mut self, fd: RawFd) {
        self.fds.retain(|&other| other != fd);
        if self.fds.is_empty() {
            self.end_stats();
        }
    }
}
