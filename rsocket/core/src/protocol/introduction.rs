//! How the two ends of a TCP connection know each other through a card.
//!
//! The end that accepted the connection calls. Its request names the two TCP ports, and with a key
//! each end then signs the other's fresh nonce:
//!
//! | message | bytes |
//! |---|---|
//! | request | `rsk3`, the ports, the greeting |
//! | request, with a key | `rsk4`, the ports, 24 of the greeting, a nonce of 16, a tag of 8 |
//! | reply, with a key | the greeting, a nonce of 16, a tag of 32 |
//! | proof: the caller's first write | a tag of 32 |
//! | refusal | `rsk!`, a cause |
//!
//! A tag covers its own label, both TCP addresses, and all that was said before it. The last two
//! also cover both queue pair numbers and both first sequence numbers. The kernel picks the latter
//! at random, so a user who passes messages between the two ends cannot make them agree.
//!
//! Addresses pass from a dead connection to a new one, so an end may use the rings only if its
//! socket is still connected after it has heard the other.
//!
//! The request's tag proves nothing, since it can be replayed. It spares the listener from making a
//! queue pair for a caller that has never seen a request.

use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::protocol::key::Key;

/// It is no version of librdmacm's greeting, so other listeners refuse it.
const MAGIC: [u8; 3] = *b"rsk";
/// Ends that say `1` or `2` do not check that their socket is still connected.
const OPEN: u8 = b'3';
const KEYED: u8 = b'4';
const REFUSAL: u8 = b'!';

const REQUEST: &[u8] = b"rsocket 2 request\0";
const REPLY: &[u8] = b"rsocket 2 reply\0";
const PROOF: &[u8] = b"rsocket 2 proof\0";

pub type Greeting = [u8; 40];
pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

/// Why two ends do not take each other for the ends of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Distrust {
    #[error("the caller named another connection")]
    OtherConnection,
    #[error("the peer's key is not the one in RSOCKET_KEY_FILE")]
    WrongKey,
    #[error("the peer has no RSOCKET_KEY_FILE, and this end has")]
    PeerLacksKey,
    #[error("the peer has RSOCKET_KEY_FILE, and this end has not")]
    WeLackKey,
    #[error("the peer did not meet our challenge, so what it sent was a replay or a forgery")]
    Unproved,
    #[error("the peer took our answer to its challenge for a replay or a forgery")]
    Disbelieved,
    #[error("the peer's introduction is of another release")]
    OtherRelease,
}

impl Distrust {
    /// What the peer is told, and the same cause as it sees it.
    const CAUSES: [(u8, Self, Self); 5] = [
        (1, Self::WrongKey, Self::WrongKey),
        (2, Self::PeerLacksKey, Self::WeLackKey),
        (3, Self::WeLackKey, Self::PeerLacksKey),
        (4, Self::Unproved, Self::Disbelieved),
        (5, Self::OtherRelease, Self::OtherRelease),
    ];

    /// The private data with which to reject the peer.
    pub fn to_refusal(self) -> Vec<u8> {
        let cause = Self::CAUSES.iter().find(|&&(_, ours, _)| ours == self);
        cause.map_or(Vec::new(), |&(code, ..)| {
            [&MAGIC[..], &[REFUSAL, code]].concat()
        })
    }

    /// Anybody can send one, so it is good only for the log.
    pub fn from_refusal(private_data: &[u8]) -> Option<Self> {
        let &[REFUSAL, heard, ..] = private_data.strip_prefix(&MAGIC)? else {
            return None;
        };
        let cause = Self::CAUSES.iter().find(|&&(code, ..)| code == heard);
        Some(cause.map_or(Self::OtherRelease, |&(.., theirs)| theirs))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Heading {
    magic: [u8; 3],
    kind: u8,
    /// The caller's first.
    ports: [U16; 2],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct KeyedRequest {
    heading: Heading,
    /// The rest is a first window, which is empty beside TCP.
    greeting: [u8; 24],
    nonce: Nonce,
    tag: [u8; 8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct KeyedReply {
    greeting: Greeting,
    nonce: Nonce,
    tag: [u8; 32],
}

const _: () = assert!(size_of::<KeyedRequest>() == 56 && size_of::<KeyedReply>() == 88);

/// A queue pair's number, and the sequence number of the first packet that it sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    pub number: u32,
    pub sequence: u32,
}

/// One TCP connection, as both of its ends describe it.
#[derive(Clone, Copy, Debug)]
pub struct Introduction<'key> {
    /// The end that accepted it.
    pub caller: SocketAddr,
    pub listener: SocketAddr,
    pub key: Option<&'key Key>,
}

/// A request with a key, which its reply and its proof must match.
pub struct Challenge<'key> {
    key: &'key Key,
    addresses: Vec<u8>,
    request: KeyedRequest,
}

impl<'key> Introduction<'key> {
    fn heading(&self) -> Heading {
        Heading {
            magic: MAGIC,
            kind: if self.key.is_some() { KEYED } else { OPEN },
            ports: [self.caller, self.listener].map(|end| end.port().into()),
        }
    }

    fn challenge(&self, key: &'key Key, request: KeyedRequest) -> Challenge<'key> {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Challenge {
            key,
            addresses: [self.caller, self.listener].map(octets).concat(),
            request,
        }
    }

    /// The caller's private data.
    pub fn request(&self, greeting: &Greeting, nonce: Nonce) -> (Vec<u8>, Option<Challenge<'key>>) {
        let heading = self.heading();
        let Some(key) = self.key else {
            return ([heading.as_bytes(), greeting].concat(), None);
        };
        let request = KeyedRequest {
            heading,
            greeting: std::array::from_fn(|index| greeting[index]),
            nonce,
            tag: [0; 8],
        };
        let mut challenge = self.challenge(key, request);
        let tag = key.sign(&[&challenge.before_request_tag()]);
        challenge.request.tag.copy_from_slice(&tag[..8]);
        (challenge.request.as_bytes().to_vec(), Some(challenge))
    }

    /// Gives the caller's greeting.
    pub fn hear(&self, request: &[u8]) -> Result<(Vec<u8>, Option<Challenge<'key>>), Distrust> {
        let (heading, greeting) = Heading::read_from_prefix(request)
            .ok()
            .filter(|(heard, _)| (heard.magic, heard.ports) == (MAGIC, self.heading().ports))
            .ok_or(Distrust::OtherConnection)?;
        let key = match (heading.kind, self.key) {
            (OPEN, None) => return Ok((greeting.to_vec(), None)),
            (KEYED, Some(key)) => key,
            (OPEN, Some(_)) => return Err(Distrust::PeerLacksKey),
            (KEYED, None) => return Err(Distrust::WeLackKey),
            _ => return Err(Distrust::OtherRelease),
        };
        let (request, _) =
            KeyedRequest::read_from_prefix(request).map_err(|_| Distrust::WrongKey)?;
        let challenge = self.challenge(key, request);
        if !key.verifies(&[&challenge.before_request_tag()], &request.tag) {
            return Err(Distrust::WrongKey);
        }
        Ok(([&request.greeting[..], &[0; 16]].concat(), Some(challenge)))
    }
}

/// What the listener must still be shown.
pub struct Expected<'key> {
    key: &'key Key,
    transcript: Vec<u8>,
}

impl Expected<'_> {
    pub fn check(&self, proof: &Proof) -> Result<(), Distrust> {
        let is_right = self.key.verifies(&[PROOF, &self.transcript], proof);
        is_right.then_some(()).ok_or(Distrust::Unproved)
    }
}

impl<'key> Challenge<'key> {
    fn before_request_tag(&self) -> Vec<u8> {
        let signed = &self.request.as_bytes()[..std::mem::offset_of!(KeyedRequest, tag)];
        [REQUEST, &self.addresses, signed].concat()
    }

    /// Every part has a fixed length.
    fn transcript(&self, sides: [Side; 2], greeting: &Greeting, nonce: &Nonce) -> Vec<u8> {
        let numbers = sides.map(|side| [side.number, side.sequence].map(u32::to_be_bytes));
        let request = self.request.as_bytes();
        [
            &self.addresses,
            request,
            numbers.as_bytes(),
            greeting,
            nonce,
        ]
        .concat()
    }

    /// The listener's private data. `sides` has the caller's first.
    pub fn reply(
        &self,
        sides: [Side; 2],
        greeting: Greeting,
        nonce: Nonce,
    ) -> (Vec<u8>, Expected<'key>) {
        let (key, transcript) = (self.key, self.transcript(sides, &greeting, &nonce));
        let reply = KeyedReply {
            greeting,
            nonce,
            tag: key.sign(&[REPLY, &transcript]),
        };
        (reply.as_bytes().to_vec(), Expected { key, transcript })
    }

    /// The caller's proof, which only a listener that has given its own may have.
    pub fn prove(&self, sides: [Side; 2], reply: &[u8]) -> Result<Proof, Distrust> {
        let (reply, _) = KeyedReply::read_from_prefix(reply).map_err(|_| Distrust::Unproved)?;
        let transcript = self.transcript(sides, &reply.greeting, &reply.nonce);
        if !self.key.verifies(&[REPLY, &transcript], &reply.tag) {
            return Err(Distrust::Unproved);
        }
        Ok(self.key.sign(&[PROOF, &transcript]))
    }
}
