//! The socket of the `verbs` workload: messages of one size as RDMA writes with immediate data, on
//! a queue pair that is polled.
//!
//! Each end has room for one message, so the two must take turns.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rsocket_cm::{Event, Id};
use rsocket_core::config::settings::Settings;
use rsocket_providers::Any;
use rsocket_verbs::{
    Access, Capacities, CompletionKind, CompletionQueue, DomainOptions, MemoryRegion, Operation,
    Payload, ProtectionDomain, QueuePair, RemoteAddress, SendRequest,
};

const QUEUE_DEPTH: u32 = 64;
/// A device frees places in the send queue only when a signalled request completes.
const SIGNAL_INTERVAL: u32 = 16;
/// Empty polls between yields. The peer may need this core.
const SPINS: u32 = 512;
const EVENT_INTERVAL: Duration = Duration::from_millis(10);
const TIMEOUT: Duration = Duration::from_secs(20);

/// One end of a connected queue pair.
pub struct Link {
    pair: QueuePair<Any>,
    queue: CompletionQueue<Any>,
    /// Holds the incoming message, and then the outgoing one.
    region: MemoryRegion<Any>,
    id: Id,
    pub device_name: String,
    spins: u32,
    size: u32,
    peer_inbox: RemoteAddress,
    sent: u32,
    /// Requests that hold a place in the send queue.
    unconfirmed: u32,
    received: u32,
    has_message: bool,
}

/// Returns the listener and its port.
pub fn listen(address: SocketAddr) -> Result<(Id, u16)> {
    let mut listener = new_id()?;
    listener.bind(address)?;
    listener.listen(1)?;
    let bound = listener.local_address().context("no port was bound")?;
    Ok((listener, bound.port()))
}

pub fn accept(mut listener: Id, size: u32) -> Result<Link> {
    let (id, private_data) = match listener.wait(None)? {
        Some(Event::ConnectRequest {
            id, private_data, ..
        }) => (*id, private_data),
        other => return Err(unexpected(other)),
    };
    let mut link = Link::new(id, size)?;
    link.peer_inbox = decode(&private_data)?;
    link.id.accept(&mut link.pair, &encode(&link.region))?;
    expect(&mut link.id, |event| matches!(event, Event::Established))?;
    Ok(link)
}

pub fn connect(server: SocketAddr, size: u32) -> Result<Link> {
    let mut id = new_id()?;
    id.resolve_address(server)?;
    expect(&mut id, |event| matches!(event, Event::AddressResolved))?;
    id.resolve_route()?;
    expect(&mut id, |event| matches!(event, Event::RouteResolved))?;
    let mut link = Link::new(id, size)?;
    link.id.connect(&link.pair, &encode(&link.region))?;
    link.peer_inbox = match link.id.wait(Some(TIMEOUT))? {
        Some(Event::ConnectResponse { private_data, .. }) => decode(&private_data)?,
        other => return Err(unexpected(other)),
    };
    link.id.establish(&mut link.pair)?;
    Ok(link)
}

fn new_id() -> Result<Id> {
    Ok(Id::with_providers(Settings::from_env()?.providers))
}

fn expect(id: &mut Id, is_wanted: fn(&Event) -> bool) -> Result<()> {
    match id.wait(Some(TIMEOUT))? {
        Some(event) if is_wanted(&event) => Ok(()),
        other => Err(unexpected(other)),
    }
}

fn unexpected(event: Option<Event>) -> anyhow::Error {
    match event {
        None => anyhow!("the peer did not answer in {TIMEOUT:?}"),
        Some(Event::Failed(error) | Event::TurnedAway(error)) => error.into(),
        Some(Event::Rejected { reason, .. }) => anyhow!("the connection was rejected ({reason:?})"),
        Some(Event::DeviceRemoved) => anyhow!("the device was removed"),
        Some(other) => anyhow!("the connection manager reported {other:?}"),
    }
}

/// The private data that tells the peer where to write.
fn encode(region: &MemoryRegion<Any>) -> Vec<u8> {
    let inbox = region.remote_address();
    [&inbox.address.to_be_bytes()[..], &inbox.key.to_be_bytes()].concat()
}

/// A device pads private data, so more may follow.
fn decode(private_data: &[u8]) -> Result<RemoteAddress> {
    let parts = private_data.split_first_chunk();
    let parts = parts.and_then(|(address, rest)| Some((*address, *rest.first_chunk()?)));
    let (address, key) = parts.context("the peer did not say where to write")?;
    Ok(RemoteAddress {
        address: u64::from_be_bytes(address),
        key: u32::from_be_bytes(key),
    })
}

impl Link {
    fn new(id: Id, size: u32) -> Result<Self> {
        let device = id.device().context("the connection has no device")?;
        let limits = device.attributes();
        let domain = ProtectionDomain::new(device, DomainOptions::default())?;
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let region = MemoryRegion::allocate(&domain, 2 * size as usize, access)?;
        let queue = CompletionQueue::new(device, 2 * QUEUE_DEPTH)?;
        let mut wanted = Capacities::default();
        (wanted.send_requests, wanted.receive_requests) = (QUEUE_DEPTH, QUEUE_DEPTH);
        wanted.inline_bytes = size.min(limits.max_inline);
        let mut pair = QueuePair::new(&domain, &queue, &queue, wanted)?;
        id.prepare(&mut pair)?;
        pair.post_empty_receives(QUEUE_DEPTH / 2)?;
        Ok(Self {
            pair,
            queue,
            region,
            device_name: format!("{} ({})", limits.name, limits.provider),
            // A software device does its work on the core that polls it.
            spins: if limits.is_software { 1 } else { SPINS },
            id,
            size,
            peer_inbox: RemoteAddress::default(),
            sent: 0,
            unconfirmed: 0,
            received: 0,
            has_message: false,
        })
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        let has_room = self.poll_until(|link| link.unconfirmed < QUEUE_DEPTH)?;
        ensure!(has_room, "the peer has disconnected");
        let outbox = [self.region.segment(self.size as usize, self.size)];
        let payload = if self.size <= self.pair.capacities().inline_bytes {
            Payload::Inline(message)
        } else {
            // The peer has answered the last message, so the device has done with it.
            let copied = self.region.memory().write(self.size as usize, message);
            copied.context("the message is too long")?;
            Payload::Segments(&outbox)
        };
        let (to, immediate) = (self.peer_inbox, Some(self.sent));
        let mut request = SendRequest::new(Operation::Write { to, immediate }, payload);
        self.sent = self.sent.wrapping_add(1);
        request.signalled = self.sent.is_multiple_of(SIGNAL_INTERVAL);
        self.pair.post_send(request)?;
        self.unconfirmed += 1;
        // Replaces the receive that this turn uses, while the message is on its way.
        Ok(self.pair.post_empty_receives(1)?)
    }

    /// Returns false if the peer disconnects first.
    fn poll_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<bool> {
        let mut empty_polls = 0;
        // When the first yield was, and how long after it to poll for events next.
        let mut waiting = None;
        while !is_done(self) {
            if let Some(completion) = self.queue.poll() {
                self.complete(completion.outcome?)?;
                continue;
            }
            empty_polls += 1;
            if empty_polls < self.spins {
                hint::spin_loop();
                continue;
            }
            empty_polls = 0;
            thread::yield_now();
            let (since, next_poll) =
                waiting.get_or_insert_with(|| (Instant::now(), EVENT_INTERVAL));
            let waited = since.elapsed();
            if waited >= *next_poll {
                *next_poll = waited + EVENT_INTERVAL;
                match self.id.next_event() {
                    Some(Event::Disconnected) => return Ok(false),
                    None if waited < TIMEOUT => {}
                    other => return Err(unexpected(other)),
                }
            }
        }
        Ok(true)
    }

    fn complete(&mut self, completion: CompletionKind) -> Result<()> {
        match completion {
            CompletionKind::Written => {
                self.unconfirmed = self.unconfirmed.saturating_sub(SIGNAL_INTERVAL)
            }
            CompletionKind::WriteArrived { bytes, immediate }
                if (bytes, immediate) == (self.size, self.received) && !self.has_message =>
            {
                self.received = self.received.wrapping_add(1);
                self.has_message = true;
            }
            other => bail!("in place of message {} came {other:?}", self.received),
        }
        Ok(())
    }
}

/// Reads one whole message, or nothing once the peer has disconnected.
impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let has_arrived = self.poll_until(|link| link.has_message);
        if !has_arrived.map_err(io::Error::other)? {
            return Ok(0);
        }
        self.has_message = false;
        let message = into.get_mut(..self.size as usize);
        let copied = message.and_then(|message| self.region.memory().read(0, message));
        copied.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.size as usize)
    }
}

/// Writes one whole message.
impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let message = bytes.get(..self.size as usize);
        let message = message.ok_or(io::ErrorKind::InvalidInput)?;
        self.send(message).map_err(io::Error::other)?;
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair_of(client_size: u32, server_size: u32) -> (Link, Link) {
        let (listener, port) = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let server = thread::spawn(move || accept(listener, server_size).unwrap());
        let client = connect(([127, 0, 0, 1], port).into(), client_size).unwrap();
        (client, server.join().unwrap())
    }

    #[test]
    fn turns_outlast_the_queues_and_a_disconnection_is_the_end() {
        let (mut client, mut server) = pair_of(8, 8);
        let mut message = [0; 8];
        for number in 0..u64::from(5 * QUEUE_DEPTH) {
            client.write_all(&number.to_be_bytes()).unwrap();
            server.read_exact(&mut message).unwrap();
            assert_eq!(message, number.to_be_bytes());
            server.write_all(&number.to_le_bytes()).unwrap();
            client.read_exact(&mut message).unwrap();
            assert_eq!(message, number.to_le_bytes());
        }
        drop(client);
        assert_eq!(server.read(&mut message).unwrap(), 0);
    }

    #[test]
    fn a_message_of_another_size_is_an_error() {
        let (mut client, mut server) = pair_of(4, 8);
        client.write_all(&[1; 4]).unwrap();
        let error = server.read(&mut [0; 8]).unwrap_err().to_string();
        assert!(error.starts_with("in place of message 0"), "{error}");
    }
}
