//! A holder with unread bytes in its ring, and its peer, each in a process of its own.

use std::ops::Range;

use libc::ECHILD;
use rsocket_tests::sys::family::{adopt_orphans, outlive_all_children, reap_any};
use rsocket_tests::sys::process::await_exit;
use rsocket_tests::sys::{Errno, Fd};

use super::continuation::Continuation;
use crate::connection::{Listener, Steps, connect};
use crate::lane::{Lane, prove_share};
use crate::partner::{Baton, Partner};
use crate::pattern::{KIB, pattern};
use crate::peer::{echo, stop_echo};

const PIECE: usize = 32 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    Small,
    /// More than a pipe or a new socket holds, on a ring that has grown.
    Large,
    /// Bytes that spilled to TCP, then a full ring, then more that spilled.
    Interleaved,
}

impl Backlog {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Interleaved];

    /// How many bytes the peer sends first. They overflow a new ring.
    fn prelude(self) -> usize {
        match self {
            Self::Small => 0,
            Self::Large | Self::Interleaved => 2 * PIECE,
        }
    }

    /// The part of the pattern that the holder leaves unread.
    fn unread(self) -> Range<usize> {
        match self {
            Self::Small => 0..100,
            Self::Large => 2 * PIECE..12 * PIECE,
            Self::Interleaved => PIECE..22 * PIECE,
        }
    }

    fn send(self, socket: &Fd, holder: &Baton) {
        socket.put(pattern(0, self.prelude()));
        holder.lend();
        if crate::connection::through_nic() && self != Self::Small {
            // The larger windows are still on their way.
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        let rest = pattern(self.prelude(), self.unread().end - self.prelude());
        let before = socket.tcp_bytes_written();
        rest.chunks(PIECE).for_each(|piece| socket.put(piece));
        let on_tcp = socket.tcp_bytes_written() - before;
        let most = match self {
            Self::Small => 0,
            Self::Large => rest.len() / 2,
            Self::Interleaved => rest.len() - 1,
        };
        prove_share(on_tcp, rest.len(), most);
        assert!(self != Self::Interleaved || on_tcp > 0, "nothing spilled");
    }
}

/// Gives `holder` the socket, the unread part of the pattern and the peer's process id.
///
/// The holder must be left with no child, and no process may outlast the connection.
pub fn with_unread(
    backlog: Backlog,
    continuation: Continuation,
    holder: impl FnOnce(&Fd, Range<usize>, u32),
) {
    adopt_orphans();
    let listener = Listener::open();
    let (to_holder, to_peer) = Baton::pair();
    let peer = Partner::fork(|baton| {
        let socket = connect(listener.address);
        echo(&socket);
        to_holder.receive();
        backlog.send(&socket, &to_holder);
        continuation.as_peer(socket, baton);
    });
    let holder = Partner::fork(|baton| {
        let socket = listener.accept();
        Lane::Ring.prove_with_echo(&socket);
        stop_echo(&socket);
        to_peer.lend();
        socket.take(pattern(0, backlog.unread().start));
        to_peer.pass();
        baton.receive();
        holder(&socket, backlog.unread(), peer.child.id());
        assert_eq!(reap_any(), Err(Errno(ECHILD)), "a child that it never made");
    });
    peer.baton.receive();
    match continuation {
        Continuation::PeerIsStopped => peer.child.stop(),
        Continuation::PeerIsGone => _ = await_exit(peer.child.id()),
        _ => (),
    }
    holder.dismiss();
    peer.child.join();
    outlive_all_children();
}
