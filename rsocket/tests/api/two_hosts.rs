//! A caller on another host, which prefers shared memory and finds that only a device will do.

use std::io::Write;
use std::net::Shutdown;
use std::process::exit;

use rsocket::{Builder, Stream};

use crate::harness::process::{Peer, called_to};
use crate::harness::{Carried, any_port, carrier, case, pattern};
use crate::support::contents;

const TOTAL: usize = 700_000;

fn bytes_and_mapped_writes_cross_until_the_peer_exits() {
    if let Some(address) = called_to() {
        let mut stream = Stream::connect(address).unwrap().proven();
        assert_eq!(pattern::receive(&stream), TOTAL);
        let written = stream.write_mapped(0, &pattern::bytes(0, TOTAL));
        assert_eq!(written.unwrap(), TOTAL);
        stream.write_all(&pattern::bytes(0, TOTAL)).unwrap();
        exit(0);
    }
    let providers = format!("shm,{}", carrier());
    let listener = Builder::new()
        .providers(&providers)
        .bind(any_port())
        .unwrap();
    let mut peer = Peer::start_on_other_host(listener.local_addr().unwrap(), &providers);
    let (stream, caller) = listener.accept().unwrap();
    assert_ne!(caller.ip(), any_port().ip());
    let region = stream.map(0, TOTAL).unwrap();
    pattern::send(&stream, TOTAL);
    stream.shutdown(Shutdown::Write).unwrap();
    stream.peek(&mut [0]).unwrap();
    pattern::check(0, &contents(region.view()));
    assert_eq!(pattern::receive(&stream), TOTAL);
    stream.proven();
    assert!(peer.0.wait().unwrap().success());
}

mod ibverbs_on_device {
    super::case!("ibverbs" bytes_and_mapped_writes_cross_until_the_peer_exits "needs two hosts");
}

mod rxe_on_device_full_run {
    super::case!("rxe" bytes_and_mapped_writes_cross_until_the_peer_exits "needs two hosts");
}
