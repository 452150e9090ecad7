//! What `/proc` says of processes, and of this one's sockets, threads and mappings.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::RawFd;

use rsocket_sys::Descriptor;
use rustix::fs::{RawDir, readlink, readlinkat, readlinkat_raw};
use rustix::io::{Errno, Result, read};

use super::lines::{each_line_in, open_to_read};
use super::single_thread::is_single_threaded;

/// The name of the process with this folder in `/proc`, and its parent's pid.
pub fn name_and_parent(process: &str) -> Option<(String, i32)> {
    let file = open_to_read(format!("/proc/{process}/stat")).ok()?;
    let mut text = [0u8; 512];
    let len = read(file, &mut text).ok()?;
    parse_stat(&String::from_utf8_lossy(&text[..len]))
}

fn parse_stat(text: &str) -> Option<(String, i32)> {
    // The name between the brackets may hold anything.
    let (name, rest) = text.split_once(" (")?.1.rsplit_once(") ")?;
    Some((name.into(), rest.split(' ').nth(1)?.parse().ok()?))
}

fn each_number(folder: &Descriptor, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let mut space = vec![MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(folder, &mut space);
    while let Some(entry) = entries.next() {
        if let Ok(name) = entry?.file_name().to_str()
            && name.bytes().all(|letter| letter.is_ascii_digit())
        {
            visit(name)?;
        }
    }
    Ok(())
}

/// Passes `visit` the name of each process's folder.
pub fn each_process(visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
    each_number(&open_to_read(c"/proc")?, visit)
}

/// Passes `visit` each fd that this process has open, with its inode if it is a socket.
pub fn each_fd(mut visit: impl FnMut(RawFd, Option<u64>)) -> Result<()> {
    let folder = open_to_read(c"/proc/self/fd")?;
    let inode = |link: &[u8]| {
        let digits = link.strip_prefix(b"socket:[")?.strip_suffix(b"]")?;
        str::from_utf8(digits).ok()?.parse().ok()
    };
    each_number(&folder, |name| {
        let mut link = [0u8; 32];
        let len = match readlinkat_raw(&folder, name, &mut link) {
            Err(Errno::NOENT) => 0,
            other => other?,
        };
        if let Ok(fd) = name.parse() {
            visit(fd, inode(&link[..len]));
        }
        Ok(())
    })
}

/// Unlike [`is_single_threaded`], this knows of threads that have ended or stayed in a parent.
pub fn has_other_threads() -> bool {
    // The folder has a link for each thread, and two of its own.
    let has_one = || rustix::fs::stat(c"/proc/self/task").is_ok_and(|task| task.st_nlink == 3);
    !is_single_threaded() && !has_one()
}

/// Whether every thread is in the calling thread's network namespace.
pub fn do_threads_share_network() -> Result<bool> {
    let own = readlink(c"/proc/thread-self/ns/net", Vec::new())?;
    let (tasks, mut is_shared) = (open_to_read(c"/proc/self/task")?, true);
    each_number(&tasks, |thread| {
        // A thread that has ended has no link.
        let link = readlinkat(&tasks, format!("{thread}/ns/net"), Vec::new());
        is_shared &= !link.is_ok_and(|theirs| theirs != own);
        Ok(())
    })?;
    Ok(is_shared)
}

/// One line of `/proc/self/maps`.
pub struct Mapping<'a> {
    pub range: Range<usize>,
    pub is_shared: bool,
    /// A path, a word in brackets, or nothing.
    pub name: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |digits| usize::from_str_radix(digits, 16).ok();
        Some(Self {
            range: address(start)?..address(end)?,
            is_shared: fields.next()?.ends_with('s'),
            name: fields.nth(3).unwrap_or_default().trim_start(),
        })
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self.name, "" | "[heap]") || self.name.starts_with("[anon:")
    }
}

/// Reads through `buffer` and allocates nothing. `visit` may change the mappings that it has been shown.
pub fn each_mapping(buffer: &mut [u8], mut visit: impl FnMut(Mapping<'_>)) -> Result<()> {
    each_line_in(c"/proc/self/maps", buffer, |line| {
        _ = Mapping::parse(line).map(&mut visit)
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_other_fields() {
        assert_eq!(parse_stat("7 (a) Z 1) S 5 2"), Some(("a) Z 1".into(), 5)));
    }

    #[test]
    fn our_own_socket_and_memory_are_found() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let fd = socket.as_raw_fd();
        let wanted = (fd, Some(crate::sys::inode(fd).unwrap()));
        let mut sockets = Vec::new();
        each_fd(|fd, inode| sockets.push((fd, inode))).unwrap();
        assert!(sockets.contains(&wanted));

        let mut kinds = Vec::new();
        for address in [sockets.as_ptr().addr(), parse_stat as *const () as usize] {
            each_mapping(&mut [0; 512], |mapping| {
                if mapping.range.contains(&address) {
                    kinds.push((mapping.is_anonymous(), mapping.is_shared));
                }
            })
            .unwrap();
        }
        assert_eq!(kinds, [(true, false), (false, false)]);
    }
}
