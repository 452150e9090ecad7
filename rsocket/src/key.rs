//! The shared key of `RSOCKET_KEY_FILE`.
//!
//! A file of UTF-8 text is its characters without ASCII white space or a byte-order mark, so that an
//! editor or a change of line ends does not alter the key. So is ASCII text that has been saved as
//! UTF-16 with such a mark. Any other file is its bytes. Users keep these files, so that rule can
//! never change.

use std::fmt;
use std::path::{Path, PathBuf};

use hmac::{Hmac, KeyInit, Mac};
use rsocket_verbs::Descriptor;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use sha2::Sha256;

/// Whoever hears one handshake can test guesses at leisure, so a password will not do.
const SHORTEST: usize = 32;
const LONGEST_FILE: usize = 4096;

#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the key file {path:?} {flaw}")]
pub struct KeyFileError {
    path: PathBuf,
    flaw: Flaw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] Errno),
    #[error("is not a regular file")]
    NotRegular,
    #[error("is open to other users, with mode {0:04o}; use chmod 600")]
    Exposed(u32),
    #[error("belongs to user {owner}, and not to user {us} or root")]
    Foreign { owner: u32, us: u32 },
    #[error("holds {0} bytes of key, and needs {SHORTEST}; make one with `rsocket keygen`")]
    Short(usize),
    #[error("holds nothing but zeros; make one with `rsocket keygen`")]
    Blank,
    #[error("is longer than {LONGEST_FILE} bytes")]
    Long,
}

impl Key {
    pub fn load(path: &Path) -> Result<Self, KeyFileError> {
        let key = read_private(path).and_then(|contents| Self::parse(&contents));
        key.map_err(|flaw| KeyFileError {
            path: path.to_owned(),
            flaw,
        })
    }

    /// Takes the contents of a key file.
    pub fn parse(contents: &[u8]) -> Result<Self, Flaw> {
        if contents.len() > LONGEST_FILE {
            return Err(Flaw::Long);
        }
        let narrowed = from_utf16(contents);
        let contents = narrowed.as_deref().unwrap_or(contents);
        let text = str::from_utf8(contents).map(|text| {
            text.replace(
                |letter: char| letter.is_ascii_whitespace() || letter == '\u{feff}',
                "",
            )
        });
        let secret = text.as_ref().map_or(contents, String::as_bytes);
        match Hmac::new_from_slice(secret) {
            Ok(mac) if secret.len() >= SHORTEST => {
                let is_blank = secret.iter().all(|&byte| byte == 0);
                (!is_blank).then_some(Self(mac)).ok_or(Flaw::Blank)
            }
            _ => Err(Flaw::Short(secret.len())),
        }
    }

    /// HMAC-SHA-256 of the parts, joined.
    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.over(parts).finalize().into_bytes().into()
    }

    /// Whether `tag` is the start of what [`Self::sign`] gives. It takes constant time.
    pub fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        self.over(parts).verify_truncated_left(tag).is_ok()
    }

    fn over(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        parts.iter().fold(self.0.clone(), Mac::chain_update)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}

fn from_utf16(contents: &[u8]) -> Option<Vec<u8>> {
    let ([mark, units @ ..], []) = contents.as_chunks::<2>() else {
        return None;
    };
    let decode = match mark {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return None,
    };
    let letter = |&unit| u8::try_from(decode(unit)).ok().filter(u8::is_ascii);
    units.iter().map(letter).collect()
}

/// The checks are made on the open file, so that nothing can be put in its place after them.
fn read_private(path: &Path) -> Result<Vec<u8>, Flaw> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    let (status, us) = (rustix::fs::fstat(&file)?, rustix::process::geteuid());
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
        return Err(Flaw::NotRegular);
    }
    let (owner, us) = (status.st_uid, us.as_raw());
    // An access list shows in the group's bits.
    if status.st_mode & 0o077 != 0 && !is_listed_alone(&file, us) {
        return Err(Flaw::Exposed(status.st_mode & 0o7777));
    }
    if owner != us && owner != 0 {
        return Err(Flaw::Foreign { owner, us });
    }
    let (mut contents, mut len) = (vec![0; LONGEST_FILE + 1], 0);
    while len < contents.len() {
        match rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut contents[len..]))? {
            0 => break,
            more => len += more,
        }
    }
    contents.truncate(len);
    Ok(contents)
}

/// Whether an access list admits nobody but the owner and `user`, as on a systemd credential.
fn is_listed_alone(file: &Descriptor, user: u32) -> bool {
    const OWNER: u8 = 0x01;
    const NAMED_USER: u8 = 0x02;
    const MASK: u8 = 0x10;
    // A version, then entries of a tag, rights and an id, all little-endian.
    let mut list = [0u8; 256];
    let Ok(len @ 12..) = rustix::fs::fgetxattr(file, c"system.posix_acl_access", &mut list) else {
        return false;
    };
    let mut entries = list[4..len].as_chunks::<8>().0.iter();
    entries.all(|&[tag, _, rights, _, id @ ..]| {
        let is_us = tag == NAMED_USER && id == user.to_le_bytes();
        rights == 0 || is_us || tag == OWNER || tag == MASK
    })
}
