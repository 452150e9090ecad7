//! The steps of a random sequence that read any socket option, or set it to any value.
//!
//! The numbers are those of x86-64 and AArch64.

use libc::*;

use crate::calls::{get_option, set_option};
use crate::model::End;
use crate::pattern::check;
use crate::player::{Player, RECEIVE_BUFFER};

/// A level and a number.
type Id = (c_int, c_int);

const PEEK_OFFSET: Id = (SOL_SOCKET, SO_PEEK_OFF);
const ZEROCOPY_RECEIVE: Id = (IPPROTO_TCP, 35);

/// Less than any option needs to name a host, a key or a multicast group.
const LONGEST: usize = 64;

fn id(level: &str, number: usize) -> Id {
    let level = match level {
        "socket" => SOL_SOCKET,
        "ip" => IPPROTO_IP,
        "tcp" => IPPROTO_TCP,
        _ => panic!("no such level: {level}"),
    };
    (level, number as c_int)
}

/// Whether Linux's own value differs from run to run.
fn varies(id: Id) -> bool {
    match id {
        // The peer's name, `SO_INCOMING_CPU`, `SO_MEMINFO`, the NAPI id and the cookie.
        (SOL_SOCKET, number) => matches!(number, SO_SNDBUF | SO_RCVBUF | 28 | 49 | 55..=57),
        (IPPROTO_TCP, TCP_MAXSEG | TCP_WINDOW_CLAMP | TCP_INFO | TCP_QUICKACK) => true,
        (IPPROTO_TCP, TCP_TIMESTAMP | TCP_CC_INFO) => true,
        // `IP_PROTOCOL` gives the local port.
        (IPPROTO_IP, 52) => true,
        _ => false,
    }
}

/// Whether later steps would stall, depend on timing or leave the model, if the value stayed.
fn must_be_undone(id: Id) -> bool {
    match id {
        (SOL_SOCKET, SO_OOBINLINE | SO_LINGER | SO_RCVLOWAT | SO_PEEK_OFF | SO_BUSY_POLL) => true,
        // Time-outs, transmit time stamps, pacing, the device, the buffers' locks and their reserve.
        (SOL_SOCKET, number) => matches!(number, 20 | 21 | 66 | 67 | 37 | 65 | 47 | 62 | 72 | 73),
        (IPPROTO_IP, number) => matches!(number, IP_OPTIONS | IP_MINTTL),
        (_, TCP_NODELAY | TCP_CORK | TCP_LINGER2 | TCP_WINDOW_CLAMP | TCP_USER_TIMEOUT) => true,
        // The last is `TCP_TX_DELAY`.
        (_, number) => matches!(number, TCP_REPAIR | TCP_NOTSENT_LOWAT | 37),
    }
}

/// Whether setting it may send the connection back to TCP. Every other option must keep the ring.
fn may_fall_back(id: Id) -> bool {
    match id {
        // Filters, time stamps, Wi-Fi status, the peek offset, pacing, and whatever is newer than the library.
        (SOL_SOCKET, number) => {
            matches!(number, 26 | 29 | 35 | 37 | 41 | 42 | 47 | 50 | 61 | 63..=65 | 84..)
        }
        // IP options, IPsec and the least TTL.
        (IPPROTO_IP, number) => matches!(number, 4 | 16 | 17 | 21 | 53..),
        // Signatures, repair, upper-layer protocols, zero-copy and delay.
        (_, number) => matches!(number, 14 | 19 | 31 | 32 | 35 | 37..=40 | 47..),
    }
}

/// Keeps out the values whose effects cannot be undone.
fn tame(id: Id, value: c_int) -> c_int {
    match id {
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF | SO_SNDBUFFORCE | SO_RCVBUFFORCE) => {
            RECEIVE_BUFFER + value.rem_euclid(RECEIVE_BUFFER)
        }
        (IPPROTO_TCP, TCP_WINDOW_CLAMP) if value != 0 => value.max(RECEIVE_BUFFER),
        (SOL_SOCKET, SO_MAX_PACING_RATE) => value | 1 << 30,
        // No source route, which would name another host.
        (IPPROTO_IP, IP_OPTIONS) => value & 0x7f7f_7f7f,
        // No device, or loopback.
        (SOL_SOCKET, SO_BINDTODEVICE) => value & 0xff,
        (SOL_SOCKET, SO_BINDTOIFINDEX) => value.min(1),
        _ => value,
    }
}

impl Player {
    pub fn get_option(&mut self, end: End, level: &str, number: usize, length: usize) {
        let id = id(level, number);
        self.drain_floods();
        if id == ZEROCOPY_RECEIVE {
            self.excuse();
        }
        self.show_option(end, id, length.min(LONGEST));
    }

    fn show_option(&self, end: End, id: Id, length: usize) {
        match get_option(self.socket(end), id, length) {
            Ok(value) if varies(id) => println!("  {} bytes", value.len()),
            value => println!("  {value:?}"),
        }
    }

    /// The value is one `int` and then zeros, cut to `length`.
    pub fn set_option(&mut self, end: End, level: &str, number: usize, length: usize, value: &str) {
        let id = id(level, number);
        let value = tame(id, value.parse().expect("a value"));
        let mut bytes = value.to_ne_bytes().to_vec();
        bytes.resize(length.min(LONGEST), 0);
        self.drain_floods();
        if may_fall_back(id) {
            self.excuse();
        }
        self.model.fallbacks += usize::from(id == (SOL_SOCKET, SO_RCVLOWAT));
        let socket = self.socket(end);
        let former = must_be_undone(id).then(|| get_option(socket, id, LONGEST));
        let set = set_option(socket, id, &bytes);
        println!("  {set:?}");
        if id != ZEROCOPY_RECEIVE {
            self.show_option(end, id, LONGEST);
        }
        let has_offset = id == PEEK_OFFSET && set.is_ok();
        self.peek(end, if has_offset { value.max(0) as usize } else { 0 });
        if let (Ok(()), Some(Ok(former))) = (set, former) {
            println!("  undone: {:?}", set_option(socket, id, &former));
        }
        self.await_quiescence();
    }

    /// Shows what the option has done to the unread bytes.
    fn peek(&self, end: End, offset: usize) {
        let mut buffer = [0; 100];
        let peeked = self.socket(end).recv(&mut buffer, MSG_PEEK | MSG_DONTWAIT);
        println!("  {peeked:?}");
        check(
            self.model[end].received + offset,
            &buffer[..peeked.unwrap_or(0)],
        );
    }
}
