//! The key that two hosts share, with which each end signs the other's [challenge](super::auth).

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::secret::{Secret, wipe_after};

/// An HMAC key. `config::key_file` makes one, after checking that it is long enough.
pub struct Key(pub(crate) Secret);

impl Key {
    /// HMAC-SHA-256 of the parts, joined.
    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        wipe_after(|| self.hmac(parts).finalize().into_bytes().into())
    }

    /// Whether `tag` is the start of what [`Self::sign`] gives. The comparison takes constant time.
    pub fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        wipe_after(|| self.hmac(parts).verify_truncated_left(tag).is_ok())
    }

    /// An HMAC that has been fed `parts`. Its state is as secret as the key, so it is never kept.
    fn hmac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, Mac::chain_update)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}
