//! Asks the kernel about TCP sockets over netlink `sock_diag`, and parses the answers and their `tcp_info`.

use std::net::{IpAddr, Ipv6Addr};

use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The attribute that holds a `tcp_info`.
const INET_DIAG_INFO: u16 = 2;

pub type Address = (IpAddr, u16);

/// `struct nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// `struct inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// A netlink header and `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    family: u8,
    state: u8,
    _timers: [u8; 2],
    id: SocketId,
    _expiry: u32,
    unread: u32,
    unacknowledged: u32,
    user: u32,
    inode: u32,
}

/// The start of the kernel's `tcp_info`, as far as we read it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TcpInfo {
    pub state: u8,
    _to_times: [u8; 43],
    /// These times are in milliseconds before now.
    pub last_data_sent: u32,
    _last_ack_sent: u32,
    pub last_data_received: u32,
    pub last_ack_received: u32,
    _to_acknowledged: [u8; 60],
    pub bytes_acknowledged: u64,
    pub bytes_received: u64,
    pub segments_sent: u32,
    pub segments_received: u32,
    pub not_sent_bytes: u32,
    _least_round_trip: u32,
    pub data_segments_received: u32,
    pub data_segments_sent: u32,
    _to_delivered: [u8; 32],
    pub delivered: u32,
    _delivered_congested: u32,
    pub bytes_sent: u64,
    bytes_retransmitted: u64,
}

const _: () =
    assert!(std::mem::offset_of!(TcpInfo, bytes_sent) == 200 && size_of::<TcpInfo>() == 216);

impl TcpInfo {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(bytes).ok()?.0)
    }

    pub fn sent(&self) -> u64 {
        self.bytes_sent.wrapping_sub(self.bytes_retransmitted)
    }

    /// Bytes that the socket has ever accepted for sending.
    pub fn written(&self) -> u64 {
        self.sent() + u64::from(self.not_sent_bytes)
    }

    /// Takes our FIN, which the kernel counts as one byte, out of a length of the output queue.
    pub fn without_fin(&self, queued: u32) -> u32 {
        // FIN_WAIT1, LAST_ACK and CLOSING.
        queued.saturating_sub(matches!(self.state, 4 | 9 | 11).into())
    }

    /// Bytes that have arrived. The kernel counts the peer's FIN as one.
    pub fn received(&self) -> u64 {
        // CLOSE, CLOSE_WAIT, LAST_ACK and CLOSING. A reset also gives CLOSE, and then the result is
        // one too low.
        let has_fin = matches!(self.state, 7..=9 | 11);
        self.bytes_received.saturating_sub(has_fin.into())
    }
}

/// One TCP socket, as the kernel reports it.
pub struct Socket {
    pub state: u8,
    /// The local address, then the peer's.
    pub ends: [Address; 2],
    pub user: u32,
    /// Zero if no process holds the socket.
    pub inode: u32,
    /// The value of `SO_COOKIE`.
    pub cookie: u64,
    pub unread: u32,
    pub unacknowledged: u32,
    pub info: Option<TcpInfo>,
}

/// The socket with these ends, or else a listener on the first of them.
pub fn find(ends: [Address; 2], interface: u32) -> Result<Option<Socket>> {
    let id = SocketId {
        ports: ends.map(|(_, port)| port.into()),
        addresses: ends.map(|(ip, _)| to_wire(ip)),
        interface,
        cookie: [u32::MAX; 2],
    };
    let mut reply = [0u8; 1024];
    let family = match ends[0].0 {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let len = receive(&send_request(family, id, 0)?, &mut reply)?;
    match parse(&reply[..len]) {
        Err(Errno::NOENT) => Ok(None),
        parsed => Ok(parsed?.map(|(socket, _)| socket)),
    }
}

/// Every TCP socket of this network namespace.
pub fn list() -> Result<Vec<Socket>> {
    let (mut sockets, mut reply) = (Vec::new(), vec![0u8; 64 << 10]);
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let link = send_request(family, SocketId::new_zeroed(), libc::NLM_F_DUMP)?;
        'replies: loop {
            let len = receive(&link, &mut reply)?;
            let mut messages = &reply[..len];
            while !messages.is_empty() {
                let Some((socket, rest)) = parse(messages)? else {
                    break 'replies;
                };
                sockets.push(socket);
                messages = rest;
            }
        }
    }
    Ok(sockets)
}

fn send_request(family: AddressFamily, id: SocketId, flags: i32) -> Result<Descriptor> {
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: (libc::NLM_F_REQUEST | flags) as u16,
            ..Header::default()
        },
        family: family.as_raw() as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [1 << (INET_DIAG_INFO - 1), 0],
        states: u32::MAX,
        id,
    };
    let link = Descriptor::transient(net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?);
    net::send(&link, request.as_bytes(), SendFlags::empty())?;
    Ok(link)
}

/// Receives a reply, and checks that the kernel sent it. The kernel has each reply ready before the
/// call that asks for it returns.
fn receive(link: &Descriptor, reply: &mut [u8]) -> Result<usize> {
    let (len, _, sender) = net::recvfrom(link, reply, RecvFlags::DONTWAIT)?;
    match sender.map(netlink::SocketAddrNetlink::try_from) {
        Some(Ok(sender)) if sender.pid() == 0 => Ok(len),
        _ => Err(Errno::PROTO),
    }
}

/// Parses the first netlink message, and returns it with the rest. `None` at the end of a dump.
pub fn parse(messages: &[u8]) -> Result<Option<(Socket, &[u8])>> {
    let (header, _) = Header::read_from_prefix(messages).map_err(|_| Errno::PROTO)?;
    let (message, rest) = messages.split_at(messages.len().min(header.len as usize));
    let body = message.get(size_of::<Header>()..).ok_or(Errno::PROTO)?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        return match i32::read_from_prefix(body).map(|(code, _)| code.wrapping_neg()) {
            Ok(0) => Ok(None),
            Ok(code @ 1..4096) => Err(Errno::from_raw_os_error(code)),
            _ => Err(Errno::PROTO),
        };
    }
    let (reply, attributes) = Reply::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
    let end = |end: usize| {
        let ip = from_wire(reply.family, reply.id.addresses[end]);
        (ip, reply.id.ports[end].get())
    };
    let socket = Socket {
        state: reply.state,
        ends: [0, 1].map(end),
        user: reply.user,
        inode: reply.inode,
        cookie: u64::from(reply.id.cookie[1]) << 32 | u64::from(reply.id.cookie[0]),
        unread: reply.unread,
        unacknowledged: reply.unacknowledged,
        info: info_in(attributes),
    };
    Ok(Some((socket, rest)))
}

fn info_in(mut attributes: &[u8]) -> Option<TcpInfo> {
    loop {
        let ([len, kind], rest) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let len = usize::from(len).checked_sub(4)?;
        if kind == INET_DIAG_INFO {
            return TcpInfo::parse(rest.get(..len)?);
        }
        attributes = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn to_wire(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn from_wire(family: u8, bytes: [u8; 16]) -> IpAddr {
    match i32::from(family) {
        libc::AF_INET => [bytes[0], bytes[1], bytes[2], bytes[3]].into(),
        _ => Ipv6Addr::from(bytes).to_canonical(),
    }
}
