//! Other processes that a scenario directs one step at a time.

use crate::connection::Steps;
use crate::lane::Lane;
use crate::peer::{echo, forked_client};
use rsocket_tests::sys::Fd;
use rsocket_tests::sys::process::{Forked, fork};

/// One end of a Unix socket, over which two processes take turns.
pub struct Baton(pub Fd);

impl Baton {
    pub fn pair() -> (Self, Self) {
        let (left, right) = Fd::unix_pair();
        (Self(left), Self(right))
    }

    #[track_caller]
    pub fn pass(&self) {
        self.0.put("!");
    }

    #[track_caller]
    pub fn receive(&self) {
        self.0.take("!");
    }

    /// Lets the other process take its next step, and waits until it has.
    #[track_caller]
    pub fn lend(&self) {
        self.pass();
        self.receive();
    }
}

/// A forked child, which holds all that its parent held.
pub struct Partner {
    pub child: Forked,
    pub baton: Baton,
}

impl Partner {
    pub fn fork(body: impl FnOnce(&Baton)) -> Self {
        let (baton, theirs) = Baton::pair();
        let child = fork(|| {
            drop(Fd::inherited(baton.0.number()));
            body(&theirs);
        });
        Self { child, baton }
    }

    /// A child that does nothing until it is dismissed.
    pub fn idle() -> Self {
        Self::fork(Baton::receive)
    }

    /// For a child whose last act is to wait for the baton.
    #[track_caller]
    pub fn dismiss(self) {
        self.baton.pass();
        self.child.join();
    }
}

/// Closes, in a child, a descriptor that belongs to a frame of its parent.
pub fn close_inherited(socket: &Fd) {
    drop(Fd::inherited(socket.number()));
}

/// Runs `body` on an upgraded connection whose far end echoes in a process of its own.
pub fn with_echoing_peer(body: impl FnOnce(Fd)) {
    let (socket, peer) = forked_client(|socket| echo(&socket));
    Lane::Ring.prove_with_echo(&socket);
    body(socket);
    peer.join();
}
