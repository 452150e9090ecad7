//! A client that speaks the protocol honestly until a test makes it do otherwise.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use rsocket_tests::TIMEOUT;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::diag;
use crate::memory::{self, Inbox, Memory};
use crate::wire::{self, Grant};

// Our own arena has one region, which holds all of these.
pub const INBOX: usize = 4096;
pub const TABLE: usize = 16 << 10;
/// The cursor's words are the ring bytes and the TCP bytes that we have read.
pub const CURSOR: usize = TABLE + 16 * 16;
pub const RING: usize = 20 << 10;
pub const ARENA_BYTES: usize = RING + RING_BYTES as usize;
pub const WINDOW: Grant = Grant {
    address: RING as u64,
    key: KEY,
    len: RING_BYTES,
};
const RING_BYTES: u32 = 64 << 10;
const KEY: u32 = 256;
const CREDITS: u16 = 480;

/// Yields between tries, which are far more frequent than those of `wait_until`.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(start.elapsed() / 16);
    }
}

/// A TCP connection to an echo server.
pub struct Tcp {
    pub stream: TcpStream,
    pub sent: u64,
}

impl Tcp {
    /// Runs `before` on the connection's rendezvous, which the server cannot have seen yet.
    pub fn connect<T>(server: SocketAddr, before: impl Fn(&unix::SocketAddr) -> T) -> (Self, T) {
        let family = if server.is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        eventually("the server's socket is caught before its accept", || {
            let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
            let stream = TcpStream::from(socket.unwrap());
            // While the handshake's last ACK is delayed, the server's socket has only its cookie.
            net::sockopt::set_tcp_quickack(&stream, false).unwrap();
            net::connect(&stream, &server).unwrap();
            let ends = [stream.local_addr().unwrap(), server];
            let prepared = before(&diag::rendezvous(&stream, ends));
            let was_in_time = diag::find([ends[1], ends[0]]).state == diag::SYN_RECV;
            net::sockopt::set_tcp_quickack(&stream, true).unwrap();
            was_in_time.then(|| (Self::new(stream), prepared))
        })
    }

    pub fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self { stream, sent: 0 }
    }

    pub fn try_echo(&mut self) -> std::io::Result<()> {
        let (sent, mut got) = (self.sent.to_le_bytes(), [0; 8]);
        self.stream.write_all(&sent)?;
        self.stream.read_exact(&mut got)?;
        assert_eq!(got, sent);
        self.sent += 8;
        Ok(())
    }

    /// The server takes its steps only within its own calls.
    #[track_caller]
    pub fn chat_until<T>(&mut self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(answer) = attempt() {
                return answer;
            }
            assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
            self.try_echo().expect("an echo by TCP");
        }
    }

    #[track_caller]
    pub fn chat(&mut self, round_trips: u32) {
        (0..round_trips).for_each(|_| self.try_echo().expect("an echo by TCP"));
    }

    pub fn port(&self) -> u16 {
        self.stream.local_addr().unwrap().port()
    }
}

/// `None` if the name is taken.
pub fn listen_at(place: &unix::SocketAddr) -> Option<UnixListener> {
    let listener = UnixListener::bind_addr(place).ok()?;
    listener.set_nonblocking(true).unwrap();
    Some(listener)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Caller,
    Listener,
}

pub fn own_arena(size: usize) -> Memory {
    let ours = Memory::unsealed(size);
    ours.set(0, memory::IDENTITY);
    ours.set(memory::FIRST_ROW, 7 << 32 | u64::from(KEY));
    ours.set(
        memory::FIRST_ROW + 8,
        (TABLE as u64) << 32 | (size - TABLE) as u64,
    );
    ours.set(INBOX + memory::GATE, 1 << 32 | 1 << 30 | 7);
    ours.set(INBOX + memory::SHAPE, 9 << 32);
    ours.set(INBOX + memory::POSTED, 511);
    ours
}

/// A rogue that has reached the server's Unix socket, and said nothing yet.
pub struct Visitor {
    /// `None` in native mode.
    pub tcp: Option<Tcp>,
    pub doorbell: UnixStream,
    pub ours: Memory,
    /// The server's request or reply.
    pub message: Vec<u8>,
    pub port: u16,
    heard: Option<(Vec<u8>, Vec<OwnedFd>)>,
}

impl Visitor {
    /// A listener has been called, and has the server's request.
    pub fn beside(server: SocketAddr, role: Role) -> Self {
        let (mut tcp, (place, listener)) = Tcp::connect(server, |place| {
            (
                place.clone(),
                (role == Role::Listener).then(|| listen_at(place)),
            )
        });
        let doorbell = match listener.map(Option::unwrap) {
            Some(listener) => tcp.chat_until("it calls", || listener.accept().ok()).0,
            None => tcp.chat_until("it listens", || UnixStream::connect_addr(&place).ok()),
        };
        let port = tcp.port();
        let mut visitor = Self::new(false, doorbell, port);
        visitor.tcp = Some(tcp);
        if role == Role::Listener {
            visitor.message[wire::KIND] = wire::REPLY;
            visitor.heard = Some(visitor.hear());
        }
        visitor
    }

    pub fn native(server: SocketAddr) -> Self {
        static PORT: AtomicU16 = AtomicU16::new(2000);
        let name = wire::abstract_name(&format!("rsocket/listen/{server}"));
        let doorbell = UnixStream::connect_addr(&name).unwrap();
        let mut visitor = Self::new(true, doorbell, PORT.fetch_add(1, Relaxed));
        let source = SocketAddr::new(server.ip(), visitor.port);
        wire::put_address(&mut visitor.message, wire::SOURCE, source);
        wire::put_address(&mut visitor.message, wire::DESTINATION, server);
        wire::put(
            &mut visitor.message,
            wire::GREETING + 24,
            &WINDOW.to_greeting(),
        );
        visitor
    }

    pub fn new(is_native: bool, doorbell: UnixStream, port: u16) -> Self {
        let ours = own_arena(ARENA_BYTES);
        ours.seal();
        let table = Grant {
            address: TABLE as u64,
            key: KEY,
            len: 16,
        };
        let [high, low] = CREDITS.to_be_bytes();
        let mut message = wire::message(wire::REQUEST);
        message[wire::PRIVATE_LEN] = 40;
        wire::put(
            &mut message,
            wire::NUMBER,
            &[(INBOX / 64) as u8, 0, 0, 0, 1],
        );
        wire::put(
            &mut message,
            wire::GREETING,
            &[1, 0, high, low, if is_native { 0 } else { 2 }],
        );
        wire::put(&mut message, wire::GREETING + 8, &table.to_greeting());
        Self {
            tcp: None,
            doorbell,
            ours,
            message,
            port,
            heard: None,
        }
    }

    pub fn speak(&self) {
        wire::send(&self.doorbell, &self.message, &[self.ours.file.as_fd()]);
    }

    /// The server's next message, which is empty if it has hung up.
    #[track_caller]
    pub fn hear(&mut self) -> (Vec<u8>, Vec<OwnedFd>) {
        let attempt = || wire::receive(&self.doorbell);
        match &mut self.tcp {
            Some(tcp) => tcp.chat_until("it answers", attempt),
            None => eventually("it answers", attempt),
        }
    }

    /// Shakes hands.
    #[track_caller]
    pub fn link(mut self) -> Rogue {
        self.speak();
        let answer = self.hear();
        let (message, mut descriptors) = self.heard.take().unwrap_or_else(|| {
            wire::send(&self.doorbell, &wire::message(wire::READY), &[]);
            answer
        });
        let theirs = Memory::map(descriptors.pop().expect("the server's memory"));
        let number = u32::from_le_bytes(message[wire::NUMBER..][..4].try_into().unwrap());
        let offset = number as usize * 64;
        let first_window = Grant::from_greeting(&message[wire::GREETING + 24..]);
        let is_native = self.tcp.is_none();
        Rogue {
            outbox: Inbox {
                offset,
                depth_log: (theirs.get(offset + memory::SHAPE) >> 32) as u32,
                used: 0,
            },
            inbox: Inbox {
                offset: INBOX,
                depth_log: 9,
                used: 0,
            },
            table: Grant::from_greeting(&message[wire::GREETING + 8..]),
            windows: Some(first_window)
                .into_iter()
                .filter(|_| is_native)
                .collect(),
            windows_taken: is_native.into(),
            windows_given: is_native.into(),
            messages: 0,
            received: 0,
            unread: Vec::new(),
            is_on_detour: false,
            tcp: self.tcp,
            doorbell: self.doorbell,
            ours: self.ours,
            port: self.port,
            theirs,
        }
    }
}

pub struct Rogue {
    pub tcp: Option<Tcp>,
    pub doorbell: UnixStream,
    pub port: u16,
    pub ours: Memory,
    pub theirs: Memory,
    pub inbox: Inbox,
    pub outbox: Inbox,
    /// The server's table of windows.
    pub table: Grant,
    pub windows: VecDeque<Grant>,
    windows_taken: usize,
    windows_given: usize,
    /// The server's messages that took a credit.
    pub messages: u16,
    received: usize,
    pub unread: Vec<u8>,
    /// The server is keeping TCP alive, so its bytes are there until its next mark.
    is_on_detour: bool,
}

impl Rogue {
    /// Gets the server's first window, and says that our next bytes will be there.
    #[track_caller]
    pub fn await_window(&mut self) {
        if let Some(mut tcp) = self.tcp.take() {
            tcp.chat_until("it offers its ring", || {
                self.poll();
                self.windows.front().copied()
            });
            self.tcp = Some(tcp);
        }
    }

    /// Puts both directions on the rings, and proves it.
    #[track_caller]
    pub fn upgrade(mut self) -> Self {
        self.await_window();
        if let Some(tcp) = &self.tcp {
            self.mark(tcp.sent);
            self.grant(WINDOW);
        }
        self.echo(b"on the ring");
        self
    }

    pub fn post_entry(&mut self, entry: u64) {
        let before = self.theirs.word(self.outbox.slot()).swap(entry, SeqCst);
        if before == self.outbox.entry(memory::ARMED, 0, 0) {
            self.ring();
        }
        self.outbox.used += 1;
    }

    pub fn post(&mut self, immediate: u32) {
        self.post_entry(self.outbox.entry(memory::WRITE, 0, immediate));
    }

    pub fn ring(&self) {
        wire::send(&self.doorbell, &[1], &[]);
    }

    pub fn mark(&mut self, tcp_bytes: u64) {
        self.post(wire::MARK_HIGH + (tcp_bytes >> 29) as u32);
        self.post(wire::MARK_LOW + (tcp_bytes as u32 & wire::LARGEST_VALUE));
    }

    fn credits(&self) -> u32 {
        wire::CREDITS + u32::from(self.messages.wrapping_add(CREDITS))
    }

    pub fn grant(&mut self, window: Grant) {
        let slot = self.table.address as usize + self.windows_given % 16 * 16;
        self.theirs.set(slot, window.to_slot()[0]);
        self.theirs.set(slot + 8, window.to_slot()[1]);
        self.windows_given += 1;
        self.post_entry(self.outbox.entry(memory::WRITE, 16, self.credits()));
    }

    /// Sends what its windows hold of `bytes`, and returns how much that was.
    pub fn offer(&mut self, bytes: &[u8]) -> usize {
        self.poll();
        let Some(window) = self.windows.front_mut() else {
            return 0;
        };
        let len = bytes.len().min(window.len as usize);
        // A test may have scribbled over the window.
        if window.address.saturating_add(len as u64) <= self.theirs.len() as u64 {
            self.theirs.write(window.address as usize, &bytes[..len]);
        }
        (window.address, window.len) = (
            window.address.wrapping_add(len as u64),
            window.len - len as u32,
        );
        self.windows.pop_front_if(|window| window.len == 0);
        self.post(wire::DATA + len as u32);
        len
    }

    #[track_caller]
    pub fn send(&mut self, mut bytes: &[u8]) {
        eventually("it has room", || {
            bytes = &bytes[self.offer(bytes)..];
            bytes.is_empty().then_some(())
        });
    }

    /// Takes the server's messages. It gives no windows or credits back.
    pub fn poll(&mut self) {
        loop {
            let entry = self.ours.get(self.inbox.slot());
            if let Some(tcp) = self.tcp.as_ref().filter(|_| self.is_on_detour) {
                let mut bytes = [0; 8 << 10];
                let found = net::recv(&tcp.stream, &mut bytes, net::RecvFlags::DONTWAIT);
                self.unread
                    .extend(&bytes[..found.map_or(0, |(len, _)| len)]);
            }
            if entry >> 58 != self.inbox.entry(memory::WRITE, 0, 0) >> 58 {
                return;
            }
            self.inbox.used += 1;
            self.ours.set(INBOX + memory::POSTED, self.inbox.used + 511);
            let (has_bytes, value) = (entry << 6 >> 38 != 0, entry as u32 & wire::LARGEST_VALUE);
            match entry as u32 - value {
                wire::CREDITS if has_bytes => {
                    let slot = TABLE + self.windows_taken % 16 * 16;
                    self.windows_taken += 1;
                    let slot = [slot, slot + 8].map(|word| self.ours.get(word));
                    self.windows.push_back(Grant::from_slot(slot));
                }
                wire::CREDITS => {}
                wire::DATA => {
                    let offsets = self.received..self.received + value.min(RING_BYTES) as usize;
                    self.received = offsets.end;
                    let byte = |offset| self.ours.read(RING + offset % RING_BYTES as usize, 1)[0];
                    self.unread.extend(offsets.map(byte));
                    self.messages = self.messages.wrapping_add(1);
                }
                wire::CONTROL if ![wire::SPILL, wire::DETOUR].contains(&(entry as u32)) => {}
                _ => {
                    self.is_on_detour = entry as u32 == wire::DETOUR;
                    self.messages = self.messages.wrapping_add(1);
                }
            }
        }
    }

    /// A round trip, both ways on the rings, of up to 7 KiB.
    #[track_caller]
    pub fn echo(&mut self, bytes: &[u8]) {
        let ahead = self.windows_given * RING_BYTES as usize - self.received;
        if ahead < RING_BYTES as usize / 2 {
            self.grant(WINDOW);
        }
        self.post(self.credits());
        self.send(bytes);
        eventually("the echo comes on the ring", || {
            self.poll();
            (self.unread.len() >= bytes.len()).then_some(())
        });
        assert!(std::mem::take(&mut self.unread) == bytes);
        self.ours.set(CURSOR, self.received as u64);
    }
}

/// Accepts a caller at an impostor's listener, and requires it to hang up with no byte or fd sent.
#[track_caller]
pub fn assert_caller_sent_nothing(impostor: &UnixListener) {
    let (doorbell, _) = impostor.accept().unwrap();
    let (bytes, descriptors) = eventually("it hangs up", || wire::receive(&doorbell));
    assert!(bytes.is_empty() && descriptors.is_empty());
}
