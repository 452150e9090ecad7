//! Shared memory files whose size is sealed, so that no holder can cause `SIGBUS` in another.

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::descriptor::Descriptor;

/// `RLIMIT_FSIZE`. Growing a file past it raises `SIGXFSZ`, which would kill the program.
pub fn largest() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Creates a memfd sealed at `size`, which is at most [`largest`]. An error names the failed call.
pub fn sealed(name: &str, size: usize) -> Result<Descriptor, (&'static str, Errno)> {
    let from = |call| move |errno| (call, errno);
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    let file = Descriptor::transient(file.map_err(from("memfd_create"))?);
    fs::ftruncate(&file, size as u64).map_err(from("ftruncate"))?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fs::fcntl_add_seals(&file, seals).map_err(from("sealing a memfd"))?;
    Ok(file)
}
