//! Runs the [scanner](crate::scan) over each loaded object once, a time slice at a time, to learn
//! whether the process makes system calls that bypass libc and so our hooks. An object is *clean* if
//! none of its calls can touch a socket.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::time::Timespec;

use crate::image::{File, Mapped};
use crate::loader;
use crate::object::{Object, RDebug};
use crate::scan::{Progress, Scan, ScanError, Site, Source};

type ScanResult = Result<Progress, ScanError>;

/// After this many slices in which a file was not in the page cache, the read blocks.
const MOST_STALLS: u32 = 1000;

/// Why a process may make system calls that no hook sees. Paths have been escaped for printing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuditFinding {
    #[error("{0} makes system calls inline, such as {1}")]
    Site(String, Site),
    #[error("{0} cannot be searched for inline system calls: {1}")]
    Unreadable(String, ScanError),
    #[error("a second libc, from dlmopen or LD_AUDIT, makes its system calls inline")]
    SecondLibc,
}

/// The limits on one call of [`Audit::advance`].
pub struct TimeSlice<'a> {
    /// Whether the slice's time is up. The scan asks after each step, so at least one step is always taken.
    pub is_over: &'a dyn Fn() -> bool,
    /// Whether a read may wait for the disk.
    pub may_block: bool,
    /// Whether the process may have a record lock on the file with this inode, which closing any
    /// descriptor of that file would drop.
    pub is_locked: &'a dyn Fn(u64) -> bool,
    /// A hash table of the identities of clean files, in memory that forked processes share. It may
    /// be empty.
    pub clean_files: &'a [AtomicU64],
}

/// The progress of the scan through all loaded objects.
pub struct Audit {
    /// When the process started. A file that has changed since may not be what was loaded.
    started: Timespec,
    /// The objects that are clean, and those whose functions are hooked instead.
    passed: BTreeSet<Object>,
    /// The objects still to scan. The last one is being scanned.
    pending: Vec<Object>,
    scan: Option<Box<Scan>>,
    stalls: u32,
}

impl Audit {
    /// Call this at start-up. The objects in `hooked` are not scanned.
    pub fn new(hooked: impl IntoIterator<Item = Object>) -> Self {
        let mut started = Timespec::default();
        let (clock, into) = (libc::CLOCK_REALTIME, &raw mut started);
        // SAFETY: the kernel fills in the time. The vDSO would cost every start-up two page faults.
        unsafe { libc::syscall(libc::SYS_clock_gettime, clock, into) };
        Self {
            started,
            passed: hooked.into_iter().collect(),
            pending: Vec::new(),
            scan: None,
            stalls: 0,
        }
    }

    /// Catches up with the loader's list.
    ///
    /// # Safety
    /// The list must be [consistent](loader::is_list_consistent), and stay so during this call and
    /// each later [`Self::advance`]. If it changes in between, this must be called again first.
    pub unsafe fn refresh(&mut self) {
        // SAFETY: the caller vouches that nothing is unloaded.
        let loaded: BTreeSet<_> = unsafe { Object::all() }.collect();
        // The loader may reuse an unloaded object's record for the next one.
        self.passed.retain(|object| loaded.contains(object));
        let current = self.pending.last().copied();
        self.pending = loaded.difference(&self.passed).copied().collect();
        match self.pending.iter().position(|&each| Some(each) == current) {
            Some(index) => self.pending[index..].rotate_left(1),
            None => self.scan = None,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.pending.is_empty()
    }

    /// Scans until every object has passed, or the slice is over.
    pub fn advance(&mut self, slice: &TimeSlice<'_>) -> Result<(), AuditFinding> {
        if loader::has_other_namespace() {
            return Err(AuditFinding::SecondLibc);
        }
        while let Some(&object) = self.pending.last() {
            match self.scan_object(object, slice) {
                Ok(Progress::Clean) => {
                    self.passed.extend(self.pending.pop());
                    self.scan = None;
                }
                Ok(Progress::More) => break,
                Ok(Progress::Found(site)) => return Err(AuditFinding::Site(name_of(object), site)),
                Err(error) => return Err(AuditFinding::Unreadable(name_of(object), error)),
            }
            if (slice.is_over)() {
                break;
            }
        }
        Ok(())
    }

    fn scan_object(&mut self, object: Object, slice: &TimeSlice<'_>) -> ScanResult {
        if is_exempt(object) {
            return Ok(Progress::Clean);
        }
        let mapped = Mapped::of(object).ok_or(ScanError::Read(Errno::NOEXEC))?;
        let Some(mut file) = File::of(&mapped, self.started, slice.is_locked) else {
            return self.take_steps(&mapped, slice);
        };
        let known = (file.identity as usize >> 1).checked_rem(slice.clean_files.len());
        let known = known.map(|index| &slice.clean_files[index]);
        if known.is_some_and(|known| known.load(Relaxed) == file.identity) {
            return Ok(Progress::Clean);
        }
        file.may_block = slice.may_block || self.stalls >= MOST_STALLS;
        let progress = match self.take_steps(&file, slice) {
            Err(ScanError::Read(Errno::AGAIN)) => {
                self.stalls += 1;
                return Ok(Progress::More);
            }
            // A sandbox may deny the read.
            Err(ScanError::Read(_)) => self.take_steps(&mapped, slice)?,
            other => other?,
        };
        if let (Progress::Clean, Some(known)) = (&progress, known) {
            known.store(file.identity, Relaxed);
        }
        Ok(progress)
    }

    fn take_steps(&mut self, bytes: &dyn Source, slice: &TimeSlice<'_>) -> ScanResult {
        let scan = self.scan.get_or_insert_default();
        loop {
            let progress = scan.step(bytes)?;
            self.stalls = 0;
            if !matches!(progress, Progress::More) || (slice.is_over)() {
                return Ok(progress);
            }
        }
    }
}

/// Whether an object needs no scan. Our own calls are on purpose, and neither the loader nor the vDSO
/// is ever given a socket.
fn is_exempt(object: Object) -> bool {
    // SAFETY: `getauxval` only reads the auxiliary vector.
    let vdso = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as usize;
    object.is_ours()
        || object.bias() != 0 && [RDebug::get().loader_bias, vdso].contains(&object.bias())
}

/// The object's path, with its control characters escaped.
pub fn name_of(object: Object) -> String {
    let own = object.is_program();
    let program = own.then(|| rustix::fs::readlink(c"/proc/self/exe", Vec::new()).ok());
    let path = match &program {
        Some(path) => path.as_deref().unwrap_or(c"the program"),
        None => object.path(),
    };
    path.to_string_lossy().escape_debug().to_string()
}
