//! How the two ends of a TCP connection between hosts authenticate an RDMA connection as their own.
//!
//! The end that accepted the TCP connection is the RDMA *caller*, and the other the *listener*. The
//! request names the two TCP ports. With a shared key, each end then signs the other's fresh nonce.
//! All but the proof travel as the connection manager's private data:
//!
//! | message | bytes |
//! |---|---|
//! | request | `rsk3`, the ports, the hello |
//! | request, with a key | `rsk4`, the ports, 24 of the hello, a nonce of 16, a tag of 8 |
//! | reply, with a key | the hello, a nonce of 16, a tag of 32 |
//! | proof: the caller's first write | a tag of 32 |
//! | refusal | `rsk!`, a cause |
//!
//! A tag is an HMAC over its own label, both TCP addresses, and all earlier messages. The last two
//! tags also cover both queue pair numbers and both first sequence numbers. The kernel picks the
//! latter at random, so a user who relays messages between the two ends cannot make them agree.
//!
//! A new TCP connection can reuse a dead one's addresses, so an end may use the rings only if its
//! socket is still connected after the other end's message has arrived.
//!
//! The request's tag proves nothing, since it can be replayed. It only spares the listener from
//! making a queue pair for a caller that has never seen a request.

use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::key::Key;

/// Starts every request and refusal. No version of librdmacm's hello starts so, so its listeners
/// refuse ours.
const MAGIC: [u8; 3] = *b"rsk";
/// The kinds of message. Kinds `1` and `2` are of releases that did not check that their socket was
/// still connected, and are refused.
const OPEN: u8 = b'3';
const KEYED: u8 = b'4';
const REFUSAL: u8 = b'!';

/// Labels that keep one message's tag from serving as another's.
const REQUEST: &[u8] = b"rsocket 2 request\0";
const REPLY: &[u8] = b"rsocket 2 reply\0";
const PROOF: &[u8] = b"rsocket 2 proof\0";

pub type EncodedHello = [u8; 40];
pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

/// Why the two ends did not authenticate each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    #[error("the caller named another connection")]
    OtherConnection,
    #[error("the peer's key is not the one in RSOCKET_KEY_FILE")]
    WrongKey,
    #[error("the peer has no RSOCKET_KEY_FILE, and this end has")]
    PeerLacksKey,
    #[error("the peer has RSOCKET_KEY_FILE, and this end has not")]
    WeLackKey,
    #[error("the peer did not meet our challenge, so what it sent was a replay or a forgery")]
    BadProof,
    #[error("the peer took our answer to its challenge for a replay or a forgery")]
    ProofRejected,
    #[error("the peer's introduction is of another release")]
    OtherRelease,
}

impl AuthError {
    /// Each refusal's code, the error at the end that refuses, and the error at its peer.
    const CAUSES: [(u8, Self, Self); 5] = [
        (1, Self::WrongKey, Self::WrongKey),
        (2, Self::PeerLacksKey, Self::WeLackKey),
        (3, Self::WeLackKey, Self::PeerLacksKey),
        (4, Self::BadProof, Self::ProofRejected),
        (5, Self::OtherRelease, Self::OtherRelease),
    ];

    /// The private data with which to reject the peer.
    pub fn to_refusal(self) -> Vec<u8> {
        let cause = Self::CAUSES.iter().find(|&&(_, ours, _)| ours == self);
        cause.map_or(Vec::new(), |&(code, ..)| {
            [&MAGIC[..], &[REFUSAL, code]].concat()
        })
    }

    /// The error that a refusal reports. Refusals are not authenticated, so use it only for the log.
    pub fn from_refusal(private_data: &[u8]) -> Option<Self> {
        let &[REFUSAL, received, ..] = private_data.strip_prefix(&MAGIC)? else {
            return None;
        };
        let cause = Self::CAUSES.iter().find(|&&(code, ..)| code == received);
        Some(cause.map_or(Self::OtherRelease, |&(.., theirs)| theirs))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RequestHeader {
    magic: [u8; 3],
    kind: u8,
    /// The caller's TCP port, then the listener's.
    ports: [U16; 2],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct KeyedRequest {
    header: RequestHeader,
    /// The start of the hello. The rest is its first window, which is empty beside TCP.
    hello: [u8; 24],
    nonce: Nonce,
    tag: [u8; 8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct KeyedReply {
    hello: EncodedHello,
    nonce: Nonce,
    tag: [u8; 32],
}

const _: () = assert!(size_of::<KeyedRequest>() == 56 && size_of::<KeyedReply>() == 88);

/// A queue pair's number, and the sequence number of the first packet that it sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePairId {
    pub number: u32,
    pub sequence: u32,
}

/// What both ends know beforehand: the addresses of their TCP connection, and perhaps a key.
#[derive(Clone, Copy, Debug)]
pub struct AuthContext<'key> {
    /// The end that accepted the TCP connection.
    pub caller: SocketAddr,
    pub listener: SocketAddr,
    pub key: Option<&'key Key>,
}

/// A keyed request, which the reply and the proof must match.
pub struct Challenge<'key> {
    key: &'key Key,
    addresses: Vec<u8>,
    request: KeyedRequest,
}

impl<'key> AuthContext<'key> {
    fn header(&self) -> RequestHeader {
        RequestHeader {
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

    /// Makes the caller's request, and with a key the challenge that will check the reply.
    pub fn request(
        &self,
        hello: &EncodedHello,
        nonce: Nonce,
    ) -> (Vec<u8>, Option<Challenge<'key>>) {
        let header = self.header();
        let Some(key) = self.key else {
            return ([header.as_bytes(), hello].concat(), None);
        };
        let request = KeyedRequest {
            header,
            hello: std::array::from_fn(|index| hello[index]),
            nonce,
            tag: [0; 8],
        };
        let mut challenge = self.challenge(key, request);
        let tag = key.sign(&[&challenge.before_request_tag()]);
        challenge.request.tag.copy_from_slice(&tag[..8]);
        (challenge.request.as_bytes().to_vec(), Some(challenge))
    }

    /// Checks a request at the listener. Returns the caller's hello, and with a key the challenge to
    /// reply to.
    pub fn verify_request(
        &self,
        request: &[u8],
    ) -> Result<(Vec<u8>, Option<Challenge<'key>>), AuthError> {
        let Ok((header, hello)) = RequestHeader::read_from_prefix(request) else {
            return Err(AuthError::OtherConnection);
        };
        if (header.magic, header.ports) != (MAGIC, self.header().ports) {
            return Err(AuthError::OtherConnection);
        }
        let key = match (header.kind, self.key) {
            (OPEN, None) => return Ok((hello.to_vec(), None)),
            (KEYED, Some(key)) => key,
            (OPEN, Some(_)) => return Err(AuthError::PeerLacksKey),
            (KEYED, None) => return Err(AuthError::WeLackKey),
            _ => return Err(AuthError::OtherRelease),
        };
        let (request, _) =
            KeyedRequest::read_from_prefix(request).map_err(|_| AuthError::WrongKey)?;
        let challenge = self.challenge(key, request);
        if !key.verifies(&[&challenge.before_request_tag()], &request.tag) {
            return Err(AuthError::WrongKey);
        }
        Ok(([&request.hello[..], &[0; 16]].concat(), Some(challenge)))
    }
}

/// Checks the caller's proof at the listener.
pub struct ProofVerifier<'key> {
    key: &'key Key,
    transcript: Vec<u8>,
}

impl ProofVerifier<'_> {
    pub fn check(&self, proof: &Proof) -> Result<(), AuthError> {
        let is_right = self.key.verifies(&[PROOF, &self.transcript], proof);
        is_right.then_some(()).ok_or(AuthError::BadProof)
    }
}

impl<'key> Challenge<'key> {
    fn before_request_tag(&self) -> Vec<u8> {
        let signed = &self.request.as_bytes()[..std::mem::offset_of!(KeyedRequest, tag)];
        [REQUEST, &self.addresses, signed].concat()
    }

    /// The bytes that the reply and the proof sign. Every part has a fixed length, so none needs a
    /// delimiter.
    fn transcript(&self, pairs: [QueuePairId; 2], hello: &EncodedHello, nonce: &Nonce) -> Vec<u8> {
        let numbers = pairs.map(|pair| [pair.number, pair.sequence].map(u32::to_be_bytes));
        let (addresses, request) = (&self.addresses[..], self.request.as_bytes());
        [addresses, request, numbers.as_bytes(), hello, nonce].concat()
    }

    /// Makes the listener's reply. `pairs` has the caller's first.
    pub fn reply(
        &self,
        pairs: [QueuePairId; 2],
        hello: EncodedHello,
        nonce: Nonce,
    ) -> (Vec<u8>, ProofVerifier<'key>) {
        let (key, transcript) = (self.key, self.transcript(pairs, &hello, &nonce));
        let reply = KeyedReply {
            hello,
            nonce,
            tag: key.sign(&[REPLY, &transcript]),
        };
        (reply.as_bytes().to_vec(), ProofVerifier { key, transcript })
    }

    /// Checks the listener's reply, and only if that is signed correctly makes the caller's proof.
    pub fn prove(&self, pairs: [QueuePairId; 2], reply: &[u8]) -> Result<Proof, AuthError> {
        let (reply, _) = KeyedReply::read_from_prefix(reply).map_err(|_| AuthError::BadProof)?;
        let transcript = self.transcript(pairs, &reply.hello, &reply.nonce);
        if !self.key.verifies(&[REPLY, &transcript], &reply.tag) {
            return Err(AuthError::BadProof);
        }
        Ok(self.key.sign(&[PROOF, &transcript]))
    }
}
