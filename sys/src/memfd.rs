//! Shared memory files whose size never changes, so that no holder can fault another.

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::Descriptor;

/// Growing a file past this raises SIGXFSZ, which would kill the program.
pub fn largest() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// `size` is at most [`largest`]. An error names its call.
pub fn sealed(name: &str, size: usize) -> Result<Descriptor, (&'static str, Errno)> {
    let from = |call| move |errno| (call, errno);
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    let file = Descriptor::transient(file.map_err(from("memfd_create"))?);
    fs::ftruncate(&file, size as u64).map_err(from("ftruncate"))?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fs::fcntl_add_seals(&file, seals).map_err(from("sealing a memfd"))?;
    Ok(file)
}
