//! More connections, or more bulk traffic, than the settings allow, and a key that is no good.

use std::io::{Read, Write};

use crate::rogue::{Rogue, Role, Visitor, eventually};
use crate::victim::Server;
use crate::wire;

fn server_with(name: &str, value: &str) -> Server {
    Server::start(
        Server::command("epoll", "127.0.0.1").env(name, value),
        "127.0.0.1",
    )
}

fn upgraded(server: &Server) -> Rogue {
    Visitor::beside(server.address, Role::Caller)
        .link()
        .upgrade()
}

#[test]
fn past_either_budget_a_connection_stays_on_tcp_until_there_is_room() {
    for (name, value) in [
        ("RSOCKET_MAX_CONNECTIONS", "2"),
        ("RSOCKET_MAX_MEMORY", "32K"),
    ] {
        let server = server_with(name, value);
        let (mut first, second) = (upgraded(&server), upgraded(&server));
        let (mut tcp, place) = crate::rogue::Tcp::connect(server.address, Clone::clone);
        tcp.chat(300);
        server.assert_logs(tcp.port(), name);
        assert_eq!(server.holdings().arenas, 4);
        first.echo(b"still on the ring");

        drop(second);
        let doorbell = tcp.chat_until("it listens", || {
            std::os::unix::net::UnixStream::connect_addr(&place).ok()
        });
        let mut third = Visitor::new(false, doorbell, tcp.port());
        third.tcp = Some(tcp);
        third.link().upgrade();
    }
}

#[test]
fn a_bad_key_file_is_reported_and_one_host_upgrades_without_it() {
    let server = server_with("RSOCKET_KEY_FILE", "/dev/null");
    server.assert_says("is not a regular file; connections between hosts stay on TCP");
    upgraded(&server).echo(b"on the ring");
}

#[test]
fn a_handshake_that_stalls_counts_against_the_budget() {
    let server = server_with("RSOCKET_MAX_CONNECTIONS", "1");
    let stalled = Visitor::beside(server.address, Role::Listener);
    let mut tcp = server.connect();
    tcp.chat(10);
    server.assert_logs(tcp.port(), "RSOCKET_MAX_CONNECTIONS");
    drop((stalled, tcp));
    eventually("it lets go", || {
        (server.holdings().arenas == 0).then_some(())
    });
    upgraded(&server);
}

#[test]
fn bulk_traffic_that_may_not_have_a_large_ring_uses_tcp() {
    let server = server_with("RSOCKET_MAX_MEMORY", "500K");
    let mut rogue = upgraded(&server);
    rogue.post(wire::SPILL);
    let mut tcp = rogue.tcp.take().unwrap();
    server.assert_logs(rogue.port, "RSOCKET_MAX_MEMORY");
    let (sent, mut by_tcp) = ([7; 50_000], Vec::new());
    tcp.stream.write_all(&sent).unwrap();
    tcp.stream.set_nonblocking(true).unwrap();
    eventually("the echo has come", || {
        rogue.poll();
        let _ = tcp.stream.read_to_end(&mut by_tcp);
        (rogue.unread.len() + by_tcp.len() == sent.len()).then_some(())
    });
    assert!([rogue.unread, by_tcp].concat() == sent);
}
