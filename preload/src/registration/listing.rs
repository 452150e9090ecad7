//! Reads an epoll set's entries from `/proc`, for when another process may have made our records untrue.

use std::os::fd::RawFd;

use rustix::fs;
use rustix::io::{self, Errno, Result};

use super::events::Interest;
use crate::sys::borrow;

/// The kernel's entries in `set` for the file that `fd` names, each with the fd that it was added
/// under. It costs as much as the set is large.
pub fn entries(set: RawFd, fd: RawFd) -> Result<Vec<(RawFd, Interest)>> {
    let inode = fs::fstat(borrow(fd))?.st_ino;
    let path = format!("/proc/thread-self/fdinfo/{set}");
    let file = crate::sys::lines::open_to_read(path)?;
    let (mut text, mut piece) = (Vec::new(), vec![0; 16 << 10]);
    while let len @ 1.. = io::read(&file, &mut piece[..])? {
        text.extend_from_slice(&piece[..len]);
    }
    let text = str::from_utf8(&text).map_err(|_| Errno::INVAL)?;
    Ok(text.lines().filter_map(|line| parse(line, inode)).collect())
}

pub fn find(entries: &[(RawFd, Interest)], fd: RawFd) -> Option<Interest> {
    Some(entries.iter().find(|(added, _)| *added == fd)?.1)
}

fn parse(line: &str, inode: u64) -> Option<(RawFd, Interest)> {
    let field = |name, radix| {
        let digits = line.split_once(name)?.1.split_whitespace().next()?;
        u64::from_str_radix(digits, radix).ok()
    };
    let (events, data) = (field("events:", 16)? as u32, field("data:", 16)?);
    let fd = field("tfd:", 10)? as RawFd;
    (field("ino:", 16)? == inode).then_some((fd, Interest { events, data }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_known_by_its_file() {
        let line = "tfd:       12 events: 40000019 data:     7f00000000ab  pos:0 ino:1f4 sdev:8";
        let found = parse(line, 500).map(|(fd, interest)| (fd, interest.events, interest.data));
        assert_eq!(found, Some((12, 0x4000_0019, 0x7f00_0000_00ab)));
        assert!(parse(line, 501).is_none() && parse("ino:\t500", 500).is_none());
    }
}
