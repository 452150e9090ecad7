//! A new connection with the addresses of one that was reset, whose dead socket stays in use.

use libc::{EPIPE, MSG_DONTWAIT, MSG_NOSIGNAL, SO_REUSEADDR, SOL_SOCKET};
use rsocket_tests::sys::{Errno, Fd};

use crate::model::{Dead, End};
use crate::pattern::check;
use crate::player::{Player, connect_pair, new_socket, skip};

fn share_port(socket: &Fd) {
    let set = socket.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1);
    set.expect("SO_REUSEADDR");
}

impl Player {
    /// The peer resets the connection, and `end` keeps its socket. Later steps use a new pair.
    pub fn reconnect(&mut self, end: End) {
        if self.in_child || !self.model.is_whole() {
            return skip("it is shared, or a stream has ended");
        }
        if self.has_unreachable_registration(end) {
            return skip("the dead socket would stay in a set");
        }
        // An option that is set on a passed proxy socket does not reach the real one.
        if End::BOTH.iter().any(|&end| self.model[end].was_passed) {
            return skip("its port may not take SO_REUSEADDR");
        }
        self.drain_floods();
        self.unwatch_all(end);
        // The new sockets bind while the old sockets hold the ports, so no other program can take one.
        let [client, listener] = End::BOTH.map(|end| {
            let address = self.socket(end).getsockname().expect("getsockname");
            let socket = new_socket(address);
            share_port(self.socket(end));
            share_port(&socket);
            socket.bind(address).expect("bind");
            socket
        });
        self.set_linger(end.peer(), 0);
        self.close(end.peer());
        let dead = self.copies[end as usize].pop().expect("an open end").fd;
        println!("  {:?}", dead.send(b"?", MSG_NOSIGNAL));
        self.dead = Some(dead);
        self.model.start_again(end);
        self.copies = connect_pair(client, listener);
    }

    /// Nothing that it sends may go anywhere, and it can read only what came before the reset.
    pub fn use_dead_socket(&mut self) {
        let Some(socket) = &self.dead else { return };
        assert_eq!(socket.send(b"dead", MSG_NOSIGNAL), Err(Errno(EPIPE)));
        let (Dead { received, unread }, mut buffer) = (&mut self.model.dead, [0; 64]);
        let length = buffer.len().min(*unread);
        assert_eq!(socket.recv(&mut buffer, MSG_DONTWAIT), Ok(length));
        check(*received, &buffer[..length]);
        (*received, *unread) = (*received + length, *unread - length);
    }
}
