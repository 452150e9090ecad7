//! The steps of a handshake with a key that need the queue pair.

use rsocket_cm::Id;
use rsocket_verbs::{CompletionKind, Failure};
use rustix::rand::{GetRandomFlags, getrandom};

use super::control::Control;
use super::resources::Resources;
use super::{Error, Fault};
use crate::protocol::introduction::{Distrust, Expected, Nonce, Proof, Side};
use crate::protocol::{Hello, Message, Transport};

pub fn nonce() -> Result<Nonce, Error> {
    let mut nonce = Nonce::default();
    // So few bytes come whole. Early in a boot it fails, where it would keep the caller waiting.
    getrandom(&mut nonce, GetRandomFlags::NONBLOCK)
        .map_err(rsocket_verbs::Error::from_call("getrandom"))?;
    Ok(nonce)
}

impl Resources {
    /// Our queue pair, and then the peer's.
    pub fn sides(&self, id: &Id) -> Result<[Side; 2], Error> {
        let pairing = id.pairing()?;
        let sides = [
            (self.poster.pair.number(), pairing.own_sequence),
            (pairing.peer_number, pairing.peer_sequence),
        ];
        Ok(sides.map(|(number, sequence)| Side { number, sequence }))
    }

    pub fn send_proof(&mut self, peer: &Hello, proof: &Proof) -> Result<(), Error> {
        let to = Control::proof_at(peer.words());
        let sent = self.poster.write(to, proof, Some(Message::KeepAlive));
        sent.map_err(|_| Fault::from(Failure::Flushed).into())
    }

    /// Returns false if the caller has sent nothing yet. Its first message must be its proof, and
    /// none is acted on before that.
    pub fn take_proof(&mut self, expected: &Expected<'_>) -> Result<bool, Error> {
        let Some(completion) = self.queue.poll() else {
            return Ok(false);
        };
        let CompletionKind::WriteArrived { .. } = completion.outcome.map_err(Fault::from)? else {
            return Err(Distrust::Unproved.into());
        };
        expected.check(&self.poster.control.proof())?;
        let posted = self.poster.pair.post_empty_receives(1);
        posted.map_err(Fault::from)?;
        Ok(true)
    }
}
