//! The `slow-readers` workload: one event loop sends large replies to clients that read slowly, and
//! small ones to a prompt client, whose round trips show whether the others hold the loop up.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::connection::with_nodelay;
use super::latency::{histogram, percentiles};
use super::plan::Plan;
use crate::sample::{Sample, Work};

/// A request is the length of the reply that it wants.
type Request = [u8; 8];
const PROMPT_REPLY: usize = 64;
/// The most that the server writes, and a slow client reads, in one call.
const CHUNK: usize = 32 << 10;
/// Round trips that are enough to move a connection off TCP.
const BUSY_ROUND_TRIPS: usize = 200;
/// The prompt client's pause before each request. Without it, the requests between two stalls
/// would be so many that no percentile showed a stall.
const PROMPT_PAUSE: Duration = Duration::from_micros(250);
/// Each slow client reads a chunk this often, which is 3 MB a second.
const SLOW_PAUSE: Duration = Duration::from_millis(10);

/// A connection, and the bytes of its reply that are still to be written or read.
struct Transfer {
    socket: TcpStream,
    remaining: usize,
}

impl Transfer {
    fn new(socket: TcpStream) -> Result<Self> {
        let (socket, remaining) = (with_nodelay(socket)?, 0);
        Ok(Self { socket, remaining })
    }

    /// Takes any request, and writes until the reply is done or the socket is full.
    fn serve(&mut self, chunk: &[u8]) -> std::io::Result<()> {
        if self.remaining == 0 {
            let mut request = Request::default();
            self.socket.read_exact(&mut request)?;
            self.remaining = u64::from_le_bytes(request) as usize;
        }
        while self.remaining > 0 {
            self.remaining -= self.socket.write(&chunk[..self.remaining.min(CHUNK)])?;
        }
        Ok(())
    }

    /// Reads the next chunk of a reply of `size` bytes, after asking for a new one if need be.
    fn fetch(&mut self, size: usize, chunk: &mut [u8]) -> Result<u64> {
        let mut moved = 0;
        if self.remaining == 0 {
            let request: Request = (size as u64).to_le_bytes();
            self.socket.write_all(&request).context("cannot send")?;
            (self.remaining, moved) = (size, request.len());
        }
        let chunk = &mut chunk[..self.remaining.min(CHUNK)];
        self.socket.read_exact(chunk).context("cannot receive")?;
        self.remaining -= chunk.len();
        Ok((moved + chunk.len()) as u64)
    }
}

pub fn serve(accept: impl Fn() -> Result<TcpStream>, slow_clients: u32) -> Result<()> {
    let (mut poll, mut events, mut transfers) = (Poll::new()?, Events::with_capacity(64), vec![]);
    for index in 0..=slow_clients as usize {
        let socket = accept()?;
        socket.set_nonblocking(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        (poll.registry()).register(&mut SourceFd(&socket.as_raw_fd()), Token(index), interest)?;
        transfers.push(Transfer::new(socket)?);
    }
    let chunk = vec![1; CHUNK];
    loop {
        poll.poll(&mut events, None)?;
        for Token(index) in events.iter().map(|event| event.token()) {
            match transfers[index].serve(&chunk).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::WouldBlock) => {}
                // The client leaves with replies unread, and is the one to report any other end.
                Err(_) => return Ok(()),
            }
        }
    }
}

/// The first of `sockets` is the prompt client. The others ask for replies of `size` bytes.
pub fn drive(sockets: Vec<TcpStream>, size: usize, plan: &Plan) -> Result<Sample> {
    let clients = sockets.into_iter().map(Transfer::new);
    let mut clients = clients.collect::<Result<Vec<_>>>()?;
    let (prompt, slow) = clients.split_first_mut().context("there is no client")?;
    for transfer in slow.iter_mut().chain([&mut *prompt]) {
        for _ in 0..BUSY_ROUND_TRIPS {
            transfer.fetch(PROMPT_REPLY, &mut [0; PROMPT_REPLY])?;
        }
    }
    // Returns the prompt client's round trips, and the bytes that all the clients moved.
    let mut run_for = |duration| -> Result<(Histogram<u64>, u64)> {
        let deadline = Instant::now() + duration;
        thread::scope(|scope| {
            let slow = scope.spawn(|| read_slowly(slow, size, deadline));
            let (mut times, mut bytes, mut reply) = (histogram()?, 0, [0; PROMPT_REPLY]);
            while times.is_empty() || Instant::now() < deadline {
                thread::sleep(PROMPT_PAUSE);
                let sent = Instant::now();
                bytes += prompt.fetch(PROMPT_REPLY, &mut reply)?;
                times.saturating_record(sent.elapsed().as_nanos() as u64);
                ensure!(reply == [1; PROMPT_REPLY], "a reply came back damaged");
            }
            let slow_bytes = slow.join().ok().context("a thread has panicked")??;
            Ok((times, bytes + slow_bytes))
        })
    };
    let (untimed, _) = run_for(plan.warm_up())?;
    let tcp_before = plan.tcp.bytes()?;
    let (times, payload_bytes) = run_for(plan.duration)?;
    let work = Work::Requests(untimed.len() + times.len());
    let sample = Sample::new(percentiles(&times), work, Some(payload_bytes));
    Ok(sample.with_tcp_bytes(plan.tcp_bytes_since(tcp_before)?))
}

/// The clients take turns, evenly spread, so that the prompt one seldom waits for their core.
fn read_slowly(clients: &mut [Transfer], size: usize, deadline: Instant) -> Result<u64> {
    let (mut chunk, mut bytes, mut due) = (vec![0; CHUNK], 0, Instant::now());
    let interval = SLOW_PAUSE / clients.len() as u32;
    for index in (0..clients.len()).cycle() {
        bytes += clients[index].fetch(size, &mut chunk)?;
        due += interval;
        if due.max(Instant::now()) >= deadline {
            break;
        }
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
    Ok(bytes)
}
