//! What each number stands for.
//!
//! A number is a real descriptor, the *placeholder*, so no file can have it too. It is a socket
//! that never connects. An rsocket's is a TCP one, which checks and stores the ordinary options.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::{ArcSwapOption, Guard};
use once_cell::race::OnceBox;
use rsocket_core::engine::native::{Handle, Locked, Result, Set};
use rsocket_providers::Process;
use rustix::fs::fstat;
use rustix::io::Errno;

use crate::address::Family;
use crate::mapping::Mapping;
use crate::options::Setting;

const FIRST_PAGE: usize = 256;
const PAGE_COUNT: usize = (RawFd::BITS - FIRST_PAGE.ilog2()) as usize;

type Slot = ArcSwapOption<Record>;

/// Each page is twice as long as the last. Nothing here locks, so a fork can come at any moment. The
/// child finds its parent's objects, which refuse every call but `rclose`.
static PAGES: [OnceBox<Box<[Slot]>>; PAGE_COUNT] = [const { OnceBox::new() }; PAGE_COUNT];

struct Record {
    object: Object,
    maker: Process,
    /// The placeholder's device and inode.
    identity: (u64, u64),
}

/// It keeps the object's memory, even if another thread closes the number.
pub struct Found(Guard<Option<Arc<Record>>>);

impl Found {
    #[inline]
    pub fn object(&self) -> Option<&Object> {
        self.0.as_ref().map(|record| &record.object)
    }
}

pub enum Object {
    Socket(Rsocket),
    Set(Box<Set>),
}

pub struct Rsocket {
    pub handle: Handle,
    pub family: Family,
    number: RawFd,
    notes: Mutex<Notes>,
}

/// What only the C calls need to remember.
#[derive(Default)]
pub struct Notes {
    /// The placeholder's options that the program has set, for a listener to pass on.
    pub settings: Vec<Setting>,
    pub mappings: Vec<Mapping>,
}

impl Rsocket {
    pub fn placeholder(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `rclose`. A call that races with that is the program's mistake,
        // as it is with `close`, and reaches no memory.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }

    /// The notes are locked second, so a forked child never waits for them.
    pub fn lock_with_notes(&self) -> Result<(Locked<'_>, MutexGuard<'_, Notes>)> {
        let state = self.handle.lock()?;
        let notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
        Ok((state, notes))
    }
}

/// A number's page, and its place in that.
#[inline]
fn locate(number: RawFd) -> Option<(usize, usize)> {
    let shifted = usize::try_from(number).ok()? + FIRST_PAGE;
    let page = (shifted / FIRST_PAGE).ilog2() as usize;
    Some((page, shifted - (FIRST_PAGE << page)))
}

#[inline]
fn slot(number: RawFd) -> Option<&'static Slot> {
    let (page, place) = locate(number)?;
    PAGES.get(page)?.get()?.get(place)
}

fn identity(fd: BorrowedFd<'_>) -> Result<(u64, u64)> {
    Ok(fstat(fd).map(|status| (status.st_dev, status.st_ino))?)
}

impl Record {
    /// A forked child may `close` all that it inherits, and give the numbers to other files.
    #[inline]
    fn still_has(&self, number: RawFd) -> bool {
        // SAFETY: it goes only to `fstat`, which answers for one that is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        self.maker.is_current() || identity(fd) == Ok(self.identity)
    }
}

#[inline]
pub fn find(number: RawFd) -> Found {
    let is_valid = |record: &Guard<Option<Arc<Record>>>| {
        record
            .as_ref()
            .is_some_and(|record| record.still_has(number))
    };
    let record = slot(number).map(Slot::load).filter(is_valid);
    Found(record.unwrap_or_else(|| Guard::from_inner(None)))
}

#[inline]
pub fn with_socket<T>(number: RawFd, work: impl FnOnce(&Rsocket) -> Result<T>) -> Result<T> {
    match find(number).object() {
        Some(Object::Socket(socket)) => work(socket),
        Some(Object::Set(_)) => Err(Errno::NOTSOCK.into()),
        None => Err(Errno::BADF.into()),
    }
}

pub fn add_socket(placeholder: OwnedFd, handle: Handle, family: Family) -> Result<RawFd> {
    let socket = Rsocket {
        handle,
        family,
        number: placeholder.as_raw_fd(),
        notes: Mutex::default(),
    };
    add(placeholder, Object::Socket(socket))
}

/// An object that is there already was given to `close` by mistake, and is closed now. An
/// inherited one is not, since the numbers of its own descriptors may be other files' by now.
pub fn add(placeholder: OwnedFd, object: Object) -> Result<RawFd> {
    let (page, place) = locate(placeholder.as_raw_fd()).ok_or(Errno::BADF)?;
    let new_page = || Box::new((0..FIRST_PAGE << page).map(|_| Slot::empty()).collect());
    let record = Arc::new(Record {
        object,
        maker: Process::current()?,
        identity: identity(placeholder.as_fd())?,
    });
    let earlier = PAGES[page].get_or_init(new_page)[place].swap(Some(record));
    std::mem::forget(earlier.filter(|earlier| !earlier.maker.is_current()));
    Ok(placeholder.into_raw_fd())
}

/// The caller then owns the placeholder.
pub fn remove(number: RawFd) -> Option<Found> {
    find(number).object()?;
    let record = slot(number)?.swap(None)?;
    Some(Found(Guard::from_inner(Some(record))))
}
