//! Key files. What one release reads from a file, every later one must.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use rsocket_core::config::key_file::{self, Flaw};
use rsocket_core::protocol::key::Key;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

const TEXT: &str = "0123456789abcdef0123456789abcdef";
/// HMAC-SHA-256 of `message` under [`TEXT`], by Python's `hmac`.
const TAG: &str = "ceb822ce5aae1ff09b7cf2085037ab77b4dc84502b3c4aa6266a665f7753b09a";

fn tag(key: &Key, parts: &[&[u8]]) -> String {
    key.sign(parts).map(|byte| format!("{byte:02x}")).concat()
}

struct Place(PathBuf);

impl Place {
    fn new(name: &str) -> Self {
        let name = format!("rsocket-key-{}-{name}", std::process::id());
        Self(std::env::temp_dir().join(name))
    }

    fn holding(name: &str, contents: &str, mode: u32) -> Self {
        let place = Self::new(name);
        fs::write(&place.0, contents).unwrap();
        fs::set_permissions(&place.0, Permissions::from_mode(mode)).unwrap();
        place
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn complaint(path: &Path) -> String {
    key_file::load(path).unwrap_err().to_string()
}

#[test]
fn a_text_key_is_the_same_however_an_editor_saves_it() {
    let (head, tail) = TEXT.split_at(20);
    for saved in [
        TEXT.to_owned(),
        format!("{TEXT}\n"),
        format!("\u{feff}{TEXT}\r\n\r\n"),
        format!("  {head}\r\n\t{tail} "),
    ] {
        let key = key_file::parse(saved.as_bytes()).unwrap();
        assert_eq!(tag(&key, &[b"mess", b"age"]), TAG, "{saved:?}");
    }
}

/// Test case 6 of RFC 4231.
#[test]
fn a_binary_key_is_its_bytes() {
    let message = b"Test Using Larger Than Block-Size Key - Hash Key First";
    let expected = "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54";
    let mut contents = vec![0xaa; 131];
    assert_eq!(
        tag(&key_file::parse(&contents).unwrap(), &[message]),
        expected
    );
    contents.push(b'\n');
    assert_ne!(
        tag(&key_file::parse(&contents).unwrap(), &[message]),
        expected
    );
}

#[test]
fn a_tag_verifies_only_if_it_is_right_and_not_empty() {
    let key = key_file::parse(TEXT.as_bytes()).unwrap();
    let mut tag = key.sign(&[b"message"]);
    assert!(key.verifies(&[b"message"], &tag) && key.verifies(&[b"message"], &tag[..8]));
    assert!(!key.verifies(&[b"massage"], &tag) && !key.verifies(&[b"message"], &[]));
    tag[31] ^= 1;
    assert!(!key.verifies(&[b"message"], &tag));
}

#[test]
fn a_short_key_is_refused_however_it_is_padded() {
    let padded = format!("{:64}", &TEXT[1..]);
    assert_eq!(
        key_file::parse(padded.as_bytes()).err(),
        Some(Flaw::Short(31))
    );
    assert_eq!(key_file::parse(b"").err(), Some(Flaw::Short(0)));
}

#[test]
fn a_file_of_zeros_is_no_key() {
    assert_eq!(key_file::parse(&[0; 32]).err(), Some(Flaw::Blank));
}

#[test]
fn an_access_list_may_name_us_and_nobody_else() {
    let us = rustix::process::geteuid().as_raw();
    for (named, group, is_private) in [(us, 0, true), (us + 1, 0, false), (us, 4, false)] {
        let file = Place::holding("listed", TEXT, 0o400);
        let mut list = vec![2, 0, 0, 0];
        // The owner, a named user, the group, the mask and the others.
        for (tag, rights, id) in [
            (1, 4, !0),
            (2, 4, named),
            (4, group, !0),
            (16, 4, !0),
            (32, 0, !0),
        ] {
            list.extend([tag, 0, rights, 0].into_iter().chain(id.to_le_bytes()));
        }
        setxattr(
            &file.0,
            "system.posix_acl_access",
            &list,
            XattrFlags::empty(),
        )
        .unwrap();
        assert_eq!(
            key_file::load(&file.0).is_ok(),
            is_private,
            "{named}, {group}"
        );
    }
}

#[test]
fn a_private_file_loads_through_a_link_too() {
    let (file, link) = (Place::holding("private", TEXT, 0o400), Place::new("link"));
    symlink(&file.0, &link.0).unwrap();
    let key = key_file::load(&link.0).unwrap();
    assert_eq!(tag(&key, &[b"message"]), TAG);
    assert_eq!(format!("{key:?}"), "Key");
}

#[test]
fn a_file_that_others_can_read_or_write_is_refused() {
    for mode in [0o640, 0o604, 0o620, 0o602] {
        let file = Place::holding("exposed", TEXT, mode);
        let expected = format!(
            "the key file {:?} is open to other users, with mode 0{mode:o}; use chmod 600",
            file.0
        );
        assert_eq!(complaint(&file.0), expected);
    }
}

#[test]
fn a_file_of_another_user_is_refused() {
    let file = Place::holding("foreign", TEXT, 0o600);
    if chown(&file.0, Some(40_001), None).is_err() {
        let warning = b"WARNING: not tested, since it needs root: another user's key file\n";
        return std::io::stderr().write_all(warning).unwrap();
    }
    assert!(complaint(&file.0).contains("belongs to user 40001"));
}

#[test]
fn what_is_no_key_file_is_named_without_a_wait() {
    let pipe = Place::new("pipe");
    mknodat(CWD, &pipe.0, FileType::Fifo, Mode::RWXU, 0).unwrap();
    for path in [&pipe.0, Path::new("/"), Path::new("/dev/zero")] {
        assert!(complaint(path).ends_with("is not a regular file"));
    }
    assert!(complaint(&Place::new("absent").0).contains("No such file"));
    let long = Place::holding("long", &TEXT.repeat(129), 0o600);
    assert!(complaint(&long.0).ends_with("is longer than 4096 bytes"));
}

#[test]
fn text_that_was_saved_as_utf16_is_the_same_key() {
    let text = "\u{feff}0123456789abcdef0123456789abcdef\r\n";
    let signature = |contents: &[u8]| key_file::parse(contents).unwrap().sign(&[]);
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let wide: Vec<_> = text.encode_utf16().flat_map(order).collect();
        assert_eq!(signature(&wide), signature(text.as_bytes()));
    }
}
