//! Linking the crate hooks nothing.

use std::collections::BTreeSet;
use std::io::ErrorKind::ConnectionRefused;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::harness::{any_port, eventually, kind, on_providers};
use crate::support::join;

/// The global functions that a file defines.
fn functions(file: &Path, table: &[&str]) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    let output = nm
        .args(["--defined-only", "--format=posix"])
        .args(table)
        .arg(file)
        .output();
    let listing = String::from_utf8(output.unwrap().stdout).unwrap();
    let function = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, "T" | "W" | "i", ..] => name.split('@').next().map(str::to_owned),
        _ => None,
    };
    listing.lines().filter_map(function).collect()
}

#[test]
fn a_program_that_links_it_defines_none_of_libcs_functions() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps
        .split_whitespace()
        .find(|word| word.ends_with("/libc.so.6"));
    let libcs = functions(libc.unwrap().as_ref(), &["--dynamic"]);
    let own = functions(&env::current_exe().unwrap(), &[]);
    assert!(libcs.contains("connect") && own.iter().any(|name| name.contains("rsocket")));
    assert_eq!(Vec::from_iter(own.intersection(&libcs)), [""; 0]);
}

fn tcp_and_rsocket_keep_to_their_own_ports() {
    let (listener, address, tcp) = eventually(|| {
        let tcp = TcpListener::bind(any_port()).unwrap();
        let address = tcp.local_addr().unwrap();
        Some((rsocket::Listener::bind(address).ok()?, address, tcp))
    });
    join(&listener, address);
    tcp.set_nonblocking(true).unwrap();
    assert!(tcp.accept().is_err());
    drop(listener);
    assert_eq!(kind(rsocket::Stream::connect(address)), ConnectionRefused);
    let client = TcpStream::connect(address).unwrap();
    assert_eq!(
        eventually(|| tcp.accept().ok()).1,
        client.local_addr().unwrap()
    );
}

on_providers! {
    always: [],
    others: [tcp_and_rsocket_keep_to_their_own_ports],
}
