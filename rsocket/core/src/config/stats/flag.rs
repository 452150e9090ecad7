//! Tells `rsocket ss` why a whole process is on TCP, when the process has no statistics
//! [board](super::Board) or must not make one.
//!
//! A flag is a shared, anonymous, write-only mapping, which `/proc/PID/maps` shows and nothing else
//! has a use for. Its length in pages says which flag it is. It takes no fd, no memory and no call
//! but `mmap`. A forked child keeps it, and `exec` drops it.
#![allow(unsafe_code)]

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::param::page_size;
use zerocopy::TryFromBytes;

/// The reasons that the `rsocket` command infers for a socket with no record on a board and no flag: their codes and texts.
pub const NOT_BUSY: (&str, &str) = ("not-busy", "it has not been busy");
pub const UNSEEN_CALLS: (&str, &str) = (
    "unseen-calls",
    "some of its reads or writes do not go through libc's socket calls",
);

/// Each number is a length in pages, and is fixed, since releases read one another's. Of several
/// flags, the lowest is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
pub enum ProcessFlag {
    BadSetting = 1,
    Off = 2,
    ProgramExcluded = 3,
    KillFilter = 4,
    OutOfMemory = 5,
    OutOfDescriptors = 6,
    Unrecorded = 7,
    /// The process has been handed a connection by another program, through `exec` or a Unix socket.
    HasReceived = 8,
    InlineCalls = 9,
    UnseenCalls = 10,
}

/// Withdraws a published flag when dropped.
pub struct FlagGuard {
    address: usize,
    bytes: usize,
}

impl ProcessFlag {
    /// Makes the flag's mapping.
    pub fn publish(self) -> Option<FlagGuard> {
        let (anywhere, bytes) = (std::ptr::null_mut(), self.bytes());
        // SAFETY: the mapping is new.
        let start = unsafe { mmap_anonymous(anywhere, bytes, ProtFlags::WRITE, MapFlags::SHARED) };
        let address = start.ok()?.expose_provenance();
        Some(FlagGuard { address, bytes })
    }

    /// The flag that a line of `/proc/PID/maps` shows, if any.
    pub fn of_mapping(line: &str) -> Option<Self> {
        // The doorbells of some NICs are write-only too, but are a device's.
        let line = line.strip_suffix(" /dev/zero (deleted)")?;
        let (range, _) = line.split_once(" -w-s ")?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        let bytes = end?.checked_sub(start?)?;
        let flag = Self::try_read_from_bytes(&[(bytes / page_size()) as u8]).ok();
        flag.filter(|flag| flag.bytes() == bytes)
    }

    fn bytes(self) -> usize {
        self as usize * page_size()
    }

    /// Whether the flag overrides the process's records. If not, it applies only to sockets that have none.
    pub fn is_about_every_socket(self) -> bool {
        self <= Self::KillFilter
    }

    /// The reason code and the text that users see.
    pub fn cause(self) -> (&'static str, &'static str) {
        match self {
            Self::BadSetting => (
                "bad-setting",
                "a setting has a wrong value, which the program named on standard error as it started",
            ),
            Self::Off => ("off", "RSOCKET_MODE is off"),
            Self::ProgramExcluded => ("program", "RSOCKET_PROGRAMS leaves this program out"),
            Self::KillFilter => (
                "sandbox",
                "the program entered a sandbox that can kill it for a system call",
            ),
            Self::OutOfMemory => ("budget", "the process has used its budget of memory"),
            Self::OutOfDescriptors => ("budget", "the process has used its budget of descriptors"),
            Self::HasReceived => ("received", "it came from another program"),
            Self::InlineCalls => (
                "inline-calls",
                "the program makes system calls inline; RSOCKET_LOG=info names the object",
            ),
            Self::UnseenCalls => (
                UNSEEN_CALLS.0,
                "the program has a way to the kernel that no hook sees; RSOCKET_LOG=info names it",
            ),
            Self::Unrecorded => (
                "unrecorded",
                "a sandbox or a limit denies the library its shared memory; RSOCKET_LOG=warn names the call",
            ),
        }
    }
}

impl Drop for FlagGuard {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the mapping is ours, and nothing touches it.
        let _ = unsafe { munmap(start, self.bytes) };
    }
}
