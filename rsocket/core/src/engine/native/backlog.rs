//! A native listener's backlog. As on TCP, a client is connected, and can send, before it is accepted.
//! Messages to users call a client a *caller*.

use std::collections::VecDeque;
use std::mem;

use rsocket_cm::{Event, Id};
use rsocket_sys::clock::{self, MILLISECOND, Nanos};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::binding::Binding;
use super::error::{Error, Result};
use super::options::Options;
use crate::config::settings::Level;
use crate::engine::error::Error as EngineError;
use crate::engine::handshake::{Handshake, HandshakeProgress};
use crate::engine::schedule::TaskContext;
use crate::engine::stream::Stream;
use crate::protocol::Dialect;

/// Linux's default `somaxconn`. As many clients again wait in the connection manager, where they cost little.
const LONGEST_BACKLOG: u32 = 4096;
/// The longest backlog on a NIC, where each connection locks its rings in memory.
const NIC_BACKLOG: usize = 128;
/// The delay after a failure whose cause may last, as a lack of fds does.
const RETRY_DELAY: Nanos = 20 * MILLISECOND;
/// After so many failures to take its port again, a listener logs that and tries once a tick.
const QUICK_RETRIES: u32 = 100;
/// How often the connections that wait are polled. A poll at each arrival would be quadratic.
const SWEEP_PERIOD: Nanos = 200 * MILLISECOND;

#[derive(Default)]
pub struct Backlog {
    /// `None` while the port is lost: to another process, with a device, or to a change of credentials.
    id: Option<Id>,
    failed_binds: u32,
    limit: usize,
    handshakes: VecDeque<Box<Handshake>>,
    connected: VecDeque<Box<Stream>>,
    swept_at: Nanos,
    /// Why the last client was turned away.
    pub refusal: Option<Error>,
    /// How often there has been something new for `accept`.
    pub arrivals: u64,
    /// Messages for the socket to pass on.
    pub log: Vec<(Level, String)>,
}

/// Only this process's own lack of something is an error of `accept`, as on TCP.
fn is_shortage(error: &Error) -> bool {
    matches!(error.errno(), Errno::MFILE | Errno::NFILE | Errno::NOMEM)
}

/// Whether the cause is the client's own. A delay after each of those would let a flood starve the rest.
fn is_callers_fault(cause: &rsocket_cm::Error) -> bool {
    use rsocket_cm::Error::{Handshake, Stranger, Version};
    matches!(cause, Handshake(_) | Stranger { .. } | Version { .. })
}

impl Backlog {
    /// Takes the port, and listens there.
    pub fn listen(&mut self, binding: &mut Binding, options: &Options) -> rsocket_cm::Result<()> {
        let mut id = binding.take_id(options.id)?;
        id.listen(LONGEST_BACKLOG)?;
        (self.id, self.failed_binds) = (Some(id), 0);
        Ok(())
    }

    /// Takes the argument of `listen`. Each connection that waits holds an fd, and `accept` needs
    /// another, so the backlog is left at most half of the process's.
    pub fn set_limit(&mut self, backlog: u32) {
        let fds = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let affordable = (fds as usize / 2).max(NIC_BACKLOG);
        self.limit = (backlog.min(LONGEST_BACKLOG) as usize + 1).min(affordable);
    }

    pub fn is_ready(&self) -> bool {
        !self.connected.is_empty() || self.refusal.as_ref().is_some_and(is_shortage)
    }

    pub fn is_full(&self) -> bool {
        let waiting = self.handshakes.len() + self.connected.len();
        let is_on_nic = (self.connected.back()).is_some_and(|stream| stream.is_on_nic());
        waiting >= self.limit || waiting >= NIC_BACKLOG && (is_on_nic || self.connected.is_empty())
    }

    /// What `accept` should give, if it need not wait.
    pub fn pop(&mut self) -> Option<Result<Box<Stream>>> {
        let connection = self.connected.pop_front().map(Ok);
        connection.or_else(|| self.refusal.take_if(|error| is_shortage(error)).map(Err))
    }

    /// Frees the port until the next step. Returns the clients, which are reset as that is dropped.
    pub fn suspend(&mut self) -> Box<dyn Send> {
        self.id = None;
        let handshakes = mem::take(&mut self.handshakes);
        Box::new((handshakes, mem::take(&mut self.connected)))
    }

    /// Listens with a new id, if the process has the port.
    pub fn renew_id(&mut self, binding: &mut Binding, options: &Options) -> bool {
        let had_port = self.id.take().is_some();
        if had_port {
            self.listen_again(binding, options);
        }
        had_port
    }

    fn listen_again(&mut self, binding: &mut Binding, options: &Options) {
        let Err(error) = self.listen(binding, options) else {
            return;
        };
        self.failed_binds = self.failed_binds.saturating_add(1);
        if self.failed_binds == QUICK_RETRIES {
            let message = format!("this process gets no connections for now: {error}");
            self.log.push((Level::Error, message));
        }
        self.note_refusal(error.into());
    }

    fn note_refusal(&mut self, error: Error) {
        self.arrivals += u64::from(is_shortage(self.refusal.insert(error)));
    }

    fn turn_away(&mut self, error: EngineError) {
        let message = format!("a caller was turned away: {error}");
        self.log.push((Level::Warn, message));
        self.note_refusal(error.into());
    }

    /// The service thread's step: answers clients, and advances their handshakes.
    pub fn step(&mut self, context: &mut TaskContext, binding: &mut Binding, options: &Options) {
        if self.id.is_none() {
            self.listen_again(binding, options);
        }
        let is_well = self.answer_callers(options);
        for handshake in mem::take(&mut self.handshakes) {
            match handshake.advance() {
                Ok(HandshakeProgress::Waiting(handshake)) => {
                    context.watch(handshake.id());
                    self.handshakes.push_back(handshake);
                }
                Ok(HandshakeProgress::Done(stream)) => {
                    self.connected.push_back(stream);
                    self.arrivals += 1;
                }
                Err(error) => self.turn_away(error),
            }
        }
        match &self.id {
            Some(_) if self.is_full() => {}
            Some(id) if is_well => _ = context.watch(id),
            _ if self.failed_binds < QUICK_RETRIES => context.wake_after(RETRY_DELAY),
            _ => {}
        }
        self.sweep_if_due();
    }

    /// Returns false after a failure whose cause may last.
    fn answer_callers(&mut self, options: &Options) -> bool {
        // A bound keeps a flood of clients from holding the socket's lock.
        for _ in 0..self.limit.min(NIC_BACKLOG) {
            let has_room = !self.is_full();
            let id = self.id.as_mut().filter(|_| has_room);
            match id.and_then(Id::next_event) {
                None => break,
                Some(Event::ConnectRequest {
                    id, private_data, ..
                }) => match answer(*id, &private_data, options) {
                    Ok(handshake) => self.handshakes.push_back(handshake),
                    Err(error) => self.turn_away(error),
                },
                Some(Event::TurnedAway(error)) => {
                    let may_last = !is_callers_fault(&error);
                    self.turn_away(error.into());
                    if may_last {
                        return false;
                    }
                }
                // The id's device has gone, or the kernel refuses the id. Another may fare better.
                Some(_) => self.id = None,
            }
        }
        true
    }

    /// Grants credits to the connections that wait, and lets go of a device that is being removed.
    fn sweep_if_due(&mut self) {
        let now = clock::now();
        if now - self.swept_at < SWEEP_PERIOD {
            return;
        }
        self.swept_at = now;
        self.connected.retain_mut(|stream| {
            stream.poll();
            if stream.is_on_nic() {
                stream.process_events();
                if stream.is_over() {
                    stream.abort();
                    stream.disconnect();
                }
            }
            !stream.is_device_lost()
        });
    }
}

fn answer(mut id: Id, greeting: &[u8], options: &Options) -> Result<Box<Handshake>, EngineError> {
    // An option may have been set after `listen`.
    options.id.update(&mut id)?;
    Handshake::accept(id, greeting, Dialect::Native, options.params)
}
