//! Finds the inline system call instructions of an ELF object, for x86-64 and aarch64.
//!
//! It reads only the program headers and what they load, so the object may be a file or mapped
//! memory. It makes no system call of its own, and keeps no global state.
//!
//! The search is written as `async` functions so that it can stop anywhere and resume. There is
//! no runtime: [`Scan::step`] polls it, and serves the one request that it is waiting on.

mod aarch64;
mod callers;
mod calls;
mod confirm;
mod function;
mod instruction;
mod object;
mod program;
mod search;
mod sites;
mod task;
mod trace;
mod unwind;
mod x86;

use std::fmt;

use rustix::io::Errno;

use task::Task;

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

/// The scan of one object.
#[derive(Default)]
pub struct Scan {
    task: Option<Task>,
    reports_harmless: bool,
}

impl Scan {
    /// A scan that also reports the sites that do not matter.
    pub fn with_harmless_sites() -> Self {
        Self {
            task: None,
            reports_harmless: true,
        }
    }

    /// Does about 0.1 ms of work at most. Every step must be given the same object.
    ///
    /// After [`ScanError::Read`] the step can be repeated, with nothing lost. Any other error, and
    /// [`Progress::Clean`], is final, and later steps return it again.
    pub fn step(&mut self, file: &dyn Source) -> Result<Progress, ScanError> {
        let task = self
            .task
            .get_or_insert_with(|| Task::new(file.load_bias(), self.reports_harmless));
        task.step(file)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    More,
    /// The scan has ended, and there is no site but those already found.
    Clean,
    /// A site that matters. The next step goes on to the next site.
    Found(Site),
}

/// A system call instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    address: u64,
    call: Call,
}

/// The worst thing that a site can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    /// It is in a wrapper that nothing uses.
    Unused,
    Harmless(calls::Number),
    Matters(calls::Number),
    Unknown,
}

impl Site {
    /// The instruction's address before relocation, as `objdump` shows it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether it may touch a socket, or change the process in a way that the hooks must see.
    pub fn matters(&self) -> bool {
        matches!(self.call, Call::Matters(_) | Call::Unknown)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.call {
            Call::Unused => f.write_str("an unused call"),
            Call::Harmless(number) | Call::Matters(number) => number.fmt(f),
            Call::Unknown => f.write_str("an unknown call"),
        }?;
        write!(f, " at {:#x}", self.address)
    }
}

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

type Result<T, E = ScanError> = std::result::Result<T, E>;
