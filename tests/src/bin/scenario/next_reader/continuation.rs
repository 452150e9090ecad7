//! What the peer and the next reader do, around and after the bytes that were unread.

use libc::{ECONNRESET, SHUT_WR, SIGCONT};
use rsocket_tests::sys::signal::send_to_process;
use rsocket_tests::sys::{Errno, Fd};

use super::route::Read;
use crate::connection::Steps;
use crate::lane::{Lane, PING};
use crate::partner::Baton;
use crate::peer::echo;
use crate::steps::MoreSteps;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continuation {
    PeerRuns,
    /// The peer is continued only when the reader has every byte.
    PeerIsStopped,
    PeerIsGone,
    PeerHasHalfClosed,
    PeerHasReset,
    PeerResetsLater,
    ReaderHalfCloses,
    ReaderClosesWithBytesUnread,
    /// The reader ends at once, and the old holder goes on.
    ReaderLeaves,
}

use Continuation::*;

impl Continuation {
    pub const PEER_STATES: [Self; 3] = [PeerRuns, PeerIsStopped, PeerIsGone];

    pub const ENDINGS: [Self; 5] = [
        PeerHasHalfClosed,
        PeerHasReset,
        PeerResetsLater,
        ReaderHalfCloses,
        ReaderClosesWithBytesUnread,
    ];

    pub fn named(name: &str) -> Self {
        let all = Self::PEER_STATES.into_iter().chain(Self::ENDINGS);
        all.chain([ReaderLeaves])
            .find(|continuation| format!("{continuation:?}") == name)
            .expect("a continuation")
    }

    /// Passes the baton when the socket may be handed over.
    pub fn as_peer(self, socket: Fd, baton: &Baton) {
        match self {
            PeerIsGone | PeerHasReset => {
                if self == PeerHasReset {
                    socket.set_linger(0);
                }
                drop(socket);
                return baton.pass();
            }
            PeerHasHalfClosed => socket.shutdown(SHUT_WR).expect("shutdown"),
            _ => (),
        }
        baton.pass();
        socket.take("have them");
        match self {
            PeerRuns | PeerIsStopped => Lane::Tcp.prove_with_echo(&socket),
            PeerResetsLater => socket.set_linger(0),
            ReaderHalfCloses => {
                assert_eq!(socket.recv(&mut [0], 0), Ok(0));
                socket.put(PING);
            }
            ReaderClosesWithBytesUnread => {
                socket.put(PING);
                assert_eq!(socket.recv(&mut [0], 0), Err(Errno(ECONNRESET)));
            }
            ReaderLeaves => echo(&socket),
            _ => assert_eq!(socket.recv(&mut [0], 0), Ok(0)),
        }
    }

    /// For a reader that has just taken its share of the unread bytes.
    pub fn as_reader(self, socket: &Fd, read: Read, peer: u32) {
        let mut ping = [0; PING.len()];
        match self {
            ReaderLeaves => return,
            PeerIsGone => return assert_eq!(read(&mut ping), Ok(0)),
            PeerHasReset => return assert_eq!(read(&mut ping), Err(Errno(ECONNRESET))),
            PeerHasHalfClosed => assert_eq!(read(&mut ping), Ok(0)),
            PeerIsStopped => send_to_process(peer, SIGCONT),
            _ => (),
        }
        socket.put("have them");
        match self {
            PeerResetsLater => return assert_eq!(read(&mut ping), Err(Errno(ECONNRESET))),
            ReaderHalfCloses => {
                socket.shutdown(SHUT_WR).expect("shutdown");
                assert_eq!((read(&mut ping), &ping[..]), (Ok(4), PING.as_bytes()));
            }
            ReaderClosesWithBytesUnread => return socket.await_unread(PING.len()),
            _ => {
                while let length @ 1.. = read(&mut ping).expect("a read") {
                    socket.put(&ping[..length]);
                }
            }
        }
        assert_eq!(read(&mut ping), Ok(0));
    }
}
