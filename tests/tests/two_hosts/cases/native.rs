//! Native mode speaks librdmacm's protocol, to librdmacm and to itself.

use self::Role::{Client, Server};
use crate::host::Family::{self, V4, V6};
use crate::host::{Host, eventually, fresh_port};
use crate::library::{Provider, Settings, librspreload};
use crate::link::Filter;
use crate::peer::{MIB, Pair, Peer};
use crate::program::Program;

/// Our end's.
#[derive(Clone, Copy)]
enum Role {
    Client,
    Server,
}

/// Iterations, messages in each, and bytes in each message. Both wrap the rings several times.
type Load = (u64, u64, u64);
const SMALL: Load = (150, 20, 201);
const LARGE: Load = (2, 2, 1_000_003);

cases! {
    client_of_rstream_small [ibverbs_full_run, rxe_full_run] |provider| rstream(provider, Client, SMALL);
    client_of_rstream_large [ibverbs_full_run, rxe_full_run] |provider| rstream(provider, Client, LARGE);
    server_of_rstream_small [ibverbs_full_run, rxe_full_run] |provider| rstream(provider, Server, SMALL);
    server_of_rstream_large [ibverbs_full_run, rxe_full_run] |provider| rstream(provider, Server, LARGE);
    rstream_on_our_sockets_as_client [ibverbs_full_run, rxe_full_run] |provider| rstream_twice(provider, Client);
    rstream_on_our_sockets_as_server [ibverbs_full_run, rxe_full_run] |provider| rstream_twice(provider, Server);

    client_of_librspreload [ibverbs_full_run, rxe_full_run] |provider| converse(&provider.native(), &librspreload(), V4, "");
    server_of_librspreload [ibverbs, rxe_full_run] |provider| converse(&librspreload(), &provider.native(), V4, "");
    polling_client_of_librspreload_on_ipv6 [ibverbs_full_run, rxe_full_run] |provider| converse(&provider.native(), &librspreload(), V6, "use-poll");
    polling_server_of_librspreload_on_ipv6 [ibverbs_full_run, rxe_full_run] |provider| converse(&librspreload(), &provider.native(), V6, "use-poll");
    closing_on_librspreload [ibverbs_full_run, rxe_full_run] |provider| write_and_end(&provider.native(), &librspreload(), "close exit");
    closed_by_librspreload [ibverbs_full_run, rxe_full_run] |provider| write_and_end(&librspreload(), &provider.native(), "close exit");

    with_itself [ibverbs_full_run, rxe_full_run] |provider| converse(&provider.native(), &provider.native(), V4, "");
    with_itself_by_poll [ibverbs_full_run, rxe_full_run] |provider| converse(&provider.native(), &provider.native(), V4, "use-poll");
    with_itself_by_epoll_on_ipv6 [ibverbs_full_run, rxe_full_run] |provider| converse(&provider.native(), &provider.native(), V6, "use-epoll");
    close_after_a_large_write [ibverbs_full_run, rxe_full_run] |provider| write_and_end(&provider.native(), &provider.native(), "close exit");
    exit_after_a_large_write [ibverbs_full_run, rxe_full_run] |provider| write_and_end(&provider.native(), &provider.native(), "exit");

    reuseaddr_shares_a_source_port [ibverbs_full_run, rxe_full_run] shared_port;
    a_source_port_is_not_shared_otherwise [ibverbs_full_run, rxe_full_run] unshared_port;
    nobody_listening_refuses [ibverbs_full_run, rxe_full_run] nobody_listening;
}

mod disruptive_on_soft_roce {
    use super::*;

    cases! {
        ip_tos_reaches_the_packets [ibverbs_full_run, rxe_full_run] type_of_service;
    }
}

fn start_rstream(role: Role, settings: &Settings, port: u16, options: &str) -> Program {
    let far = Host::Far.address(V4);
    let command = format!("rstream -T verify -p {port} {options}");
    match role {
        Client => Host::Near.start(settings, &format!("{command} -s {far}")),
        Server => {
            let mut server = Host::Far.start(settings, &format!("{command} -b {far}"));
            eventually("rstream listens", || {
                server.assert_running();
                Host::Far.has_rdma_port("LISTEN", port)
            });
            server
        }
    }
}

/// Our peer plays the other half of `rstream`, which opens with 16 bytes each way.
fn rstream(provider: Provider, role: Role, (iterations, messages, size): Load) {
    let port = fresh_port();
    let address = format!("{} {port}", Host::Far.address(V4));
    let options = format!("-T blocking -I {iterations} -C {messages} -S {size}");
    let steps = |turn| {
        let bytes = messages * size;
        format!("counting-pattern piece {size} {turn} 1 16 {turn} {iterations} {bytes} eof close")
    };
    let (mut ours, mut theirs);
    match role {
        Client => {
            ours = Peer::start(Host::Near, &provider.native());
            theirs = start_rstream(Server, &Settings::new(), port, &options);
            ours.run(&format!("connect {address} {}", steps("ping")));
        }
        Server => {
            ours = Peer::start(Host::Far, &provider.native());
            ours.run(&format!("listen {address}"));
            theirs = start_rstream(Client, &Settings::new(), port, &options);
            ours.run(&format!("accept {}", steps("pong")));
        }
    }
    theirs.succeeds();
    ours.exit();
}

/// With `-T sockets` it makes libc's calls, among them a non-blocking `connect` and `accept`.
fn rstream_twice(provider: Provider, role: Role) {
    let port = fresh_port();
    let load = "-I 5 -C 4 -S 70001";
    let ours = (provider.native(), format!("-T sockets -T async {load}"));
    // librdmacm's poll reports a hang-up while bytes are unread, at which `-T async` gives up.
    let theirs = (Settings::new(), format!("-T blocking {load}"));
    let (client, server) = match role {
        Client => (ours, theirs),
        Server => (theirs, ours),
    };
    let mut server = start_rstream(Server, &server.0, port, &server.1);
    start_rstream(Client, &client.0, port, &client.1).succeeds();
    server.succeeds();
}

/// Small and large messages both ways, then a half-close and an answer to it.
fn converse(client: &Settings, server: &Settings, family: Family, waiting: &str) {
    let mut pair = Pair::start(client, server).connect_by_rdma(family);
    pair.run(waiting, waiting);
    pair.run("ping 600 3", "pong 600 3");
    pair.exchange(2 * MIB);
    pair.run(
        &format!("send {MIB} shutdown receive {MIB} eof close"),
        &format!("receive {MIB} eof send {MIB} close"),
    );
    pair.client.exit();
    pair.server.exit();
}

fn write_and_end(client: &Settings, server: &Settings, ending: &str) {
    let mut pair = Pair::start(client, server).connect_by_rdma(V4);
    pair.client
        .begin(&format!("piece 131072 send {} {ending}", 4 * MIB));
    pair.server.run(&format!("receive {} eof close", 4 * MIB));
    pair.client.program.succeeds();
}

fn connect_from(provider: Provider, options: &str, port: u16) -> Pair {
    let mut pair = Pair::start(&provider.native(), &provider.native());
    pair.client
        .run(&format!("{options} bind {} {port}", Host::Near.address(V4)));
    let pair = pair.connect_by_rdma(V4);
    assert_eq!(pair.source_port, port);
    pair
}

fn shared_port(provider: Provider) {
    let port = fresh_port();
    let mut pairs = [port; 2].map(|port| connect_from(provider, "reuse", port));
    // Unequal amounts, so that bytes in the wrong connection would show.
    pairs[0].exchange(100_000);
    pairs[1].exchange(7);
    for pair in &mut pairs {
        pair.chat();
        pair.close();
    }
}

/// Both sockets must ask.
fn unshared_port(provider: Provider) {
    let mut second = Peer::start(Host::Near, &provider.native());
    for (first_options, second_options) in [("", ""), ("reuse", ""), ("", "reuse")] {
        let port = fresh_port();
        let mut first = connect_from(provider, first_options, port);
        let bind = format!("{second_options} bind {} {port}", Host::Near.address(V4));
        second.assert_fails(&bind, "EADDRINUSE");
        first.chat();
    }
}

/// A kernel TCP listener on the port is not one in the RDMA port space.
fn nobody_listening(provider: Provider) {
    let address = format!("{} {}", Host::Far.address(V4), fresh_port());
    let mut on_tcp = Peer::start(Host::Far, &Settings::new());
    on_tcp.run(&format!("listen {address}"));
    let mut client = Peer::start(Host::Near, &provider.native());
    client.assert_fails(&format!("connect {address}"), "ECONNREFUSED");
    client.run("close");
    client.exit();
}

fn type_of_service(provider: Provider) {
    const TOS: u8 = 0x68;
    let filter = Filter::counting_tos(Host::Far, TOS);
    Pair::native(provider).chat();
    assert_eq!(filter.packets(), 0, "packets were marked unasked");
    connect_from(provider, &format!("tos {TOS}"), fresh_port()).chat();
    let marked = filter.packets();
    assert!(
        marked >= 50,
        "{marked} packets were marked in 50 round trips"
    );
}
