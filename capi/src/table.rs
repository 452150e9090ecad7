//! The table from the fds that the program holds to rsockets and repoll sets.
//!
//! Each such fd is a real one, the *placeholder*, so that no file can have it too. A placeholder is a
//! socket that never connects. An rsocket's is a TCP socket, which checks and stores the ordinary options.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::{ArcSwapOption, Guard};
use libc::c_int;
use once_cell::race::OnceBox;
use rsocket_core::engine::api::{PollSet, SocketGuard, SocketHandle};
use rsocket_core::engine::native::Result;
use rsocket_sys::generation::ForkGeneration;
use rustix::fs::fstat;
use rustix::io::Errno;
use rustix::net::AddressFamily;

const FIRST_PAGE: usize = 256;
const PAGE_COUNT: usize = (RawFd::BITS - FIRST_PAGE.ilog2()) as usize;

type Slot = ArcSwapOption<Record>;

/// Each page is twice as long as the last. Nothing here locks, so a fork can come at any moment. The
/// child finds its parent's objects, which refuse every call but `rclose`.
static PAGES: [OnceBox<Box<[Slot]>>; PAGE_COUNT] = [const { OnceBox::new() }; PAGE_COUNT];

struct Record {
    object: Object,
    maker: ForkGeneration,
    /// The placeholder's device and inode.
    identity: (u64, u64),
}

/// The result of a look-up. It keeps the object's memory, even if another thread closes the fd.
pub struct TableEntry(Guard<Option<Arc<Record>>>);

impl TableEntry {
    #[inline]
    pub fn object(&self) -> Option<&Object> {
        self.0.as_ref().map(|record| &record.object)
    }
}

pub enum Object {
    Socket(Rsocket),
    Set(Box<PollSet>),
}

pub struct Rsocket {
    pub handle: SocketHandle,
    pub family: AddressFamily,
    fd: RawFd,
    extras: Mutex<Extras>,
}

/// What only the C calls need to remember.
#[derive(Default)]
pub struct Extras {
    /// The placeholder's options that the program has set, for a listener to pass on.
    pub settings: Vec<StoredOption>,
    pub mappings: Vec<Mapping>,
}

/// Memory that `riomap` has been given.
pub struct Mapping {
    /// The memory's address and length, by which `riounmap` names it.
    pub range: (usize, usize),
    /// `None` if the peer may not write it.
    pub slot: Option<u16>,
}

/// An ordinary option with its value.
#[derive(Clone)]
pub struct StoredOption {
    pub option: (c_int, c_int),
    pub value: Box<[u8]>,
}

impl Rsocket {
    pub fn placeholder(&self) -> BorrowedFd<'_> {
        // SAFETY: the placeholder is open until `rclose`. A call that races with that is the program's mistake,
        // as it is with `close`, and reaches no memory.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// The extras are locked second, so a forked child never waits for them.
    pub fn lock_with_extras(&self) -> Result<(SocketGuard<'_>, MutexGuard<'_, Extras>)> {
        let state = self.handle.lock()?;
        let extras = self.extras.lock().unwrap_or_else(PoisonError::into_inner);
        Ok((state, extras))
    }
}

/// An fd's page, and its place in that.
#[inline]
fn locate(fd: RawFd) -> Option<(usize, usize)> {
    let shifted = usize::try_from(fd).ok()? + FIRST_PAGE;
    let page = (shifted / FIRST_PAGE).ilog2() as usize;
    Some((page, shifted - (FIRST_PAGE << page)))
}

#[inline]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let (page, place) = locate(fd)?;
    PAGES.get(page)?.get()?.get(place)
}

fn identity(fd: BorrowedFd<'_>) -> Result<(u64, u64)> {
    Ok(fstat(fd).map(|status| (status.st_dev, status.st_ino))?)
}

impl Record {
    /// A forked child may `close` all that it inherits, and give the fds to other files.
    #[inline]
    fn still_has(&self, fd: RawFd) -> bool {
        // SAFETY: the fd goes only to `fstat`, which answers for one that is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        self.maker.is_current() || identity(fd) == Ok(self.identity)
    }
}

#[inline]
pub fn find(fd: RawFd) -> TableEntry {
    let is_valid = |record: &Guard<Option<Arc<Record>>>| {
        record.as_ref().is_some_and(|record| record.still_has(fd))
    };
    let record = slot(fd).map(Slot::load).filter(is_valid);
    TableEntry(record.unwrap_or_else(|| Guard::from_inner(None)))
}

#[inline]
pub fn with_socket<T>(fd: RawFd, work: impl FnOnce(&Rsocket) -> Result<T>) -> Result<T> {
    match find(fd).object() {
        Some(Object::Socket(socket)) => work(socket),
        Some(Object::Set(_)) => Err(Errno::NOTSOCK.into()),
        None => Err(Errno::BADF.into()),
    }
}

pub fn add_socket(
    placeholder: OwnedFd,
    handle: SocketHandle,
    family: AddressFamily,
) -> Result<RawFd> {
    let socket = Rsocket {
        handle,
        family,
        fd: placeholder.as_raw_fd(),
        extras: Mutex::default(),
    };
    add(placeholder, Object::Socket(socket))
}

/// Puts `object` under the placeholder's fd. An object that is there already was given to `close` by
/// mistake, and is closed now. An inherited one is not, since its own fds may be other files' by now.
pub fn add(placeholder: OwnedFd, object: Object) -> Result<RawFd> {
    let (page, place) = locate(placeholder.as_raw_fd()).ok_or(Errno::BADF)?;
    let new_page = || Box::new((0..FIRST_PAGE << page).map(|_| Slot::empty()).collect());
    let record = Arc::new(Record {
        object,
        maker: ForkGeneration::current(),
        identity: identity(placeholder.as_fd())?,
    });
    let earlier = PAGES[page].get_or_init(new_page)[place].swap(Some(record));
    std::mem::forget(earlier.filter(|earlier| !earlier.maker.is_current()));
    Ok(placeholder.into_raw_fd())
}

/// Takes the object out of the table. The caller then owns the placeholder.
pub fn remove(fd: RawFd) -> Option<TableEntry> {
    find(fd).object()?;
    let record = slot(fd)?.swap(None)?;
    Some(TableEntry(Guard::from_inner(Some(record))))
}
