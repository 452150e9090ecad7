//! Other users, who know a connection's addresses and are not its peer.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::{self as unix, UnixStream};
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Scratch, library};
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::Uid;

use crate::rogue::{Role, Tcp, Visitor, assert_caller_sent_nothing, listen_at};
use crate::victim::{Server, Victim};
use crate::{diag, wire};

pub const STRANGER: u32 = 40_001;
const HOST: &str = "127.0.0.1";

/// The kernel keeps credentials for each thread.
pub fn as_stranger<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(STRANGER)).unwrap();
            work()
        });
        thread.join().unwrap()
    })
}

/// The server must hang up without a byte or a descriptor.
#[track_caller]
fn assert_gets_nothing(tcp: &mut Tcp, doorbell: UnixStream) {
    let stranger = Visitor::new(false, doorbell, 0);
    stranger.speak();
    let (bytes, descriptors) = tcp.chat_until("it hangs up", || wire::receive(&stranger.doorbell));
    assert!(
        bytes.is_empty() && descriptors.is_empty(),
        "it told a stranger {bytes:?}"
    );
}

#[test]
fn one_who_takes_the_rendezvous_first_gets_nothing_and_the_connection_goes_on() {
    if !has_root_for("a stranger at the rendezvous") {
        return;
    }
    let mut victim = Victim::named("epoll");
    let (mut tcp, squatter) = Tcp::connect(victim.server.address, |place| {
        as_stranger(|| listen_at(place))
    });
    let squatter = squatter.unwrap();
    for _ in 0..3 {
        let (doorbell, _) = tcp.chat_until("it calls", || squatter.accept().ok());
        assert_gets_nothing(&mut tcp, doorbell);
    }
    victim
        .server
        .assert_logs(tcp.port(), "belongs to user 40001, not to user 0");
    drop(tcp);
    victim.assert_recovers();
}

#[test]
fn one_who_calls_the_rendezvous_gets_nothing_and_the_real_peer_still_upgrades() {
    if !has_root_for("a stranger who calls") {
        return;
    }
    let victim = Victim::named("epoll");
    let (mut tcp, place) = Tcp::connect(victim.server.address, Clone::clone);
    for _ in 0..20 {
        let doorbell = tcp.chat_until("it listens", || {
            as_stranger(|| UnixStream::connect_addr(&place).ok())
        });
        assert_gets_nothing(&mut tcp, doorbell);
    }
    let mut peer = Visitor::new(false, UnixStream::connect_addr(&place).unwrap(), tcp.port());
    peer.tcp = Some(tcp);
    peer.link().upgrade();
}

#[test]
fn two_ends_under_different_users_upgrade() {
    if has_root_for("a peer under another user") {
        let victim = Victim::named("epoll");
        let address = victim.server.address;
        for role in [Role::Caller, Role::Listener] {
            as_stranger(|| Visitor::beside(address, role).link().upgrade());
        }
    }
}

/// Nobody listens at the rendezvous of a connection that the server has ruled out.
#[track_caller]
fn assert_is_not_sought(server: &Server, tcp: &mut Tcp, place: unix::SocketAddr, reason: &str) {
    for _ in 0..300 {
        tcp.chat(1);
        assert!(
            UnixStream::connect_addr(&place).is_err(),
            "the server listens for it"
        );
    }
    server.assert_says(reason);
}

fn ends_of(tcp: &Tcp) -> [SocketAddr; 2] {
    [tcp.stream.local_addr(), tcp.stream.peer_addr()].map(Result::unwrap)
}

fn in_user_namespace(options: &[&str]) -> Server {
    let inner = Server::command("epoll", HOST);
    let mut command = Launcher::KernelTcp.command("unshare");
    command
        .args(options)
        .arg(inner.get_program())
        .args(inner.get_args());
    command.envs(
        inner
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    Server::start(&mut command, HOST)
}

#[test]
fn in_a_user_namespace_only_a_peer_whose_user_is_mapped_upgrades() {
    if !has_root_for("user namespaces") {
        return;
    }
    const REASON: &str = "not mapped in this user namespace";
    let server = in_user_namespace(&["--user"]);
    let mut tcp = server.connect();
    let place = diag::rendezvous(&tcp.stream, ends_of(&tcp));
    assert_is_not_sought(&server, &mut tcp, place, REASON);

    let server = in_user_namespace(&["--map-root-user"]);
    Visitor::beside(server.address, Role::Caller)
        .link()
        .upgrade();
    let mut tcp = as_stranger(|| server.connect());
    let place = diag::rendezvous(&tcp.stream, ends_of(&tcp));
    assert_is_not_sought(&server, &mut tcp, place, REASON);
}

fn run(line: &str) {
    let path = std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin";
    Job::run(Command::new("sh").args(["-ec", line]).env("PATH", path)).assert_success();
}

/// Any user may bind an IPv6 socket to an address that is not this host's.
#[test]
fn one_who_borrows_the_address_of_a_remote_peer_is_not_taken_for_it() {
    if !has_root_for("a network of two hosts") {
        return;
    }
    enter_private_network().unwrap();
    let here = rustix::thread::gettid();
    run("ip link add near type veth peer name far
         ip address add 2001:db8::1/64 dev near nodad
         ip link set near up");
    let mut command = Server::command("epoll", "2001:db8::1");
    let server = Server::start(command.env("RSOCKET_UPGRADE", "busy"), "2001:db8::1");
    let remote = || {
        enter_private_network().unwrap();
        let there = rustix::thread::gettid();
        run(&format!(
            "nsenter --net=/proc/{here}/ns/net ip link set far netns {there}
             ip address add 2001:db8::2/64 dev far nodad
             ip link set far up"
        ));
        server.connect()
    };
    let mut tcp = std::thread::scope(|scope| scope.spawn(remote).join().unwrap());
    let ends = ends_of(&tcp);

    let decoy = as_stranger(|| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let decoy =
            net::socket_with(AddressFamily::INET6, SocketType::STREAM, flags, None).unwrap();
        sockopt::set_ipv6_freebind(&decoy, true).unwrap();
        net::bind(&decoy, &ends[0]).unwrap();
        assert_eq!(
            net::connect(&decoy, &ends[1]),
            Err(rustix::io::Errno::INPROGRESS)
        );
        decoy
    });
    let place = diag::rendezvous(&decoy, ends);
    assert_is_not_sought(&server, &mut tcp, place, "on another host");
}

fn connect_from(port: u16, to: SocketAddr) -> Tcp {
    let socket = net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::new(HOST.parse().unwrap(), port)).unwrap();
    net::connect(&socket, &to).unwrap();
    Tcp::new(TcpStream::from(socket))
}

/// With NAT, the addresses that the server sees can be those of somebody else's socket.
#[test]
fn a_socket_that_has_the_addresses_of_a_translated_connection_is_not_taken_for_its_peer() {
    if !has_root_for("address translation") {
        return;
    }
    enter_private_network().unwrap();
    for changes_source in [false, true] {
        let mut command = Server::command("epoll", HOST);
        let server = Server::start(command.env("RSOCKET_UPGRADE", "busy"), HOST);
        let (real, front) = (server.address, SocketAddr::new(server.address.ip(), 80));
        // The server sees the client come from port 2000, whichever rule applies.
        let (hook, rule, client) = match changes_source {
            true => (
                "postrouting",
                "tcp sport 1000 snat to :2000".to_owned(),
                (1000, real),
            ),
            false => (
                "output",
                format!("tcp dport 80 dnat to :{}", real.port()),
                (2000, front),
            ),
        };
        run(&format!(
            "nft 'flush ruleset; add table ip t; add chain ip t c {{ type nat hook {hook} priority -100; }}; add rule ip t c {rule}'"
        ));
        let mut tcp = connect_from(client.0, client.1);
        tcp.chat(1);
        let mut other = connect_from(2000, real);
        other.chat(1);
        let place = diag::rendezvous(&other.stream, ends_of(&other));
        assert_is_not_sought(&server, &mut tcp, place, "its address is translated");
    }
}

#[test]
fn in_native_mode_one_who_listens_in_front_of_a_server_gets_nothing() {
    if !has_root_for("a stranger's native listener") {
        return;
    }
    let mut command = Server::command("epoll", "0.0.0.0");
    let server = Server::start(command.env("RSOCKET_MODE", "native"), HOST);
    let call = || {
        let steps = format!(
            "{} connect {HOST} {} ping 1 100",
            env!("PEER_PROGRAM"),
            server.address.port()
        );
        Job::run(
            Launcher::LdPreload
                .command_line(&steps)
                .env("RSOCKET_MODE", "native"),
        )
        .output()
    };
    assert!(call().starts_with("> ok"));
    let name = wire::abstract_name(&format!("rsocket/listen/{}", server.address));
    let impostor = as_stranger(|| listen_at(&name)).unwrap();
    assert!(call().starts_with("> failed EACCES"));
    assert_caller_sent_nothing(&impostor);
}

#[test]
fn a_set_user_id_program_ignores_the_settings() {
    use std::os::unix::fs::{PermissionsExt, chown};
    if !has_root_for("a set-user-ID program") {
        return;
    }
    // The loader ignores `LD_PRELOAD` for such a program, so this one is linked with the library.
    let folder = Scratch::create();
    let [program, copy, log] = ["echo", "library.so", "log"].map(|name| folder.path().join(name));
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).unwrap();
    std::fs::copy(library(), &copy).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/echo.c");
    Job::run(
        Command::new("cc")
            .args([source, "-pthread", "-Wl,--no-as-needed", "-o"])
            .args([&program, &copy]),
    )
    .assert_success();
    let start = || {
        let mut command = Launcher::KernelTcp.command(&program);
        command
            .args(["epoll", HOST])
            .env("RSOCKET_MAX_CONNECTIONS", "0");
        Server::start(
            command.env("RSOCKET_LOG", format!("info:{}", log.display())),
            HOST,
        )
    };

    let server = start();
    server.connect().chat(200);
    assert!(folder.read("log").contains("RSOCKET_MAX_CONNECTIONS"));
    drop(server);
    std::fs::remove_file(&log).unwrap();

    chown(&program, Some(STRANGER), None).unwrap();
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o4755)).unwrap();
    let server = start();
    assert!(
        server
            .process_info()
            .file("status")
            .contains("Uid:\t0\t40001"),
        "the folder is mounted nosuid"
    );
    Visitor::beside(server.address, Role::Caller)
        .link()
        .upgrade();
    assert!(!log.exists());
}
