//! Shutting down and closing. On a card that takes a round trip, which no step here waits for.

use std::net::Shutdown;

use rsocket_sys::clock::{self, Nanos};
use rsocket_verbs::Freeze;
use rustix::io::Errno;

use super::state::Stage;
use super::{Error, Result, Socket, State};
use crate::engine::Fault;
use crate::engine::wait::settle::{self, settle};

/// What the peer of a closed socket reads after the last byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// A reset if bytes are left unread here, and otherwise the end of the stream.
    AsTcp,
    EndOfStream,
    Reset,
}

#[derive(Clone, Copy)]
pub struct Leaving {
    says_farewell: bool,
    is_our_choice: bool,
    until: Nanos,
}

impl State {
    /// Follows every call on the stream.
    #[inline]
    pub(super) fn notice_end(&mut self) {
        if self.open_stream().is_some_and(|stream| stream.is_over()) {
            self.leave(true);
        }
    }

    #[cold]
    fn leave(&mut self, says_farewell: bool) {
        let Some(stream) = self.open_stream() else {
            return;
        };
        self.stage = Stage::Leaving(Leaving {
            says_farewell,
            is_our_choice: !stream.is_over(),
            until: clock::now() + settle::LIMIT,
        });
        self.stalls += 1;
        if !self.go_on_leaving() {
            self.nudge_service();
        }
    }

    /// Returns whether there is nothing more to wait for.
    pub(super) fn go_on_leaving(&mut self) -> bool {
        let (Stage::Leaving(leaving), Some(stream)) = (&self.stage, &mut self.stream) else {
            return true;
        };
        let is_late = clock::now() >= leaving.until;
        let is_done = match leaving.says_farewell {
            true => stream.stop() == Freeze::Done,
            false => stream.flush(),
        };
        if !is_done && !is_late {
            return false;
        }
        stream.abort();
        stream.disconnect();
        let has_peer_ended = stream.inbound().is_shut();
        self.has_left_first = leaving.is_our_choice && !has_peer_ended;
        if !leaving.is_our_choice && !has_peer_ended {
            let fault = stream.fault();
            self.reset(fault);
        }
        self.stage = Stage::Over;
        self.release_stream();
        true
    }

    fn reset(&mut self, fault: Option<Fault>) {
        let caused = |fault| Error::caused(Errno::CONNRESET, fault);
        self.error = Some(fault.map_or(Errno::CONNRESET.into(), caused));
        self.write_shut = true;
    }

    /// Lets go of a stream that is over, and so of its memory and its device, if it is of no more use.
    #[cold]
    pub(super) fn release_stream(&mut self) {
        let (Stage::Over, Some(stream)) = (&self.stage, &self.stream) else {
            return;
        };
        if self.is_lent || self.is_reserved {
            return;
        }
        let is_wanted = self.unread() > 0 && !self.is_closed;
        if is_wanted {
            // A device's removal waits for us, and so cannot wait for the program to read.
            if !stream.is_device_lost() {
                return;
            }
            self.reset(Some(Fault::DeviceLost));
        }
        self.stream = None;
    }

    pub fn shutdown(&mut self, how: Shutdown) -> Result<()> {
        let (reading, writing) = (how != Shutdown::Write, how != Shutdown::Read);
        self.poll();
        match self.stage {
            Stage::Listening(_) if reading => self.stage = Stage::New,
            Stage::Listening(_) => {}
            Stage::Connecting(_) => self.fail_to_connect(Errno::CONNRESET.into()),
            Stage::Over if !self.write_shut => self.write_shut = writing,
            Stage::Over if self.has_left_first => {}
            Stage::Leaving(_) => self.write_shut |= writing,
            Stage::Open => {
                self.read_shut |= reading;
                self.write_shut |= writing;
                self.stalls += 1;
                if self.read_shut && self.write_shut {
                    self.leave(true);
                } else if let Some(stream) = self.open_stream().filter(|_| writing) {
                    stream.shutdown();
                    self.notice_end();
                }
            }
            Stage::New | Stage::Bound(_) | Stage::Over => return Err(Errno::NOTCONN.into()),
        }
        Ok(())
    }

    fn start_closing(&mut self, parting: Parting) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        self.poll();
        // A loan that is still out has been forgotten, since it would have borrowed the socket.
        (self.is_lent, self.is_reserved) = (false, false);
        (self.read_shut, self.write_shut) = (true, true);
        match self.stage {
            Stage::Open => self.leave(self.says_farewell(parting)),
            Stage::Leaving(_) => {}
            _ => self.stage = Stage::Over,
        }
        self.release_stream();
        self.wake_all();
    }

    fn says_farewell(&self, parting: Parting) -> bool {
        parting == Parting::EndOfStream || parting == Parting::AsTcp && self.unread() == 0
    }

    /// As the process exits, does what the kernel would for TCP. Returns whether that is done.
    pub(super) fn prepare_for_exit(&mut self) -> bool {
        self.poll();
        if self.says_farewell(Parting::AsTcp) && matches!(self.stage, Stage::Open) {
            // It cannot fail on an open socket.
            let _ = self.shutdown(Shutdown::Write);
        }
        let is_flushed = (self.open_stream())
            .is_none_or(|stream| stream.flush() && (stream.has_landed() || stream.is_over()));
        is_flushed && self.go_on_leaving()
    }
}

impl Socket {
    /// Closes it for every handle, and leaves to the service whatever would have to wait.
    pub fn start_closing(&self, parting: Parting) {
        match self.lock() {
            Ok(mut state) => state.start_closing(parting),
            Err(_) => self.leave_to_parent(),
        }
    }

    /// As [`Self::start_closing`], and returns once the peer's card has all that was sent.
    pub fn close(&self, parting: Parting) {
        let is_first = self.lock().is_ok_and(|state| !state.is_closed);
        self.start_closing(parting);
        if is_first {
            settle(|| self.lock().map_or(true, |mut state| state.go_on_leaving()));
        }
    }

    /// In a forked child, closes the child's descriptors and disturbs nothing of the parent's.
    fn leave_to_parent(&self) {
        if let Ok(mut state) = self.state.try_lock() {
            (state.stage, state.stream) = (Stage::Over, None);
        }
    }
}
