//! How a holder of a relayed connection asks the relay for a socket.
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
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::sys::network::namespace_of;
use crate::sys::rlimit::past_soft_limit;
use crate::sys::settings::OptionSet;
use crate::sys::sleep::{doze, watch};
use crate::sys::{filter, inode};

/// How long a holder waits for the real socket, which it can do without and asks for again later.
const RECALL_TIMEOUT: Nanos = 100 * MILLISECOND;

/// Only a process that shares the maker's memory, or inherited it, has one. So it needs no version.
#[derive(Clone, Copy)]
pub struct Ticket {
    name: u64,
    secret: [u64; 2],
    /// The inodes of the two sockets. Anybody can take the name of a relay that has gone.
    real: u64,
    stand_in: u64,
    /// The network namespace in which the name is the relay's. In any other it is a stranger's.
    namespace: Option<u64>,
    /// Options that the proxy socket refused, and whose values only the real socket has.
    pub uncopied: OptionSet,
}

#[derive(Clone, Copy)]
pub enum Wish {
    StandIn,
    /// Granted only if the relay has passed on all that was `written` to the stand-in and, unless
    /// the holder will take the rest itself, has given it no more than was `read`.
    RealSocket {
        read: Option<u64>,
        written: u64,
    },
    /// A copy of the real socket, for its options. The relaying goes on.
    Loan,
    /// No socket: the relay is to close its copy of the stand-in now, if no holder still needs it.
    Release,
}

/// The secret, the kind of wish, and its numbers.
type Request = [u64; 5];

/// Where the relay takes requests.
pub struct Desk {
    socket: Descriptor,
    secret: [u64; 2],
}

pub struct Reply(Descriptor);

fn datagram_socket() -> Result<Descriptor> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )
    .map(Descriptor::transient)
}

impl Desk {
    pub fn open(real: RawFd, stand_in: RawFd) -> Result<(Self, Ticket)> {
        let mut random = [0u64; 3];
        getrandom(random.as_mut_bytes(), GetRandomFlags::empty())?;
        let [name, secret @ ..] = random;
        let (real, stand_in) = inode(real).zip(inode(stand_in)).ok_or(Errno::BADF)?;
        let socket = datagram_socket()?;
        let ticket = Ticket {
            name,
            secret,
            real,
            stand_in,
            namespace: namespace_of(socket.as_raw_fd()),
            uncopied: OptionSet::default(),
        };
        // Without the filter a stranger could fill the queue, or send what is slow to close.
        let _ = filter::admit_only(socket.as_fd(), secret.as_bytes());
        net::bind(&socket, &ticket.address()?)?;
        Ok((Self { socket, secret }, ticket))
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.socket
    }

    pub fn take_request(&self) -> Option<(Wish, Reply)> {
        let mut request = Request::default();
        let reply = Reply(take(&self.socket, request.as_mut_bytes()).ok()??);
        let [first, second, kind, read, written] = request;
        let wish = match kind {
            0 => Wish::StandIn,
            3 => Wish::Loan,
            4 => Wish::Release,
            _ => Wish::RealSocket {
                read: (kind == 1).then_some(read),
                written,
            },
        };
        ((first ^ self.secret[0]) | (second ^ self.secret[1]) == 0).then_some((wish, reply))
    }
}

impl Reply {
    /// Dropping the reply instead refuses the wish.
    pub fn give(&self, socket: &Descriptor) -> bool {
        pass(&self.0, &[0], socket).is_ok()
    }
}

impl Ticket {
    fn address(&self) -> Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(format!("rsocket-relay-{:016x}", self.name).as_bytes())
    }

    /// Waits until the relay answers or is gone. While it is stopped, no byte could move anyway.
    pub fn fetch_stand_in(&self) -> Result<Descriptor> {
        let stand_in = past_soft_limit(&mut || self.ask([0; 3], self.stand_in, None))?
            .ok_or(Errno::CONNREFUSED)?;
        super::addresses::note(stand_in.as_raw_fd());
        Ok(stand_in)
    }

    /// Ends the relaying, on the terms of [`Wish::RealSocket`].
    pub fn fetch_real_socket(&self, read: Option<u64>, written: u64) -> Result<Option<Descriptor>> {
        self.ask(
            read.map_or([2, 0, written], |read| [1, read, written]),
            self.real,
            Some(RECALL_TIMEOUT),
        )
    }

    pub fn borrow_real_socket(&self) -> Result<Option<Descriptor>> {
        self.ask([3, 0, 0], self.real, None)
    }

    /// Returns once the relay has acted on [`Wish::Release`], unless it is stopped.
    pub fn release_stand_in(&self) {
        // The relay does the same by itself a little later.
        let _ = self.ask([4, 0, 0], self.stand_in, Some(RECALL_TIMEOUT));
    }

    fn ask(
        &self,
        wish: [u64; 3],
        expected: u64,
        timeout: Option<Nanos>,
    ) -> Result<Option<Descriptor>> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let (ours, theirs) = (Descriptor::transient(ours), Descriptor::transient(theirs));
        let request: Request = [self.secret[0], self.secret[1], wish[0], wish[1], wish[2]];
        let desk = datagram_socket()?;
        if namespace_of(desk.as_raw_fd()) != self.namespace {
            return Err(Errno::NETUNREACH);
        }
        net::connect(&desk, &self.address()?)?;
        let wait_for = |socket: &Descriptor, event| {
            let mut watched = [watch(socket.as_raw_fd(), event)];
            doze(&mut watched, timeout);
            // A signal may have ended the wait.
            while watched[0].revents == 0 && timeout.is_none() {
                doze(&mut watched, None);
            }
        };
        while let Err(errno) = pass(&desk, request.as_bytes(), &theirs) {
            if errno != Errno::AGAIN || timeout.is_some() {
                return Err(errno);
            }
            wait_for(&desk, PollFlags::OUT);
        }
        // That also leaves a number free for the answer. A relay that dies closes the last copy.
        drop((desk, theirs));
        wait_for(&ours, PollFlags::IN);
        // From here on a late answer fails, and the relay keeps what it has.
        net::shutdown(&ours, Shutdown::Both)?;
        Ok(take(&ours, &mut [0])?.filter(|socket| inode(socket.as_raw_fd()) == Some(expected)))
    }
}

fn pass(through: &Descriptor, bytes: &[u8], passed: &Descriptor) -> Result<()> {
    let (mut space, passed) = (
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        [passed.as_fd()],
    );
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(through, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
}

/// The first descriptor that comes with the next message.
fn take(through: &Descriptor, bytes: &mut [u8]) -> Result<Option<Descriptor>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    net::recvmsg(through, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut first = None;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            passed
                .map(Descriptor::transient)
                .for_each(|fd| _ = first.get_or_insert(fd));
        }
    }
    Ok(first)
}

#[cfg(test)]
mod tests {
    use rsocket_core::engine::wait::settle::settle;

    use super::*;
    use crate::sys::sleep::glance_at;

    #[test]
    fn only_the_secret_gets_an_answer_and_only_the_right_socket_is_taken() {
        let [real, stand_in] = [(); 2].map(|()| datagram_socket().unwrap());
        let (desk, ticket) = Desk::open(real.as_raw_fd(), stand_in.as_raw_fd()).unwrap();
        let has_request =
            |desk: &Desk| !glance_at(desk.socket.as_raw_fd(), PollFlags::IN).is_empty();
        let fetch = |desk: &Desk, answer: &Descriptor| {
            std::thread::scope(|scope| {
                let asker = scope.spawn(move || ticket.fetch_stand_in());
                assert!(settle(|| has_request(desk)));
                let was_answered = desk
                    .take_request()
                    .is_some_and(|(_, reply)| reply.give(answer));
                (was_answered, asker.join().unwrap().is_ok())
            })
        };
        assert_eq!(fetch(&desk, &stand_in), (true, true));
        assert_eq!(fetch(&desk, &real), (true, false));

        let secret = [1, 2];
        assert!(Ticket { secret, ..ticket }.fetch_stand_in().is_err());
        assert!(!has_request(&desk));
        // The filter admits this request, as if there were none.
        assert_eq!(fetch(&Desk { secret, ..desk }, &stand_in), (false, false));
    }
}
