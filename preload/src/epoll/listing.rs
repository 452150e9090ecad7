//! What the kernel's set really holds, for when our records may not be true.

use std::os::fd::RawFd;

use rustix::fs::{self};
use rustix::io::{self, Errno, Result};

use super::watch::Interest;
use crate::sys::borrow;

/// The kernel's entry in `set` for the file that `fd` names. It costs as much as the set is large.
pub fn look_up(set: RawFd, fd: RawFd) -> Result<Option<Interest>> {
    let inode = fs::fstat(borrow(fd))?.st_ino;
    let path = format!("/proc/thread-self/fdinfo/{set}");
    let file = crate::sys::proc::open_to_read(path)?;
    let (mut text, mut piece) = (Vec::new(), vec![0; 16 << 10]);
    while let len @ 1.. = io::read(&file, &mut piece[..])? {
        text.extend_from_slice(&piece[..len]);
    }
    let text = str::from_utf8(&text).map_err(|_| Errno::INVAL)?;
    Ok(text.lines().find_map(|line| parse(line, fd, inode)))
}

fn parse(line: &str, fd: RawFd, inode: u64) -> Option<Interest> {
    let field = |name, radix| {
        let digits = line.split_once(name)?.1.split_whitespace().next()?;
        u64::from_str_radix(digits, radix).ok()
    };
    if field("tfd:", 10)? != fd as u64 || field("ino:", 16)? != inode {
        return None;
    }
    Some(Interest {
        events: field("events:", 16)? as u32,
        data: field("data:", 16)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_known_by_its_number_and_its_file() {
        let line = "tfd:       12 events: 40000019 data:     7f00000000ab  pos:0 ino:1f4 sdev:8";
        let found = parse(line, 12, 500).map(|interest| (interest.events, interest.data));
        assert_eq!(found, Some((0x4000_0019, 0x7f00_0000_00ab)));
        assert!(parse(line, 12, 501).is_none() && parse(line, 1, 500).is_none());
        assert!(parse("ino:\t500", 12, 500).is_none());
    }
}
