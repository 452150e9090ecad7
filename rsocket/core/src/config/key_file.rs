//! Reads and generates the file that `RSOCKET_KEY_FILE` names, which holds the [`Key`] that hosts share.
//!
//! A file of UTF-8 text is its characters without ASCII white space or a byte-order mark, so that an editor
//! or a change of line ends does not alter the key. So is ASCII text that has been saved as UTF-16 with
//! such a mark. Any other file is its bytes. Users keep these files, so that rule can never change.

use std::path::{Path, PathBuf};

use rsocket_sys::Descriptor;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::protocol::key::Key;
use crate::protocol::secret::{Secret, wipe_after};

/// The fewest bytes in a key. An eavesdropper can test guesses offline, so a password will not do.
const SHORTEST: usize = 32;
const LONGEST_FILE: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the key file {path:?} {flaw}")]
pub struct KeyFileError {
    path: PathBuf,
    flaw: Flaw,
}

/// What is wrong with a key file. Each text follows the path in a sentence.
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

pub fn load(path: &Path) -> Result<Key, KeyFileError> {
    let key = read_private(path).and_then(|contents| parse(&contents));
    let path = path.to_owned();
    key.map_err(|flaw| KeyFileError { path, flaw })
}

/// The key in the contents of a key file.
pub fn parse(contents: &[u8]) -> Result<Key, Flaw> {
    if contents.len() > LONGEST_FILE {
        return Err(Flaw::Long);
    }
    wipe_after(|| {
        let narrowed = from_utf16(contents)?;
        let secret = without_spaces(narrowed.as_deref().unwrap_or(contents))?;
        match secret.len() {
            len @ ..SHORTEST => Err(Flaw::Short(len)),
            _ if secret.iter().all(|&byte| byte == 0) => Err(Flaw::Blank),
            _ => Ok(Key(secret)),
        }
    })
}

/// The contents of a new key file: a line of hexadecimal digits.
pub fn generate() -> Result<Secret, Errno> {
    let mut text = Secret::zeroed(2 * SHORTEST + 1)?;
    // The kernel fills a request this small whole.
    getrandom(&mut *text, GetRandomFlags::empty())?;
    wipe_after(|| {
        for byte in text.iter_mut() {
            *byte = b"0123456789abcdef"[usize::from(*byte % 16)];
        }
    });
    text[2 * SHORTEST] = b'\n';
    Ok(text)
}

/// The ASCII in a UTF-16 file with a byte-order mark, or `None` for any other file.
fn from_utf16(contents: &[u8]) -> Result<Option<Secret>, Errno> {
    let (decode, units): (fn(_) -> _, _) = match contents.as_chunks::<2>() {
        ([[0xff, 0xfe], units @ ..], []) => (u16::from_le_bytes, units),
        ([[0xfe, 0xff], units @ ..], []) => (u16::from_be_bytes, units),
        _ => return Ok(None),
    };
    let mut narrowed = Secret::zeroed(units.len())?;
    for (letter, &unit) in narrowed.iter_mut().zip(units) {
        match decode(unit) {
            ascii @ ..0x80 => *letter = ascii as u8,
            _ => return Ok(None),
        }
    }
    Ok(Some(narrowed))
}

/// Strips white space and byte-order marks from UTF-8 text, and copies anything else as it is.
fn without_spaces(contents: &[u8]) -> Result<Secret, Errno> {
    let mut secret = Secret::zeroed(contents.len())?;
    let Ok(text) = str::from_utf8(contents) else {
        secret.copy_from_slice(contents);
        return Ok(secret);
    };
    let mut len = 0;
    for word in text.split(|letter: char| letter.is_ascii_whitespace() || letter == '\u{feff}') {
        secret[len..][..word.len()].copy_from_slice(word.as_bytes());
        len += word.len();
    }
    secret.truncate(len);
    Ok(secret)
}

/// Reads a file that only this user or root can reach. The checks are made on the open file, so that
/// nothing can be put in its place after them.
fn read_private(path: &Path) -> Result<Secret, Flaw> {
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
    let (mut contents, mut len) = (Secret::zeroed(LONGEST_FILE + 1)?, 0);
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
