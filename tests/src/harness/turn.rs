//! A `Turn` is a reader-writer lock over all tests, so that one that measures has the machine to itself.

use std::fs::File;
use std::path::PathBuf;

use super::launcher::target_directory;
use crate::sys::Fd;

/// A file lock, so it holds between threads and between test processes alike.
pub struct Turn {
    _lock: Fd,
}

impl Turn {
    pub fn shared() -> Self {
        Self::take(libc::LOCK_SH)
    }

    pub fn alone() -> Self {
        Self::take(libc::LOCK_EX)
    }

    fn take(kind: libc::c_int) -> Self {
        // The lab's hosts cannot write in the target directory.
        let create = |folder: PathBuf| File::create(folder.join("rsocket-tests.lock"));
        let lock = create(target_directory()).or_else(|_| create(std::env::temp_dir()));
        let lock = Fd::from(lock.expect("the lock file"));
        lock.flock(kind).expect("flock");
        Self { _lock: lock }
    }
}
