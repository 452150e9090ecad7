//! The `idle` workload: many connections, in an epoll set at each end. All are kept busy for a
//! while, then one alone, and then none. It measures memory, and CPU time with and without traffic.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::iter::zip;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::param::page_size;

use super::latency::median_nanos;
use super::plan::Plan;
use crate::metric::Metric;
use crate::sample::Sample;
use crate::sys;

/// A sequence number, which is echoed, and then room for the server's [`Usage`].
type Message = [[u8; 8]; 8];
/// The sequence number that asks the server for its [`Usage`].
const USAGE: u64 = u64::MAX;
/// Round trips on every connection: enough to upgrade it and then go all round its first ring.
const BUSY_ROUND_TRIPS: u64 = 200;
/// Round trips that show whether a connection has left TCP. With fewer, one direction on TCP
/// could pass for two keep-alives.
const PROOF_ROUND_TRIPS: u64 = 3;

/// What one end has used so far.
#[derive(Clone, Copy)]
struct Usage {
    cpu_nanos: u64,
    resident_bytes: u64,
}

impl Usage {
    /// Leaves out `resident_before`, the memory that was resident before the first connection.
    fn now(resident_before: u64) -> Result<Self> {
        let statm = fs::read_to_string("/proc/self/statm")?;
        let pages = statm.split(' ').nth(1).unwrap_or_default().parse::<u64>();
        let pages = pages.context("/proc/self/statm has no resident size")?;
        Ok(Self {
            cpu_nanos: sys::cpu_time_of(std::process::id())?.as_nanos() as u64,
            resident_bytes: (pages * page_size() as u64).saturating_sub(resident_before),
        })
    }
}

fn cpu_nanos([server, client]: [Usage; 2]) -> u64 {
    server.cpu_nanos + client.cpu_nanos
}

/// One end's connections.
pub struct EpollSet {
    sockets: Vec<TcpStream>,
    poll: Poll,
    events: Events,
    resident_before: u64,
}

impl EpollSet {
    pub fn open_all(connections: u32, open: impl Fn() -> Result<TcpStream>) -> Result<Self> {
        let mut set = Self {
            sockets: Vec::new(),
            poll: Poll::new()?,
            events: Events::with_capacity(1024),
            resident_before: Usage::now(0)?.resident_bytes,
        };
        for index in 0..connections as usize {
            let socket = open()?;
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let source = &mut SourceFd(&socket.as_raw_fd());
            let registry = set.poll.registry();
            registry.register(source, Token(index), Interest::READABLE)?;
            set.sockets.push(socket);
        }
        Ok(set)
    }

    fn send(&self, index: usize, message: Message) -> Result<()> {
        let sent = (&self.sockets[index]).write_all(message.as_flattened());
        sent.context("cannot send")
    }

    /// Waits once, and gives `handle` each message that came. No connection has two under way.
    fn receive(
        &mut self,
        limit: Option<Duration>,
        mut handle: impl FnMut(&Self, usize, Message) -> Result<()>,
    ) -> Result<()> {
        self.poll.poll(&mut self.events, limit)?;
        for Token(index) in self.events.iter().map(|event| event.token()) {
            let mut message = Message::default();
            match (&self.sockets[index]).read(message.as_flattened_mut()) {
                Ok(len) if len == size_of::<Message>() => handle(self, index, message)?,
                Ok(len) => bail!("a read gave {len} bytes"),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("cannot receive"),
            }
        }
        Ok(())
    }

    /// One round trip on each of the first `count` connections. Returns the last reply.
    fn round_trip(&mut self, count: usize, number: u64) -> Result<Message> {
        let mut last = [number.to_le_bytes(); 8];
        (0..count).try_for_each(|index| self.send(index, last))?;
        let mut replies = 0;
        while replies < count {
            self.receive(None, |_, _, reply| {
                ensure!(reply[0] == last[0], "message {number} came back damaged");
                (last, replies) = (reply, replies + 1);
                Ok(())
            })?;
        }
        Ok(last)
    }

    fn usage_of_both(&mut self) -> Result<[Usage; 2]> {
        let [_, cpu_nanos, resident_bytes, ..] = self.round_trip(1, USAGE)?.map(u64::from_le_bytes);
        let server = Usage {
            cpu_nanos,
            resident_bytes,
        };
        Ok([server, Usage::now(self.resident_before)?])
    }

    pub fn drive(mut self, plan: &Plan) -> Result<Sample> {
        let count = self.sockets.len();
        (0..BUSY_ROUND_TRIPS).try_for_each(|number| self.round_trip(count, number).map(drop))?;
        let before = plan.tcp.bytes_of_each()?;
        (0..PROOF_ROUND_TRIPS)
            .try_for_each(|_| self.round_trip(count, BUSY_ROUND_TRIPS).map(drop))?;
        let after = plan.tcp.bytes_of_each()?;
        let on_tcp = Vec::from_iter(zip(after, before).map(|(after, before)| after - before));
        // Each end may have sent one message by TCP, to keep it alive.
        let round_trip_bytes = 2 * size_of::<Message>() as u64;
        let off_tcp = on_tcp.iter().filter(|&&bytes| bytes <= round_trip_bytes);
        let usage = self.usage_of_both()?;
        let resident = usage[0].resident_bytes.max(usage[1].resident_bytes) as f64;

        let mut round_trips = 0.0;
        let round_trip = median_nanos(plan.duration, || {
            round_trips += 1.0;
            self.round_trip(1, 0).map(drop)
        })?;
        let cpu_time = cpu_nanos(self.usage_of_both()?) - cpu_nanos(usage);
        let empty_wait = median_nanos(plan.duration / 4, || self.expect_nothing(Duration::ZERO))?;
        let figures = vec![
            (Metric::RoundTripP50, round_trip),
            (Metric::CpuPerRoundTrip, cpu_time as f64 / round_trips),
            (Metric::EmptyEpollWait, empty_wait),
            (Metric::ConnectionsOffTcp, off_tcp.count() as f64),
            (Metric::ResidentPerConnection, resident / count as f64),
            (Metric::IdleCpu, self.cpu_share_at_rest(plan.duration)?),
        ];
        Ok(Sample {
            payload_bytes: Some(PROOF_ROUND_TRIPS * count as u64 * round_trip_bytes),
            ..Sample::of_figures(figures).with_tcp_bytes(on_tcp.iter().sum())
        })
    }

    fn expect_nothing(&mut self, wait: Duration) -> Result<()> {
        self.receive(Some(wait), |_, _, _| bail!("a reply came unasked"))
    }

    /// Both ends' CPU time, as a share of the time that they wait with no traffic.
    fn cpu_share_at_rest(&mut self, duration: Duration) -> Result<f64> {
        let (before, started) = (cpu_nanos(self.usage_of_both()?), Instant::now());
        while let Some(left) = duration.checked_sub(started.elapsed()) {
            self.expect_nothing(left)?;
        }
        let used = cpu_nanos(self.usage_of_both()?) - before;
        Ok(used as f64 / started.elapsed().as_nanos() as f64)
    }
}

pub fn serve(accept: impl Fn() -> Result<TcpStream>, connections: u32) -> Result<()> {
    let mut set = EpollSet::open_all(connections, accept)?;
    loop {
        set.receive(None, |set, index, mut message| {
            if message[0] == USAGE.to_le_bytes() {
                let usage = Usage::now(set.resident_before)?;
                [message[1], message[2]] =
                    [usage.cpu_nanos, usage.resident_bytes].map(u64::to_le_bytes);
            }
            set.send(index, message)
        })?;
    }
}
