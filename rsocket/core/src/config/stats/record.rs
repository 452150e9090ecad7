//! One socket's statistics on a [board](super::Board), in shared memory. A record has one writer. Its
//! byte counts are plain stores, and the rest is under a sequence lock, since a reader may catch it
//! half-written.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::diag::TcpInfo;
use super::flag::NOT_BUSY;

const FREE: u32 = 0;
const HELD: u32 = 1;
const ENDED: u32 = 2;

const WORDS: usize = size_of::<StatusLayout>() / size_of::<u64>();
/// A reader gives up after this many tries, since the writer may have been stopped or killed midway.
const TRIES: usize = 100;

#[repr(C, align(64))]
pub struct Record {
    ring_sent: AtomicU64,
    ring_received: AtomicU64,
    tcp_sent: AtomicU64,
    tcp_received: AtomicU64,
    state: AtomicU32,
    /// The sequence lock: odd while `status` changes.
    sequence: AtomicU32,
    status: [AtomicU64; WORDS],
}

const _: () = assert!(size_of::<Record>() == 320);

/// A [`SocketStatus`] in shared memory. Text is UTF-8, and ends at its first zero.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StatusLayout {
    inode: u64,
    process: i32,
    is_listener: u8,
    is_shared: u8,
    is_used: u8,
    _spare: u8,
    ends: [Address; 2],
    provider: [u8; 8],
    code: [u8; 24],
    text: [u8; 192],
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Address {
    ip: [u8; 16],
    port: u16,
    is_known: u16,
}

/// The bytes that a connection has carried on the RDMA rings and on TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub ring_sent: u64,
    pub ring_received: u64,
    pub tcp_sent: u64,
    pub tcp_received: u64,
}

/// Why a connection is on TCP. A code never changes its meaning, but its text may change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FallbackCause {
    pub code: String,
    pub text: String,
}

/// What a record says of a socket, apart from its byte counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SocketStatus {
    /// The inode of the kernel socket that the program holds.
    pub inode: u64,
    /// The writer's process id, in its own PID namespace.
    pub process: i32,
    pub is_listener: bool,
    /// Another process may have a record of the same socket.
    pub is_shared: bool,
    /// This process has read or written the socket.
    pub is_used: bool,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// The verbs provider, while the socket has rings.
    pub provider: Option<String>,
    pub cause: Option<FallbackCause>,
}

impl Counts {
    pub fn on_ring(&self) -> u64 {
        self.ring_sent.saturating_add(self.ring_received)
    }

    pub fn on_tcp(&self) -> u64 {
        self.tcp_sent.saturating_add(self.tcp_received)
    }

    /// Merges the counts of two processes that share a socket. Each counts from the connection's start.
    #[must_use]
    pub fn max_each(self, other: Self) -> Self {
        Self {
            ring_sent: self.ring_sent.max(other.ring_sent),
            ring_received: self.ring_received.max(other.ring_received),
            tcp_sent: self.tcp_sent.max(other.tcp_sent),
            tcp_received: self.tcp_received.max(other.tcp_received),
        }
    }
}

impl From<&TcpInfo> for Counts {
    fn from(info: &TcpInfo) -> Self {
        Self {
            tcp_sent: info.written(),
            tcp_received: info.received(),
            ..Self::default()
        }
    }
}

impl SocketStatus {
    /// Ranks the records that several processes have of one socket. The greatest describes it best.
    pub fn relevance(&self) -> impl Ord + use<> {
        let code = self.cause.as_ref().map_or(NOT_BUSY.0, |cause| &cause.code);
        (self.provider.is_some(), self.is_used, code != NOT_BUSY.0)
    }
}

impl From<(&str, &str)> for FallbackCause {
    fn from((code, text): (&str, &str)) -> Self {
        let (code, text) = (code.into(), text.into());
        Self { code, text }
    }
}

impl Record {
    pub(super) fn try_claim(&self, takes_ended: bool) -> bool {
        let state = self.state.load(Relaxed);
        // Acquire: pairs with the Releases in `end` and `free`.
        (state == FREE || state == ENDED && takes_ended)
            && (self.state.compare_exchange(state, HELD, Acquire, Relaxed)).is_ok()
    }

    /// Leaves the record for `rsocket run --summary`, which adds it up and frees it.
    pub fn end(&self) {
        self.state.store(ENDED, Release);
    }

    pub fn has_ended(&self) -> bool {
        // Acquire: pairs with the Release in `end`.
        self.state.load(Acquire) == ENDED
    }

    pub fn free(&self) {
        // Clears the inode, so that readers skip the record until its next writer has filled it in.
        self.status[0].store(0, Relaxed);
        self.state.store(FREE, Release);
    }

    #[inline(always)]
    pub fn set_ring_sent(&self, bytes: u64) {
        self.ring_sent.store(bytes, Relaxed);
    }

    #[inline(always)]
    pub fn set_ring_received(&self, bytes: u64) {
        self.ring_received.store(bytes, Relaxed);
    }

    #[inline(always)]
    pub fn set_counts(&self, counts: Counts) {
        self.set_ring_sent(counts.ring_sent);
        self.set_ring_received(counts.ring_received);
        self.tcp_sent.store(counts.tcp_sent, Relaxed);
        self.tcp_received.store(counts.tcp_received, Relaxed);
    }

    pub fn counts(&self) -> Counts {
        Counts {
            ring_sent: self.ring_sent.load(Relaxed),
            ring_received: self.ring_received.load(Relaxed),
            tcp_sent: self.tcp_sent.load(Relaxed),
            tcp_received: self.tcp_received.load(Relaxed),
        }
    }

    pub fn set_status(&self, status: &SocketStatus) {
        let words: [u64; WORDS] = zerocopy::transmute!(StatusLayout::from(status));
        let changing = self.sequence.load(Relaxed) | 1;
        self.sequence.store(changing, Relaxed);
        // This Release and the next pair with the two Acquires in `status`.
        fence(Release);
        for (place, word) in self.status.iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.sequence.store(changing.wrapping_add(1), Release);
    }

    /// `None` if the record is free, or stays half-written.
    pub fn status(&self) -> Option<SocketStatus> {
        for _ in 0..TRIES {
            let before = self.sequence.load(Acquire);
            let words = self.status.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if before.is_multiple_of(2) && before == self.sequence.load(Relaxed) {
                let layout: StatusLayout = zerocopy::transmute!(words);
                return (layout.inode != 0).then(|| layout.into());
            }
            std::thread::yield_now();
        }
        None
    }
}

impl From<&SocketStatus> for StatusLayout {
    fn from(status: &SocketStatus) -> Self {
        let end = |address: SocketAddr| Address {
            ip: match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped().octets(),
                SocketAddr::V6(address) => address.ip().octets(),
            },
            port: address.port(),
            is_known: 1,
        };
        let cause = status.cause.as_ref();
        Self {
            inode: status.inode,
            process: status.process,
            is_listener: status.is_listener.into(),
            is_shared: status.is_shared.into(),
            is_used: status.is_used.into(),
            _spare: 0,
            ends: [status.local, status.peer].map(|address| address.map(end).unwrap_or_default()),
            provider: pad(status.provider.as_deref().unwrap_or_default()),
            code: pad(cause.map_or("", |cause| &cause.code)),
            text: pad(cause.map_or("", |cause| &cause.text)),
        }
    }
}

impl From<StatusLayout> for SocketStatus {
    fn from(layout: StatusLayout) -> Self {
        let [local, peer] = layout.ends.map(|end| {
            (end.is_known != 0).then(|| (Ipv6Addr::from(end.ip).to_canonical(), end.port).into())
        });
        let cause = unpad(&layout.code).zip(unpad(&layout.text));
        Self {
            inode: layout.inode,
            process: layout.process,
            is_listener: layout.is_listener != 0,
            is_shared: layout.is_shared != 0,
            is_used: layout.is_used != 0,
            local,
            peer,
            provider: unpad(&layout.provider),
            cause: cause.map(|(code, text)| FallbackCause { code, text }),
        }
    }
}

/// Pads text with zeros. Text that is too long loses its middle, where a message may have a long path.
fn pad<const N: usize>(text: &str) -> [u8; N] {
    const GAP: &str = "...";
    let parts = if text.len() <= N {
        [text, "", ""]
    } else {
        let half = (N - GAP.len()) / 2;
        let (head, tail) = (text.floor_char_boundary(half), text.len() - half);
        [&text[..head], GAP, &text[text.ceil_char_boundary(tail)..]]
    };
    let mut bytes = parts.into_iter().flat_map(str::bytes);
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

fn unpad(padded: &[u8]) -> Option<String> {
    let text = padded.split(|&byte| byte == 0).next()?;
    (!text.is_empty()).then(|| String::from_utf8_lossy(text).into_owned())
}
