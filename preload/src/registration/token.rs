//! The `data` field of the library's own entries in the program's epoll sets, which a wait must tell
//! from the program's.

use rsocket_core::engine::wait::epoll_tag;

const SLOT_BITS: u32 = epoll_tag::VALUE_BITS - 2;
pub const MAX_SLOT: usize = (1 << SLOT_BITS) - 1;

/// Which of our entries an event is for. The number is the slot of one of the set's adopted members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Socket(usize),
    /// The fd by which that socket's peer wakes us.
    Doorbell(usize),
    /// The eventfd by which this process wakes the set's sleepers.
    Waker,
}

impl Token {
    /// Picks the process's secret for tokens now, so that parent and child recognise each other's.
    pub fn prepare_to_fork() {
        Self::Waker.encode();
    }

    pub fn encode(self) -> u64 {
        let (kind, slot) = match self {
            Self::Socket(slot) => (0, slot),
            Self::Doorbell(slot) => (1, slot),
            Self::Waker => (2, 0),
        };
        epoll_tag::encode(kind << SLOT_BITS | slot)
    }

    /// `None` for the program's own data.
    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = epoll_tag::decode(data)?;
        let slot = value & MAX_SLOT;
        Some(match value >> SLOT_BITS {
            0 => Self::Socket(slot),
            1 => Self::Doorbell(slot),
            _ => Self::Waker,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_back_and_the_programs_data_is_not_taken_for_one() {
        for token in [Token::Socket(0), Token::Doorbell(MAX_SLOT), Token::Waker] {
            assert_eq!(Token::decode(token.encode()), Some(token));
        }
        let pointer = std::ptr::from_ref(&MAX_SLOT).addr() as u64;
        for data in [0, 7, pointer, u64::MAX, 1 << 63] {
            assert_eq!(Token::decode(data), None);
        }
    }
}
