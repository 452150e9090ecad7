//! The `data` of our own kernel registrations, which a wait must tell from the program's.

use rsocket_core::engine::wait::cookie;

const KEY_BITS: u32 = cookie::VALUE_BITS - 2;
pub const MAX_KEY: usize = (1 << KEY_BITS) - 1;

/// The keys are those of a set's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Socket(usize),
    Doorbell(usize),
    /// The side of an inner set.
    Inner(usize),
    Waker,
    /// A beacon or a relay, which the kernel reports for as long as it is ready.
    Level,
}

impl Token {
    /// Both processes must know each other's tokens for what they are.
    pub fn prepare_to_fork() {
        Self::Waker.encode();
    }

    pub fn encode(self) -> u64 {
        let (kind, key) = match self {
            Self::Socket(key) => (0, key),
            Self::Doorbell(key) => (1, key),
            Self::Inner(key) => (2, key),
            Self::Waker => (3, 0),
            Self::Level => (3, 1),
        };
        cookie::mark(kind << KEY_BITS | key)
    }

    /// `None` for the program's own data.
    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = cookie::unmark(data)?;
        let key = value & MAX_KEY;
        Some(match value >> KEY_BITS {
            0 => Self::Socket(key),
            1 => Self::Doorbell(key),
            2 => Self::Inner(key),
            _ if key == 0 => Self::Waker,
            _ => Self::Level,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_back_and_the_programs_data_is_not_taken_for_one() {
        for token in [
            Token::Socket(0),
            Token::Doorbell(MAX_KEY),
            Token::Inner(1),
            Token::Waker,
            Token::Level,
        ] {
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
