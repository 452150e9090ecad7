//! Where the scanner gets an object's bytes, and how a scan can fail.

use rustix::io::Errno;

/// The bytes of an ELF object.
pub trait Source {
    /// Fills `into` from this file offset. `Errno::AGAIN` means "not in the page cache yet".
    fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()>;

    /// What the loader has added to the pointers in these bytes: `dlpi_addr` for mapped memory,
    /// and zero for a file. With a wrong value, a pointer to a function can be overlooked.
    fn load_bias(&self) -> u64 {
        0
    }
}

impl Source for &[u8] {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()> {
        let rest = usize::try_from(offset).ok().and_then(|at| self.get(at..));
        let bytes = rest.and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(Errno::IO)?);
        Ok(())
    }
}

/// Why an object, which is the "it" of each message, could not be scanned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScanError {
    /// The number is shown bare, since its text would come from libc.
    #[error("it cannot be read (errno {})", .0.raw_os_error())]
    Read(Errno),
    #[error("it is not a 64-bit little-endian ELF object")]
    NotElf,
    #[error("it is for machine {0}, not x86-64 or aarch64")]
    Machine(u16),
    #[error("its program headers are malformed")]
    Headers,
    #[error("it refers to address {0:#x}, which it does not load")]
    Address(u64),
    #[error("its code takes too long to follow")]
    TooComplex,
}

pub(super) type Result<T, E = ScanError> = std::result::Result<T, E>;
