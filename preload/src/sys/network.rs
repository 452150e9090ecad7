//! Network namespaces: telling them apart, and making one in which every address is local.

use std::os::fd::RawFd;

use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use zerocopy::IntoBytes;

use super::file::open_socket;
use super::{direct, errno, subprocess, tcp};

/// The index of `lo` in every namespace.
pub const LOOPBACK: u32 = 1;

/// The cookie of the namespace that a socket belongs to. Linux 5.14 is the first that tells.
pub fn namespace_of(socket: RawFd) -> Option<u64> {
    tcp::option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).ok()
}

/// Runs `make_sockets` in a new namespace, which lasts as long as they do. It must not allocate.
///
/// This needs no privilege wherever the process may make a user namespace.
pub fn in_private_namespace<T>(
    family: AddressFamily,
    make_sockets: impl Fn() -> Result<T>,
) -> Result<T> {
    // SAFETY: the call takes no pointer, and changes only the child.
    let unshare = |flags| errno::from_c(unsafe { direct::unshare(flags) });
    subprocess::run(&mut subprocess::new_stack(), libc::CLONE_FILES, || {
        unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET)
            .or_else(|_| unshare(libc::CLONE_NEWNET))?;
        make_every_address_local(family)?;
        make_sockets()
    })
}

/// As `ip link set lo up` and `ip route add local default dev lo`.
fn make_every_address_local(family: AddressFamily) -> Result<()> {
    let link = open_socket(AddressFamily::NETLINK, SocketType::RAW)?;
    let up = libc::IFF_UP as u32;
    // An `ifinfomsg`.
    request(&link, libc::RTM_SETLINK, &[0, LOOPBACK, up, up])?;
    let (table, origin) = (libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT);
    // An `rtmsg`, and an attribute of 8 bytes.
    let route = [
        u32::from_ne_bytes([family.as_raw() as u8, 0, 0, 0]),
        u32::from_ne_bytes([table, origin, libc::RT_SCOPE_HOST, libc::RTN_LOCAL]),
        0,
        zerocopy::transmute!([8, libc::RTA_OIF]),
        LOOPBACK,
    ];
    request(&link, libc::RTM_NEWROUTE, &route)
}

fn request(link: &Descriptor, kind: u16, body: &[u32]) -> Result<()> {
    const HEADER: usize = 4;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let (mut words, len) = ([0u32; 16], HEADER + body.len());
    words[..2].copy_from_slice(&[4 * len as u32, zerocopy::transmute!([kind, flags])]);
    words[HEADER..len].copy_from_slice(body);
    net::send(link, words[..len].as_bytes(), SendFlags::empty())?;
    // The kernel has its answer ready before `send` returns.
    net::recv(link, words.as_mut_bytes(), RecvFlags::DONTWAIT)?;
    match words[HEADER] as i32 {
        0 => Ok(()),
        code => Err(Errno::from_raw_os_error(-code)),
    }
}
