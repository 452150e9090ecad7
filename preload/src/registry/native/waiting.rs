//! Polling a native socket, copying its bytes out, and sleeping on it.
//!
//! A thread that waits on a connection sleeps on the stream's *doorbell* fd. Whoever silences that could
//! rob the others of their wake-up, so it is silenced only while no thread sleeps on it.

use std::net::Shutdown;
use std::sync::Arc;

use rsocket_core::engine::native::{self, MAPPED_ROOM, SEND_ROOM};
use rsocket_core::engine::wait::event_fd::EventFd;
use rustix::event::PollFlags;

use super::state::NativeState;
use crate::connection::{ReceiveRequest, Waiter};
use crate::runtime::service;

impl NativeState {
    /// Polls, and gives what `poll` should say. For a listener that also shows that this process wants
    /// its connections, so the service thread takes the port.
    #[inline]
    pub fn readiness(&mut self) -> PollFlags {
        self.update(|native| {
            native.socket.poll();
            if native.socket.is_listening() && native.port_claim.claim() {
                native.socket.request_service();
            }
            native.socket.events() - SEND_ROOM - MAPPED_ROOM
        })
    }

    #[inline]
    pub fn ring_received(&self) -> u64 {
        self.socket.bytes_arrived()
    }

    pub fn poll_queued_bytes(&mut self) -> usize {
        self.readiness();
        self.socket.unread()
    }

    /// Copies what there is into the program's buffers, and leaves any ending to the next read.
    #[inline]
    pub fn copy_available(&mut self, request: &mut ReceiveRequest<'_>) {
        self.update(|Self { socket, .. }| {
            socket.poll_for(request.into.room());
            if request.peeks {
                // Each attempt of a peek starts again from the first unread byte.
                let (mut into, got) = (request.into, &mut request.got);
                into.probe(socket.unread());
                *got = 0;
                while let len @ 1.. = into.fill(usize::MAX, |to| Some(socket.copy_unread(*got, to)))
                {
                    *got += len;
                }
                request.into.has_faulted = into.has_faulted;
                return;
            }
            if request.got == 0 {
                request.into.probe(socket.unread());
            }
            while socket.unread() > 0
                && let len @ 1.. =
                    (request.into).fill(usize::MAX, |to| Some(socket.copy_unread(0, to)))
            {
                socket.consume(len);
                request.got += len;
            }
        });
    }

    /// Shuts the socket down, and wakes the sleepers if that has made it ready.
    pub fn shutdown(&mut self, how: Shutdown) -> native::Result<()> {
        let before = self.socket.events();
        self.socket.shutdown(how)?;
        if self.sleepers > 0 && self.socket.is_open() && !before.contains(self.socket.events()) {
            self.alarm.ring();
        }
        Ok(())
    }

    pub fn note_doorbell(&mut self) {
        self.has_doorbell_rung = true;
    }

    fn may_silence_doorbell(&self) -> bool {
        self.sleepers == 0 && (self.has_doorbell_rung || self.socket.is_doorbell_stale())
    }

    /// Has the peer's next message ring the doorbell. Returns false if that is still ringing for other threads.
    pub fn arm(&mut self) -> bool {
        let silences = self.may_silence_doorbell();
        self.update(|native| {
            if silences {
                native.has_doorbell_rung = false;
                native.socket.silence_doorbell();
            }
            native.socket.arm();
        });
        let has_doorbell = self.socket.doorbell().is_some();
        if silences && has_doorbell {
            // The sets that watch the doorbell may have missed its ringing.
            self.file.registrations.notify(PollFlags::empty());
        }
        !(has_doorbell && self.has_doorbell_rung)
    }

    /// Arms the socket, and counts the caller as asleep. `None` means that it should yield and try again.
    pub fn begin_sleep(&mut self, for_input: bool) -> Option<Waiter> {
        if !self.arm() {
            return None;
        }
        let is_listening = self.socket.is_listening();
        if is_listening && self.event_fd.is_none() {
            // A forked child makes its own.
            self.event_fd = EventFd::new().ok();
        }
        let fd = match &self.event_fd {
            Some(_) if is_listening && !for_input => None,
            Some(event_fd) => {
                if is_listening && self.socket.events().is_empty() {
                    event_fd.clear();
                }
                Some(event_fd.descriptor())
            }
            None => self.socket.doorbell(),
        };
        self.sleepers += u32::from(fd.is_some());
        let mut waiter = Waiter::new(fd.map(Arc::clone), false);
        if self.socket.is_open() && !self.file.fds.is_empty() {
            waiter.alarm = self.alarm.arm();
        }
        Some(waiter)
    }

    pub fn end_sleep(&mut self, waiter: &Waiter) {
        if waiter.doorbell.is_none() {
            return;
        }
        self.sleepers -= 1;
        self.has_doorbell_rung |= waiter.has_rung;
        if self.sleepers == 0 {
            self.ended_streams.drain(..).for_each(service::dispose);
            self.close_if_unused();
        }
        if self.socket.is_on_nic() && self.may_silence_doorbell() {
            // Some NICs ignore an arming until the last event has been read, and a set may have armed meanwhile.
            self.file.registrations.notify(PollFlags::empty());
        }
    }
}
