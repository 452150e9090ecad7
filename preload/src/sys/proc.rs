//! Asks about processes, mostly through `/proc`.

use std::mem::MaybeUninit;

use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags, RawDir, open, readlinkat_raw};
use rustix::io::{Errno, Result, read};

use super::errno;
use crate::runtime::real;

pub struct Status {
    pub id: i32,
    pub name: String,
    pub parent: i32,
    pub session: i32,
    /// In hundredths of a second since boot.
    pub start: u64,
    /// Its first thread has ended, and others may go on.
    is_zombie: bool,
}

pub fn open_to_read(path: impl rustix::path::Arg) -> Result<Descriptor> {
    open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map(Descriptor::transient)
}

pub fn status(process: &str) -> Result<Status> {
    let mut text = [0u8; 512];
    let len = read(open_to_read(format!("/proc/{process}/stat"))?, &mut text)?;
    parse_status(&String::from_utf8_lossy(&text[..len])).ok_or(Errno::PROTO)
}

fn parse_status(text: &str) -> Option<Status> {
    // The name between the brackets may hold anything.
    let (start, rest) = text.rsplit_once(") ")?;
    let ((id, name), fields) = (start.split_once(" (")?, rest.split(' ').collect::<Vec<_>>());
    Some(Status {
        id: id.parse().ok()?,
        name: name.into(),
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        start: fields.get(19)?.parse().ok()?,
        is_zombie: fields[0] == "Z",
    })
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

pub fn each_process(visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
    each_number(&open_to_read(c"/proc")?, visit)
}

/// The inode of the caller's PID namespace.
pub fn pid_namespace() -> Result<u32> {
    rustix::fs::stat(c"/proc/self/ns/pid").map(|namespace| namespace.st_ino as u32)
}

/// libc gives each of its threads such a list, and the kernel starts every new task without one.
pub fn has_robust_list() -> Result<bool> {
    let (mut head, mut len) = (0usize, 0usize);
    let (head_at, len_at) = (&raw mut head as usize, &raw mut len as usize);
    // SAFETY: the kernel writes one word to each.
    let ask = || unsafe { real::syscall(libc::SYS_get_robust_list, 0, head_at, len_at, 0, 0, 0) };
    errno::kept(|| errno::from_c(ask()))?;
    Ok(head != 0)
}

pub enum OpenFile {
    /// With its inode.
    Socket(u64),
    EpollSet,
}

impl Status {
    /// Passes `visit` the folder under `/proc`, the number and the kind of each such file that the process has open.
    pub fn each_file(
        &self,
        mut visit: impl FnMut(&str, i32, OpenFile) -> Result<()>,
    ) -> Result<()> {
        let process = self.id.to_string();
        let mut list = |task: &str| each_file_of(task, |fd, file| visit(task, fd, file));
        if !self.is_zombie {
            return list(&process);
        }
        each_number(
            &open_to_read(format!("/proc/{process}/task"))?,
            |thread| match thread == process {
                true => Ok(()),
                false => list(&format!("{process}/task/{thread}")),
            },
        )
    }
}

fn each_file_of(task: &str, mut visit: impl FnMut(i32, OpenFile) -> Result<()>) -> Result<()> {
    let folder = open_to_read(format!("/proc/{task}/fd"))?;
    let parse = |link: &[u8]| {
        if link == b"anon_inode:[eventpoll]" {
            return Some(OpenFile::EpollSet);
        }
        let digits = link.strip_prefix(b"socket:[")?.strip_suffix(b"]")?;
        str::from_utf8(digits)
            .ok()?
            .parse()
            .ok()
            .map(OpenFile::Socket)
    };
    each_number(&folder, |name| {
        let mut link = [0u8; 32];
        let len = match readlinkat_raw(&folder, name, &mut link) {
            Err(Errno::NOENT) => 0,
            other => other?,
        };
        match (name.parse(), parse(&link[..len])) {
            (Ok(fd), Some(file)) => visit(fd, file),
            _ => Ok(()),
        }
    })
}

/// Passes `visit` the number and the inode of each socket that the process has open.
pub fn each_socket_of(process: &str, mut visit: impl FnMut(i32, u64)) -> Result<()> {
    each_file_of(process, |fd, file| {
        if let OpenFile::Socket(inode) = file {
            visit(fd, inode);
        }
        Ok(())
    })
}

/// Where each of the first few record locks of an open file starts.
pub fn lock_offsets(task: &str, fd: i32) -> Result<Vec<i64>> {
    let mut text = vec![0; 1024];
    let len = match open_to_read(format!("/proc/{task}/fdinfo/{fd}"))
        .and_then(|file| read(file, &mut text[..]))
    {
        Err(Errno::NOENT) => 0,
        other => other?,
    };
    let text = String::from_utf8_lossy(&text[..len]);
    let start = |line: &str| line.strip_prefix("lock:")?.rsplit(' ').nth(1)?.parse().ok();
    Ok(text.lines().filter_map(start).collect())
}

/// Unlike [`super::is_single_threaded`], it knows of threads that have ended or stayed in a parent.
pub fn has_other_threads() -> bool {
    // The folder has a link for each thread, and two of its own.
    let is_alone = || rustix::fs::stat(c"/proc/self/task").is_ok_and(|task| task.st_nlink == 3);
    !super::is_single_threaded() && !is_alone()
}

/// One line of `/proc/self/maps`.
pub struct Mapping {
    pub start: usize,
    pub end: usize,
    pub is_shared: bool,
    pub is_anonymous: bool,
}

/// It allocates nothing, and `visit` may change the mappings that it has been shown.
pub fn each_mapping(mut visit: impl FnMut(Mapping)) -> Result<()> {
    let file = open_to_read(c"/proc/self/maps")?;
    // The start of a line says all that is needed.
    let (mut chunk, mut line, mut len) = ([0u8; 4096], [0u8; 128], 0);
    while let filled @ 1.. = read(&file, &mut chunk)? {
        for &byte in &chunk[..filled] {
            if byte == b'\n' {
                let text = line[..std::mem::take(&mut len)].utf8_chunks().next();
                text.and_then(|text| parse_mapping(text.valid()))
                    .map(&mut visit);
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
            }
        }
    }
    Ok(())
}

fn parse_mapping(line: &str) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    Some(Mapping {
        start: usize::from_str_radix(start, 16).ok()?,
        end: usize::from_str_radix(end, 16).ok()?,
        is_shared: fields.next()?.ends_with('s'),
        is_anonymous: fields
            .nth(3)
            .is_none_or(|name| name == "[heap]" || name.starts_with("[anon:")),
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_other_fields() {
        let status =
            parse_status("7 (a) Z 1) S 1 2 33 0 0 0 0 0 0 0 0 0 0 0 0 0 1 0 555 9").unwrap();
        assert_eq!(
            (status.id, status.session, status.start, status.is_zombie),
            (7, 33, 555, false)
        );
    }

    #[test]
    fn our_own_socket_and_memory_are_found() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let wanted = (
            socket.as_raw_fd(),
            crate::sys::inode(socket.as_raw_fd()).unwrap(),
        );
        let mut sockets = Vec::new();
        each_socket_of("self", |fd, inode| sockets.push((fd, inode))).unwrap();
        assert!(sockets.contains(&wanted));

        let mut kinds = Vec::new();
        for address in [sockets.as_ptr().addr(), parse_mapping as *const () as usize] {
            each_mapping(|mapping| {
                if (mapping.start..mapping.end).contains(&address) {
                    kinds.push((mapping.is_anonymous, mapping.is_shared));
                }
            })
            .unwrap();
        }
        assert_eq!(kinds, [(true, false), (false, false)]);
    }
}
