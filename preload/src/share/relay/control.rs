//! The [relay](super)'s control socket, by which a process asks for a connection's proxy or real socket.
//!
//! A request is one datagram, with a secret and a socket to answer on, so that a stranger can
//! neither get the connection nor make the relay wait.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use super::addresses;
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::kernel_poll::{poll_entry, poll_timeout};
use crate::runtime::soft_limit::past_soft_limit;
use crate::sys::network::namespace_of;
use crate::sys::socket_options::OptionSet;
use crate::sys::{self, inode, socket_filter};

/// How long a holder waits for the real socket, which it can do without and asks for again later.
const RECALL_TIMEOUT: Nanos = 100 * MILLISECOND;

/// The name and the secret of one connection's control socket. Only a process that shares the maker's memory, or
/// inherited it, has a ticket, so the protocol needs no version.
#[derive(Clone, Copy)]
pub struct RelayTicket {
    name: u64,
    secret: [u64; 2],
    /// The inodes of the two sockets. Anybody can take the name of a relay that has gone.
    real: u64,
    proxy: u64,
    /// The network namespace in which the name is the relay's. In any other it is a stranger's.
    namespace: Option<u64>,
    /// Options that the proxy socket refused, and whose values only the real socket has.
    pub uncopied: OptionSet,
}

#[derive(Clone, Copy)]
pub enum RelayRequest {
    Proxy,
    /// Ends the relaying. Granted only if the relay has passed on all that was `written` to the proxy socket
    /// and, unless the holder will take the rest itself, has given it no more than was `read`.
    RealSocket {
        read: Option<u64>,
        written: u64,
    },
    /// A copy of the real socket, for its options. The relaying goes on.
    Borrow,
    /// No socket: the relay is to close its copy of the proxy socket now, if no holder still needs it.
    Release,
}

/// The secret, one of the codes below, and the request's two counts.
type Datagram = [u64; 5];
const PROXY: u64 = 0;
const REAL_IF_READ: u64 = 1;
const REAL: u64 = 2;
const BORROW: u64 = 3;
const RELEASE: u64 = 4;

/// Where the relay takes requests.
pub struct ControlSocket {
    pub socket: Descriptor,
    secret: [u64; 2],
}

pub struct Reply(Descriptor);

fn datagram_socket() -> Result<Descriptor> {
    sys::open_socket(AddressFamily::UNIX, SocketType::DGRAM)
}

impl ControlSocket {
    pub fn open(real: RawFd, proxy: RawFd) -> Result<(Self, RelayTicket)> {
        let mut random = [0u64; 3];
        getrandom(random.as_mut_bytes(), GetRandomFlags::empty())?;
        let [name, secret @ ..] = random;
        let (real, proxy) = inode(real).zip(inode(proxy)).ok_or(Errno::BADF)?;
        let socket = datagram_socket()?;
        let ticket = RelayTicket {
            name,
            secret,
            real,
            proxy,
            namespace: namespace_of(socket.as_raw_fd()),
            uncopied: OptionSet::default(),
        };
        // Without the filter a stranger could fill the queue, or send what is slow to close.
        let _ = socket_filter::admit_only(socket.as_fd(), secret.as_bytes());
        net::bind(&socket, &ticket.address()?)?;
        Ok((Self { socket, secret }, ticket))
    }

    pub fn take_request(&self) -> Option<(RelayRequest, Reply)> {
        let mut datagram = Datagram::default();
        let reply = Reply(receive_fd(&self.socket, datagram.as_mut_bytes()).ok()??);
        let [first, second, kind, read, written] = datagram;
        let request = match kind {
            PROXY => RelayRequest::Proxy,
            BORROW => RelayRequest::Borrow,
            RELEASE => RelayRequest::Release,
            _ => RelayRequest::RealSocket {
                read: (kind == REAL_IF_READ).then_some(read),
                written,
            },
        };
        ((first ^ self.secret[0]) | (second ^ self.secret[1]) == 0).then_some((request, reply))
    }
}

impl Reply {
    /// Dropping the reply instead refuses the request.
    pub fn give(&self, socket: &Descriptor) -> bool {
        send_fd(&self.0, &[0], socket).is_ok()
    }
}

impl RelayTicket {
    fn address(&self) -> Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(format!("rsocket-relay-{:016x}", self.name).as_bytes())
    }

    /// Waits until the relay answers or is gone. While it is stopped, no byte could move anyway.
    pub fn fetch_proxy(&self) -> Result<Descriptor> {
        let proxy = past_soft_limit(&mut || self.ask([PROXY, 0, 0], self.proxy, None))?
            .ok_or(Errno::CONNREFUSED)?;
        addresses::note_new_fd(proxy.as_raw_fd());
        Ok(proxy)
    }

    /// Takes the real socket back and so ends the relaying, on the terms of [`RelayRequest::RealSocket`].
    pub fn fetch_real_socket(&self, read: Option<u64>, written: u64) -> Result<Option<Descriptor>> {
        let request = read.map_or([REAL, 0, written], |read| [REAL_IF_READ, read, written]);
        self.ask(request, self.real, Some(RECALL_TIMEOUT))
    }

    pub fn borrow_real_socket(&self) -> Result<Option<Descriptor>> {
        self.ask([BORROW, 0, 0], self.real, None)
    }

    /// Returns once the relay has acted on [`RelayRequest::Release`], unless it is stopped.
    pub fn release_proxy(&self) {
        // The relay does the same by itself a little later.
        let _ = self.ask([RELEASE, 0, 0], self.proxy, Some(RECALL_TIMEOUT));
    }

    fn ask(
        &self,
        request: [u64; 3],
        expected: u64,
        timeout: Option<Nanos>,
    ) -> Result<Option<Descriptor>> {
        let (ours, theirs) = sys::open_socket_pair(SocketType::SEQPACKET)?;
        let ([first, second], [kind, read, written]) = (self.secret, request);
        let datagram: Datagram = [first, second, kind, read, written];
        let control = datagram_socket()?;
        if namespace_of(control.as_raw_fd()) != self.namespace {
            return Err(Errno::NETUNREACH);
        }
        net::connect(&control, &self.address()?)?;
        let wait_for = |socket: &Descriptor, event| {
            let mut watched = [poll_entry(socket.as_raw_fd(), event)];
            poll_timeout(&mut watched, timeout);
            // A signal may have ended the wait.
            while watched[0].revents == 0 && timeout.is_none() {
                poll_timeout(&mut watched, None);
            }
        };
        while let Err(errno) = send_fd(&control, datagram.as_bytes(), &theirs) {
            if errno != Errno::AGAIN || timeout.is_some() {
                return Err(errno);
            }
            wait_for(&control, PollFlags::OUT);
        }
        // Closing these frees an fd for the answer. A relay that dies closes the last copy of `theirs`.
        drop((control, theirs));
        wait_for(&ours, PollFlags::IN);
        // From here on a late answer fails, and the relay keeps what it has.
        net::shutdown(&ours, Shutdown::Both)?;
        let answer = receive_fd(&ours, &mut [0])?;
        Ok(answer.filter(|socket| inode(socket.as_raw_fd()) == Some(expected)))
    }
}

fn send_fd(through: &Descriptor, bytes: &[u8], passed: &Descriptor) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let passed = [passed.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(through, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
}

/// The first descriptor that comes with the next message.
fn receive_fd(through: &Descriptor, bytes: &mut [u8]) -> Result<Option<Descriptor>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    net::recvmsg(through, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut first = None;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            passed.for_each(|fd| _ = first.get_or_insert(Descriptor::transient(fd)));
        }
    }
    Ok(first)
}

#[cfg(test)]
mod tests {
    use rsocket_core::engine::wait::retry::retry_until;

    use super::*;
    use crate::runtime::kernel_poll::poll_one;

    #[test]
    fn only_the_secret_gets_an_answer_and_only_the_right_socket_is_taken() {
        let [real, proxy] = [(); 2].map(|()| datagram_socket().unwrap());
        let (control, ticket) = ControlSocket::open(real.as_raw_fd(), proxy.as_raw_fd()).unwrap();
        let has_request = |control: &ControlSocket| {
            !poll_one(control.socket.as_raw_fd(), PollFlags::IN).is_empty()
        };
        let fetch = |control: &ControlSocket, answer: &Descriptor| {
            std::thread::scope(|scope| {
                let asker = scope.spawn(move || ticket.fetch_proxy());
                assert!(retry_until(|| has_request(control)));
                let request = control.take_request();
                let was_answered = request.is_some_and(|(_, reply)| reply.give(answer));
                (was_answered, asker.join().unwrap().is_ok())
            })
        };
        assert_eq!(fetch(&control, &proxy), (true, true));
        assert_eq!(fetch(&control, &real), (true, false));

        let secret = [1, 2];
        assert!(RelayTicket { secret, ..ticket }.fetch_proxy().is_err());
        assert!(!has_request(&control));
        // The filter admits this request, as if there were none.
        let other_secret = ControlSocket { secret, ..control };
        assert_eq!(fetch(&other_secret, &proxy), (false, false));
    }
}
