//! One socket's place on a board. It has one writer, and any reader may catch it half-written.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::NOT_BUSY;
use super::diag::Info;

const FREE: u32 = 0;
const HELD: u32 = 1;
const ENDED: u32 = 2;

const WORDS: usize = size_of::<Layout>() / size_of::<u64>();
/// A writer that has been stopped or killed midway never finishes.
const TRIES: usize = 100;

#[repr(C, align(64))]
pub struct Record {
    ring_sent: AtomicU64,
    ring_received: AtomicU64,
    tcp_sent: AtomicU64,
    tcp_received: AtomicU64,
    state: AtomicU32,
    /// Odd while `facts` changes.
    sequence: AtomicU32,
    facts: [AtomicU64; WORDS],
}

const _: () = assert!(size_of::<Record>() == 320);

/// Text is UTF-8, and ends at its first zero.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    inode: u64,
    process: i32,
    is_listener: u8,
    is_shared: u8,
    is_used: u8,
    _spare: u8,
    ends: [End; 2],
    provider: [u8; 8],
    code: [u8; 24],
    text: [u8; 192],
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct End {
    ip: [u8; 16],
    port: u16,
    is_known: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub ring_sent: u64,
    pub ring_received: u64,
    pub tcp_sent: u64,
    pub tcp_received: u64,
}

/// Why bytes are on TCP. The code never changes its meaning, and the words may.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub code: String,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// Of the kernel's socket that the program holds.
    pub inode: u64,
    /// Its id in its own namespace.
    pub process: i32,
    pub is_listener: bool,
    /// Another process may have a record of it too.
    pub is_shared: bool,
    /// This process has read or written it.
    pub is_used: bool,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// Set while it has rings.
    pub provider: Option<String>,
    pub cause: Option<Cause>,
}

impl Counts {
    pub fn on_ring(&self) -> u64 {
        self.ring_sent.saturating_add(self.ring_received)
    }

    pub fn on_tcp(&self) -> u64 {
        self.tcp_sent.saturating_add(self.tcp_received)
    }

    /// Joins the counts of two holders, each of which counts from the connection's start.
    #[must_use]
    pub fn or_more(self, other: Self) -> Self {
        Self {
            ring_sent: self.ring_sent.max(other.ring_sent),
            ring_received: self.ring_received.max(other.ring_received),
            tcp_sent: self.tcp_sent.max(other.tcp_sent),
            tcp_received: self.tcp_received.max(other.tcp_received),
        }
    }
}

impl From<&Info> for Counts {
    fn from(info: &Info) -> Self {
        Self {
            tcp_sent: info.written(),
            tcp_received: info.received(),
            ..Self::default()
        }
    }
}

impl Facts {
    /// Of several holders' records of one socket, the one with the most tells it best.
    pub fn relevance(&self) -> impl Ord + use<> {
        let has_news = self
            .cause
            .as_ref()
            .is_some_and(|cause| cause.code != NOT_BUSY.0);
        (self.provider.is_some(), self.is_used, has_news)
    }
}

impl From<(&str, &str)> for Cause {
    fn from((code, text): (&str, &str)) -> Self {
        Self {
            code: code.into(),
            text: text.into(),
        }
    }
}

impl Record {
    pub(super) fn try_claim(&self, takes_ended: bool) -> bool {
        let state = self.state.load(Relaxed);
        // Acquire: pairs with the Releases in `end` and `free`.
        (state == FREE || state == ENDED && takes_ended)
            && (self.state.compare_exchange(state, HELD, Acquire, Relaxed)).is_ok()
    }

    /// Leaves it for the summary, which frees it.
    pub fn end(&self) {
        self.state.store(ENDED, Release);
    }

    pub fn has_ended(&self) -> bool {
        // Acquire: pairs with the Release in `end`.
        self.state.load(Acquire) == ENDED
    }

    pub fn free(&self) {
        // With no inode, it is nobody's until its next writer has described it.
        self.facts[0].store(0, Relaxed);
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

    pub fn set_facts(&self, facts: &Facts) {
        let words: [u64; WORDS] = zerocopy::transmute!(Layout::from(facts));
        let changing = self.sequence.load(Relaxed) | 1;
        self.sequence.store(changing, Relaxed);
        // This Release and the next pair with the two Acquires in `facts`.
        fence(Release);
        for (place, word) in self.facts.iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.sequence.store(changing.wrapping_add(1), Release);
    }

    /// `None` if it describes nothing.
    pub fn facts(&self) -> Option<Facts> {
        for _ in 0..TRIES {
            let before = self.sequence.load(Acquire);
            let words = self.facts.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if before.is_multiple_of(2) && before == self.sequence.load(Relaxed) {
                let layout: Layout = zerocopy::transmute!(words);
                return (layout.inode != 0).then(|| layout.into());
            }
            std::thread::yield_now();
        }
        None
    }
}

impl From<&Facts> for Layout {
    fn from(facts: &Facts) -> Self {
        let end = |address: SocketAddr| End {
            ip: match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped().octets(),
                SocketAddr::V6(address) => address.ip().octets(),
            },
            port: address.port(),
            is_known: 1,
        };
        let cause = facts.cause.as_ref();
        Self {
            inode: facts.inode,
            process: facts.process,
            is_listener: facts.is_listener.into(),
            is_shared: facts.is_shared.into(),
            is_used: facts.is_used.into(),
            _spare: 0,
            ends: [facts.local, facts.peer].map(|address| address.map(end).unwrap_or_default()),
            provider: pad(facts.provider.as_deref().unwrap_or_default()),
            code: pad(cause.map_or("", |cause| &cause.code)),
            text: pad(cause.map_or("", |cause| &cause.text)),
        }
    }
}

impl From<Layout> for Facts {
    fn from(layout: Layout) -> Self {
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
            cause: cause.map(|(code, text)| Cause { code, text }),
        }
    }
}

/// What is too long loses its middle, since a path may stand between a message's two halves.
fn pad<const N: usize>(text: &str) -> [u8; N] {
    const GAP: &str = "...";
    let parts = if text.len() <= N {
        [text, "", ""]
    } else {
        let half = (N - GAP.len()) / 2;
        let start = &text[..text.floor_char_boundary(half)];
        [
            start,
            GAP,
            &text[text.ceil_char_boundary(text.len() - half)..],
        ]
    };
    let mut padded = [0; N];
    for (place, byte) in padded
        .iter_mut()
        .zip(parts.into_iter().flat_map(str::bytes))
    {
        *place = byte;
    }
    padded
}

fn unpad(padded: &[u8]) -> Option<String> {
    let text = padded.split(|&byte| byte == 0).next()?;
    (!text.is_empty()).then(|| String::from_utf8_lossy(text).into_owned())
}
