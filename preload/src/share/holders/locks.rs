//! Record locks on a socket or an epoll set, at offsets that no program uses.
//!
//! The *holder lock* belongs to a process, and shows that it has the socket open. A *flag* is a lock that
//! belongs to the open file, and so outlasts the process that set it.

use std::ops::Range;
use std::os::fd::RawFd;

use libc::{F_OFD_SETLK, F_RDLCK, F_SETLK, F_UNLCK, c_int};
use rustix::io::{Errno, Result};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::runtime::sandbox::probed_calls::UPGRADE;
use crate::runtime::{clock, sandbox};
use crate::sys::lines::each_line;
use crate::sys::record_lock::is_locked;
use crate::sys::{inode, record_lock};

/// The program's own locks end here.
pub const FIRST_OFFSET: i64 = 1 << 62;
/// The holder lock's offset. A lock that touched the program's would be merged with it.
const HELD: i64 = FIRST_OFFSET + 1;
/// Each kind of flag has this many offsets, one for each value.
const FLAG_LEN: i64 = 1 << 32;
const FLAGS_LEN: i64 = 4 * FLAG_LEN;

#[derive(Clone, Copy)]
pub enum FileFlag {
    /// The file has gone where its holders cannot be known.
    TcpOnly = 1,
    /// A new program may have inherited the file. For an epoll set, the value is that program's pid.
    Inherited,
    /// The socket's epoll registrations have been changed, by the process whose member id is the value.
    Registered,
}

/// Where one open file's flags are.
#[derive(Clone, Copy)]
pub struct FileFlags {
    fd: RawFd,
    base: i64,
}

/// All epoll sets share one inode, so each has its flags at a random base offset.
pub fn new_set_base() -> i64 {
    let aligned = (FIRST_OFFSET + random_offset()) & !(FLAGS_LEN - 1);
    aligned.clamp(FIRST_OFFSET + FLAGS_LEN, i64::MAX - 2 * FLAGS_LEN + 1)
}

/// The base offset of the epoll set `fd`, if it has this flag with this value. `/proc` lists an open file's locks.
pub fn find_set_base(fd: RawFd, flag: FileFlag, value: u32) -> Option<i64> {
    let (within, mut base) = (flag as i64 * FLAG_LEN + i64::from(value), None);
    each_line(&format!("/proc/self/fdinfo/{fd}"), |line| {
        // The last two fields are the first and last bytes. Locks that touch are listed as one.
        let mut ends = line.rsplit(' ').map(str::parse::<i64>);
        if let (true, Some(Ok(last)), Some(Ok(first))) =
            (line.starts_with("lock:"), ends.next(), ends.next())
            && first > FIRST_OFFSET
            && (first % FLAGS_LEN..=last % FLAGS_LEN).contains(&within)
        {
            base = Some(first - first % FLAGS_LEN);
        }
    })
    .ok()?;
    base
}

/// An offset below 2^62, for locks on an inode that unrelated processes use too.
pub fn random_offset() -> i64 {
    // The time, spread over all the bits, serves if there is no randomness to be had.
    let spread_time = clock::now().wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut bytes = spread_time.to_le_bytes();
    if !sandbox::may_have_kill_filter() {
        let _ = getrandom(&mut bytes[..], GetRandomFlags::NONBLOCK);
    }
    (u64::from_le_bytes(bytes) >> 2) as i64
}

/// Whether an inherited seccomp filter kills for a call of ours. Every forked relative has that filter too, so
/// none upgrades, and none needs to know the holders.
pub fn probe_never_upgrades() -> bool {
    sandbox::probe_for_kill_filter() && UPGRADE.is_known_to_kill()
}

pub fn hold(fd: RawFd) -> Result<()> {
    FileFlags::of_socket(fd).set_lock(F_SETLK, F_RDLCK, HELD..HELD + 1)
}

/// Whether another process has the holder lock.
pub fn is_held(fd: RawFd) -> bool {
    is_locked(fd, HELD..HELD + 1)
}

impl FileFlags {
    pub fn of_socket(fd: RawFd) -> Self {
        Self::of_set(fd, FIRST_OFFSET)
    }

    pub fn of_set(fd: RawFd, base: i64) -> Self {
        Self { fd, base }
    }

    fn set_lock(self, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<()> {
        // A socket that was closed unseen may have left its fd to a file, whose locks must not be disturbed.
        if self.base == FIRST_OFFSET {
            inode(self.fd).ok_or(Errno::NOTSOCK)?;
        }
        record_lock::set_lock(self.fd, command, kind, bytes)
    }

    fn range(self, flag: FileFlag) -> Range<i64> {
        let start = self.base + flag as i64 * FLAG_LEN;
        start..start + FLAG_LEN
    }

    /// Where locks do not work this does nothing, and [`Self::has`] answers yes for every flag.
    pub fn add(self, flag: FileFlag, value: u32) {
        let offset = self.range(flag).start + i64::from(value);
        let _ = self.set_lock(F_OFD_SETLK, F_RDLCK, offset..offset + 1);
    }

    pub fn remove(self, flag: FileFlag, value: u32) {
        let offset = self.range(flag).start + i64::from(value);
        let _ = self.set_lock(F_OFD_SETLK, F_UNLCK, offset..offset + 1);
    }

    pub fn has_value(self, flag: FileFlag, value: u32) -> bool {
        let offset = self.range(flag).start + i64::from(value);
        is_locked(self.fd, offset..offset + 1)
    }

    pub fn has(self, flag: FileFlag) -> bool {
        is_locked(self.fd, self.range(flag))
    }

    /// Whether the file has that flag with any value but this one.
    pub fn has_other(self, flag: FileFlag, value: u32) -> bool {
        let all = self.range(flag);
        let own = all.start + i64::from(value);
        let has_lock = |bytes: Range<i64>| !bytes.is_empty() && is_locked(self.fd, bytes);
        has_lock(all.start..own) || has_lock(own + 1..all.end)
    }

    pub fn clear(self) {
        // A flag that stays costs only a needless check.
        let all = self.base + FLAG_LEN..self.base + FLAGS_LEN;
        let _ = self.set_lock(F_OFD_SETLK, F_UNLCK, all);
    }
}
