//! A ping-pong on the layers under the sockets: the connection manager and one queue pair.
//!
//! ```sh
//! cargo run --release --example verbs -- serve 127.0.0.1:7000
//! cargo run --release --example verbs -- call 127.0.0.1:7000
//! ```
//!
//! Name a provider after the address, such as `ibverbs`, to use a device.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rsocket_cm::{Event, Id};
use rsocket_providers::{Any, ProviderKind, Selection};
use rsocket_verbs::{
    Access, Capacities, CompletionKind, CompletionQueue, DomainOptions, MemoryRegion, Operation,
    Payload, ProtectionDomain, QueuePair, SendRequest,
};

const ROUNDS: u64 = 1000;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).collect();
    let name = words.get(2).map_or("shm", String::as_str);
    let kind = ProviderKind::ALL.iter().find(|kind| kind.name() == name);
    let id = Id::with_providers(Selection::named([*kind.context("no such provider")?]));
    match &words[..] {
        [role, address, ..] if role == "serve" => serve(id, address.parse()?),
        [role, address, ..] if role == "call" => call(id, address.parse()?),
        _ => bail!("usage: verbs serve|call ADDRESS [PROVIDER]"),
    }
}

fn serve(mut listener: Id, address: SocketAddr) -> Result<()> {
    listener.bind(address)?;
    listener.listen(1)?;
    println!(
        "listening on {}",
        listener.local_address().unwrap_or(address)
    );
    let Some(Event::ConnectRequest { mut id, .. }) = listener.wait(None)? else {
        bail!("no request came");
    };
    let mut end = End::new(&id)?;
    id.accept(&mut end.pair, &[])?;
    expect(&mut id, |event| matches!(event, Event::Established))?;
    for _ in 0..ROUNDS {
        let counter = end.receive()?;
        end.send(counter + 1)?;
    }
    expect(&mut id, |event| matches!(event, Event::Disconnected))
}

fn call(mut id: Id, server: SocketAddr) -> Result<()> {
    id.resolve_address(server)?;
    expect(&mut id, |event| matches!(event, Event::AddressResolved))?;
    id.resolve_route()?;
    expect(&mut id, |event| matches!(event, Event::RouteResolved))?;
    let mut end = End::new(&id)?;
    id.connect(&end.pair, &[])?;
    expect(&mut id, |event| {
        matches!(event, Event::ConnectResponse { .. })
    })?;
    id.establish(&mut end.pair)?;

    let start = Instant::now();
    for counter in 0..ROUNDS {
        end.send(counter)?;
        ensure!(end.receive()? == counter + 1, "the wrong counter came back");
    }
    println!(
        "{ROUNDS} round trips, {:.1?} each",
        start.elapsed() / ROUNDS as u32
    );
    Ok(id.disconnect(&mut end.pair)?)
}

fn expect(id: &mut Id, is_wanted: fn(&Event) -> bool) -> Result<()> {
    let event = id.wait(Some(TIMEOUT))?.context("the peer is silent")?;
    ensure!(is_wanted(&event), "unexpected {event:?}");
    Ok(())
}

struct End {
    pair: QueuePair<Any>,
    queue: CompletionQueue<Any>,
    buffer: MemoryRegion<Any>,
}

impl End {
    fn new(id: &Id) -> Result<Self> {
        let device = id.device().context("the id has no device")?;
        let domain = ProtectionDomain::new(device, DomainOptions::default())?;
        let queue = CompletionQueue::new(device, 128)?;
        let mut capacities = Capacities::default();
        capacities.inline_bytes = 8;
        let mut pair = QueuePair::new(&domain, &queue, &queue, capacities)?;
        let buffer = MemoryRegion::allocate(&domain, 8, Access::LOCAL_WRITE)?;
        id.prepare(&mut pair)?;
        pair.post_receive(0, &[buffer.segment(0, 8)])?;
        Ok(Self {
            pair,
            queue,
            buffer,
        })
    }

    fn send(&mut self, counter: u64) -> Result<()> {
        let (send, bytes) = (Operation::Send { immediate: None }, counter.to_be_bytes());
        let request = SendRequest::new(send, Payload::Inline(&bytes)).signalled(counter);
        Ok(self.pair.post_send(request)?)
    }

    fn receive(&mut self) -> Result<u64> {
        let start = Instant::now();
        loop {
            match self.queue.poll().map(|done| done.outcome).transpose()? {
                Some(CompletionKind::Received { .. }) => break,
                _ if start.elapsed() > TIMEOUT => bail!("the peer is silent"),
                // The peer may need this core.
                _ => thread::yield_now(),
            }
        }
        let mut counter = [0; 8];
        self.buffer
            .memory()
            .read(0, &mut counter)
            .context("the buffer is too short")?;
        self.pair.post_receive(0, &[self.buffer.segment(0, 8)])?;
        Ok(u64::from_be_bytes(counter))
    }
}
