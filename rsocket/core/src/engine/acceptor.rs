//! Answers a listener's callers in the native dialect.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rsocket_cm::{Event, Id, Permit};
use rsocket_sys::clock::{MILLISECOND, Nanos};

use super::{Error, Handshake, IdOptions, Plan, Step, Stream};
use crate::protocol::Dialect;

/// After a failure whose cause may last, as a lack of descriptors does.
const PAUSE: Nanos = 20 * MILLISECOND;

/// Each connection in a listener's backlog holds its rings already.
pub const LONGEST_BACKLOG: usize = 128;
/// Callers beyond the backlog wait in the connection manager's, where they cost little.
const WAITING_CALLERS: u32 = 4096;

/// Whether a listener should pause after turning a caller away, as for a lack of descriptors. A
/// pause for each caller's own fault would let a flood of them starve the rest.
fn may_last(cause: &rsocket_cm::Error) -> bool {
    use rsocket_cm::Error::{Handshake, Stranger, Version};
    !matches!(cause, Handshake(_) | Stranger { .. } | Version { .. })
}

pub struct Acceptor {
    /// `None` after its device has gone, until [`Self::listen_again`].
    pub id: Option<Id>,
    address: Option<SocketAddr>,
    permit: Option<Permit>,
    limit: usize,
    pub shaking: VecDeque<Box<Handshake>>,
}

/// What came of one turn: the new streams, and why any caller was turned away.
#[derive(Default)]
pub struct Turn {
    pub arrivals: Vec<Result<Box<Stream>, Error>>,
    /// When to take the next, even if nothing that is watched has news.
    pub next_in: Option<Nanos>,
}

impl Acceptor {
    /// Starts `id` listening.
    pub fn new(mut id: Id) -> rsocket_cm::Result<Self> {
        let permit = id.permit();
        id.listen(WAITING_CALLERS)?;
        Ok(Self {
            permit,
            address: id.local_address(),
            id: Some(id),
            limit: 1,
            shaking: VecDeque::new(),
        })
    }

    pub fn set_limit(&mut self, backlog: u32) {
        self.limit = (backlog as usize + 1).min(LONGEST_BACKLOG);
    }

    /// `ready` counts the streams that nobody has accepted yet.
    pub fn is_full(&self, ready: usize) -> bool {
        self.shaking.len() + ready >= self.limit
    }

    pub fn listen_again(&mut self, options: IdOptions) -> rsocket_cm::Result<()> {
        let mut id = options.id_with(self.address, self.permit.as_ref())?;
        id.listen(WAITING_CALLERS)?;
        self.id = Some(id);
        Ok(())
    }

    /// Passes `watch` each id whose news calls for another turn.
    pub fn advance(
        &mut self,
        ready: usize,
        options: IdOptions,
        plan: Plan,
        mut watch: impl FnMut(&Id),
    ) -> Turn {
        let mut turn = self.take_requests(ready, options, plan);
        if let Some(id) = self
            .id
            .as_ref()
            .filter(|_| turn.next_in.is_none() && !self.is_full(ready))
        {
            watch(id);
        }
        for handshake in std::mem::take(&mut self.shaking) {
            match handshake.advance() {
                Ok(Step::Waiting(handshake)) => {
                    watch(handshake.id());
                    self.shaking.push_back(handshake);
                }
                Ok(Step::Done(stream)) => turn.arrivals.push(Ok(stream)),
                Err(error) => {
                    turn.arrivals.push(Err(error));
                    turn.next_in = Some(0);
                }
            }
        }
        turn
    }

    fn take_requests(&mut self, ready: usize, options: IdOptions, plan: Plan) -> Turn {
        let mut turn = Turn::default();
        for _ in 0..self.limit {
            let may_take = !self.is_full(ready) && turn.next_in.is_none();
            match self
                .id
                .as_mut()
                .filter(|_| may_take)
                .and_then(Id::next_event)
            {
                None => break,
                Some(Event::ConnectRequest {
                    id, private_data, ..
                }) => match answer(*id, &private_data, options, plan) {
                    Ok(handshake) => self.shaking.push_back(handshake),
                    Err(error) => turn.arrivals.push(Err(error)),
                },
                Some(Event::TurnedAway(error)) => {
                    turn.next_in = may_last(&error).then_some(PAUSE);
                    turn.arrivals.push(Err(error.into()));
                }
                // Its device has gone, or the kernel refuses it. Another id may fare better.
                Some(_) => (self.id, turn.next_in) = (None, Some(PAUSE)),
            }
        }
        turn
    }
}

fn answer(
    mut id: Id,
    greeting: &[u8],
    options: IdOptions,
    plan: Plan,
) -> Result<Box<Handshake>, Error> {
    // An option may have been set after `listen`.
    options.update(&mut id)?;
    Handshake::accept(id, greeting, Dialect::Native, plan)
}
