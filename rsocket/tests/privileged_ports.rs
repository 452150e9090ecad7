//! The Rust API lets a user bind the ports that TCP would.

use std::net::{SocketAddr, TcpListener};

use rustix::process::{Uid, geteuid};

#[test]
fn bind_gives_an_ordinary_user_the_error_that_tcp_does() {
    // The kernel keeps credentials for each thread.
    let as_user = std::thread::spawn(|| {
        if geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(40_001)).unwrap();
        }
        let address = SocketAddr::from(([127, 0, 0, 1], 1021));
        let errno = |error: std::io::Error| error.raw_os_error();
        let on_tcp = TcpListener::bind(address).err().map(errno);
        assert_eq!(rsocket::Listener::bind(address).err().map(errno), on_tcp);
    });
    as_user.join().unwrap();
}
