//! The `data` of our own kernel registrations, which a wait must tell from the program's.

use rsocket_core::engine::wait::epoll_tag;

const KEY_BITS: u32 = epoll_tag::VALUE_BITS - 2;
pub const MAX_KEY: usize = (1 << KEY_BITS) - 1;

/// Which of our entries an event is for. A key names one of the set's adopted members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Socket(usize),
    Doorbell(usize),
    Waker,
}

impl Token {
    /// Picks the process's secret for tokens now, so that parent and child recognise each other's.
    pub fn prepare_to_fork() {
        Self::Waker.encode();
    }

    pub fn encode(self) -> u64 {
        let (kind, key) = match self {
            Self::Socket(key) => (0, key),
            Self::Doorbell(key) => (1, key),
            Self::Waker => (2, 0),
        };
        epoll_tag::encode(kind << KEY_BITS | key)
    }

    /// `None` for the program's own data.
    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = epoll_tag::decode(data)?;
        let key = value & MAX_KEY;
        Some(match value >> KEY_BITS {
            0 => Self::Socket(key),
            1 => Self::Doorbell(key),
            _ => Self::Waker,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_back_and_the_programs_data_is_not_taken_for_one() {
        for token in [Token::Socket(0), Token::Doorbell(MAX_KEY), Token::Waker] {
            assert_eq!(Token::decode(token.encode()), Some(token));
        }
        let pointer = std::ptr::from_ref(&MAX_KEY).addr() as u64;
        assert!(
            [0, 7, pointer, u64::MAX, 1 << 63]
                .iter()
                .all(|&data| Token::decode(data).is_none())
        );
    }
}
