//! What `poll` would say of a native socket, and how its changes are noticed: by a waiter, which sleeps
//! on the *doorbell* (the fd of the stream's completion channel), and by the service thread's step.

use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, MILLISECOND, Nanos, SECOND};
use rustix::event::PollFlags;

use super::socket::{NativeSocket, SocketEvent, SocketPhase};
use crate::engine::schedule::TaskContext;
use crate::engine::wait::retry::retry_delay;
use crate::protocol::Outbound;

/// Room for at least a byte, which is what a blocked write waits for. `OUT` needs ample room, so that
/// a write which follows it does not block. No program is told of this flag.
pub const SEND_ROOM: PollFlags = PollFlags::from_bits_retain(1 << 14);
/// Room for a write to a mapped region. No program is told of this flag.
pub const MAPPED_ROOM: PollFlags = PollFlags::WRBAND;

const INPUT_ENDED: PollFlags = PollFlags::IN.union(PollFlags::RDHUP);
const ENDINGS: PollFlags = PollFlags::RDHUP.union(PollFlags::HUP).union(PollFlags::ERR);

/// The most of the peer's ring that must be free for a socket to count as writable.
const AMPLE_ROOM: usize = 128 << 10;
/// The service thread stops polling for a reader's sake once its delay has grown to this.
const LONGEST_POLL_DELAY: Nanos = 250 * MILLISECOND;
/// The most that a batch waits, after credits have returned, in a program that makes no call.
const LONGEST_BATCH_DELAY: Nanos = 16 * MILLISECOND;

/// A snapshot of a socket, from which an edge-triggered waiter can tell what is new.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    events: PollFlags,
    arrivals: u64,
    stalls: u64,
}

impl Progress {
    /// Whether bytes or clients have come since `seen`, even if they have all been taken.
    pub fn has_arrivals_since(self, seen: Self) -> bool {
        self.arrivals != seen.arrivals
    }

    /// The events that have had an edge since `seen`.
    pub fn edges_since(self, seen: Self) -> PollFlags {
        if !seen.events.contains(self.events & ENDINGS) {
            return self.events;
        }
        let was_full = self.stalls != seen.stalls || !seen.events.contains(PollFlags::OUT);
        let input = flag_if(PollFlags::IN, self.has_arrivals_since(seen));
        self.events & (input | flag_if(PollFlags::OUT, was_full))
    }
}

#[inline]
fn flag_if(flag: PollFlags, is_set: bool) -> PollFlags {
    if is_set { flag } else { PollFlags::empty() }
}

impl NativeSocket {
    /// The socket's events, as of the last [`Self::poll`].
    #[inline]
    pub fn events(&self) -> PollFlags {
        let output = match (&self.phase, &self.stream) {
            (SocketPhase::Open, _) if !self.write_shut && self.is_reserved => PollFlags::empty(),
            (SocketPhase::Open, Some(stream)) if !self.write_shut => {
                let ample = flag_if(PollFlags::OUT, self.has_ample_room(stream.outbound()));
                flag_if(SEND_ROOM | ample, stream.room() > 0)
                    | flag_if(MAPPED_ROOM, stream.may_write_mapped())
            }
            (SocketPhase::Idle, _) => return PollFlags::OUT | PollFlags::HUP,
            (SocketPhase::Listening(backlog), _) => {
                return flag_if(PollFlags::IN, backlog.is_ready());
            }
            (SocketPhase::Connecting(_), _) => return PollFlags::empty(),
            (SocketPhase::Orphaned, _) => return PollFlags::IN | PollFlags::OUT | ENDINGS,
            _ if self.is_another_thread_exiting() => return PollFlags::empty(),
            _ => PollFlags::OUT | SEND_ROOM | MAPPED_ROOM,
        };
        if self.is_lent {
            return output;
        }
        let is_ended = self.is_input_over();
        output
            | flag_if(PollFlags::IN, self.unread() >= self.options.low_water)
            | flag_if(INPUT_ENDED, is_ended)
            | flag_if(PollFlags::HUP, is_ended && self.write_shut)
            | flag_if(PollFlags::ERR, self.error.is_some())
    }

    /// Whether a quarter of the peer's ring is free. A peer that has read everything is sure to have that
    /// free again, and half of its first window too, which serves while the ring's size is not known.
    #[inline]
    fn has_ample_room(&self, outbound: &Outbound) -> bool {
        let free = outbound.window_bytes();
        let needed = ((free + outbound.backlog()) / 4).max(self.first_window / 2);
        free >= needed.min(AMPLE_ROOM) + self.batch.len
    }

    pub fn progress(&self) -> Progress {
        Progress {
            events: self.events(),
            arrivals: match &self.phase {
                SocketPhase::Listening(backlog) => backlog.arrivals,
                _ => self.bytes_arrived(),
            },
            stalls: self.stalls,
        }
    }

    /// There is one from [`SocketEvent::Connected`] until the connection has ended.
    pub fn doorbell(&self) -> Option<&Arc<Descriptor>> {
        let is_live = self.is_open() || self.is_closing();
        self.stream.as_ref().filter(|_| is_live)?.doorbell()
    }

    /// Has the peer's next message ring the doorbell, and then polls for what came before that.
    pub fn arm(&mut self) {
        if self.doorbell().is_some() {
            self.stream.iter_mut().for_each(|stream| stream.arm());
            self.poll();
        }
    }

    /// Whether a NIC may have rung the doorbell while nobody was watching it.
    pub fn is_doorbell_stale(&self) -> bool {
        (self.stream.as_ref()).is_some_and(|stream| stream.is_doorbell_pending())
    }

    /// Makes the doorbell unreadable, and notices if it has hung up. Poll or arm afterwards.
    pub fn silence_doorbell(&mut self) {
        if self.doorbell().is_some()
            && let Some(stream) = &mut self.stream
            && !stream.drain_doorbell()
        {
            stream.process_events();
            stream.handle_disconnect();
        }
    }

    /// Whether the peer's writes to mapped memory land only when the socket is polled.
    pub fn is_staging(&self) -> bool {
        (self.stream.as_ref()).is_some_and(|stream| stream.is_staging())
    }

    /// The service thread's step, which never waits. Returns whether the socket needs another.
    pub fn step(&mut self, context: &mut TaskContext<'_>) -> bool {
        self.advance_connect();
        self.step_connection(context);
        self.advance_close();
        match &mut self.phase {
            SocketPhase::Listening(backlog) => {
                backlog.step(context, &mut self.binding, &self.options);
                let lines = backlog.log.drain(..);
                (self.events).extend(lines.map(|(level, text)| SocketEvent::Log(level, text)));
            }
            SocketPhase::Connecting(dial) => _ = dial.id().map(|id| context.watch(id)),
            SocketPhase::Open => {}
            SocketPhase::Closing(_, since) => {
                context.wake_after(retry_delay(clock::now() - *since))
            }
            _ => return false,
        }
        true
    }

    /// Notices a dead peer, link or device, and moves credits for a program that makes no call.
    fn step_connection(&mut self, context: &mut TaskContext<'_>) {
        let (SocketPhase::Open, Some(stream)) = (&self.phase, &mut self.stream) else {
            return;
        };
        let before = stream.inbound().messages();
        let credits = stream.params().geometry.credits;
        stream.poll();
        // So many messages at once mean a sender that is short of credits, and a reader that is away.
        let is_neglected = stream.inbound().messages().wrapping_sub(before) >= credits / 4;
        let (service, second) = (&mut self.service, clock::now() / SECOND);
        let probes = self.is_on_nic && std::mem::replace(&mut service.probed_in, second) != second;
        if stream.is_staging() {
            // On shared memory the doorbell is the id's fd as well.
            self.silence_doorbell();
            self.arm();
            self.doorbell().inspect(|fd| context.watch_readable(fd));
        } else if context.is_woken || probes || !service.is_watched {
            stream.process_events();
            service.is_watched = context.watch(stream.id());
            if probes {
                stream.ping_if_idle();
            }
        }
        self.poll();

        let slower = self.service.poll_delay.map(|delay| 2 * delay);
        let is_busy = std::mem::take(&mut self.batch.is_recent) || is_neglected;
        self.service.poll_delay = match slower {
            _ if is_busy => Some(MILLISECOND),
            _ if self.batch.len > 0 => Some(slower.unwrap_or(MILLISECOND).min(LONGEST_BATCH_DELAY)),
            _ => slower.filter(|&delay| delay < LONGEST_POLL_DELAY),
        };
        (self.service.poll_delay).inspect(|&delay| context.wake_after(delay));
    }
}
