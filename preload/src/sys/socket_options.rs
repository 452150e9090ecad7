//! Copies a TCP socket's options to another, and finds those that the rings cannot follow, by the
//! [table](crate::sys::option_table).

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rustix::net::{SocketType, sockopt};

use super::file::{borrow, open_socket};
use super::option_table::{Home, OptionId, TABLE};
use super::{direct, tcp};

/// This option has a bit for each buffer whose size the program has fixed.
const SO_BUF_LOCK: c_int = 72;
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// The options that the program has set on any native socket, which spares `accept` from reading the
/// rest. A forked child keeps them, as it does the sockets.
static IS_USED_NATIVELY: [AtomicBool; TABLE.len()] = [const { AtomicBool::new(false) }; _];

/// A set of options, with a bit for each entry of the table.
#[derive(Clone, Copy, Default)]
pub struct OptionSet([u64; TABLE.len().div_ceil(64)]);

impl OptionSet {
    pub fn contains(self, id: OptionId) -> bool {
        id.index().is_some_and(|index| self.has_index(index))
    }

    fn has_index(self, index: usize) -> bool {
        self.0[index / 64] & 1 << (index % 64) != 0
    }
}

type Value = ([u8; 16], socklen_t);

fn get(fd: RawFd, OptionId { level, number }: OptionId) -> Option<Value> {
    let (mut value, mut len) = ([0; 16], 16);
    // SAFETY: the kernel writes at most `len` bytes. `SO_GET_FILTER` counts in other units, and is
    // never asked for.
    let result =
        unsafe { direct::getsockopt(fd, level, number, value.as_mut_ptr().cast(), &mut len) };
    (result == 0).then_some((value, len))
}

fn set_number(fd: RawFd, name: c_int, number: c_int) {
    tcp::set_option(fd, SOL_SOCKET, name, &number.to_ne_bytes());
}

/// An option that the socket has, and that the rings cannot follow.
pub fn find_fallback_option(fd: RawFd) -> Option<OptionId> {
    let mut entries = TABLE.iter().filter(|entry| entry.policy.can_be_off());
    let found =
        entries.find(|entry| get(fd, entry.id).is_some_and(|(on, _)| !entry.policy.allows(&on)));
    found.map(|entry| entry.id)
}

/// Tries a call on a new socket of the same family as `fd`.
pub fn try_on_scratch_socket<T>(fd: RawFd, call: impl FnOnce(RawFd) -> T) -> Option<T> {
    let family = sockopt::socket_domain(borrow(fd)).ok()?;
    let scratch = open_socket(family, SocketType::STREAM).ok()?;
    Some(call(scratch.as_raw_fd()))
}

pub fn note_native_use(id: OptionId) {
    if let Some(index) = id.index() {
        IS_USED_NATIVELY[index].store(true, Relaxed);
    }
}

/// Copies the options that a connection in native mode inherits from its listener.
pub fn copy_options(from: RawFd, to: RawFd) {
    copy_chosen(from, to, |index| {
        IS_USED_NATIVELY[index].load(Relaxed) || buffer(TABLE[index].id).is_some()
    });
}

/// For a buffer's size: its bit in `SO_BUF_LOCK`, and the option that sets it past the system's limit.
fn buffer(id: OptionId) -> Option<(c_int, c_int)> {
    match (id.level, id.number) {
        (SOL_SOCKET, SO_SNDBUF) => Some((1, SO_SNDBUFFORCE)),
        (SOL_SOCKET, SO_RCVBUF) => Some((2, SO_RCVBUFFORCE)),
        _ => None,
    }
}

/// Whether the program has fixed this buffer's size. Linux 5.15 is the first that tells.
pub fn is_size_fixed(fd: RawFd, id: OptionId) -> Option<bool> {
    let (bit, _) = buffer(id)?;
    Some(tcp::option::<c_int>(fd, SOL_SOCKET, SO_BUF_LOCK).ok()? & bit != 0)
}

/// Copies one option, and returns whether `to` has the value afterwards. Setting it may take a privilege that
/// the process has given up.
fn copy(from: RawFd, to: RawFd, id: OptionId) -> bool {
    let Some((value, len)) = get(from, id) else {
        return true;
    };
    let is_copied = || get(to, id) == Some((value, len));
    if let Some((_, forced)) = buffer(id) {
        let [doubled, ..]: [c_int; 4] = zerocopy::transmute!(value);
        // Setting a size would end the kernel's tuning of it.
        return is_size_fixed(from, id) != Some(true)
            || [id.number, forced].into_iter().any(|name| {
                set_number(to, name, doubled / 2);
                is_copied()
            });
    }
    is_copied() || {
        let value = &value[..value.len().min(len as usize)];
        tcp::set_option(to, id.level, id.number, value);
        is_copied()
    }
}

/// Returns the options of [`Home::Both`] that `to` refused.
fn copy_chosen(from: RawFd, to: RawFd, is_chosen: impl Fn(usize) -> bool) -> OptionSet {
    let mut refused = OptionSet::default();
    for (index, entry) in TABLE.iter().enumerate() {
        if matches!(entry.home, Home::Proxy | Home::Both)
            && is_chosen(index)
            && !copy(from, to, entry.id)
            && entry.home == Home::Both
        {
            refused.0[index / 64] |= 1 << (index % 64);
        }
    }
    refused
}

/// Copies options, file flags and owner to a socket that replaces another. Returns the options it refused.
pub fn copy_all(from: RawFd, to: RawFd, except: OptionSet) -> OptionSet {
    let refused = copy_chosen(from, to, |index| !except.has_index(index));
    for (get, set) in [
        (F_GETOWN, F_SETOWN),
        (F_GETSIG, F_SETSIG),
        (F_GETFL, F_SETFL),
    ] {
        // SAFETY: these commands take and give plain numbers.
        unsafe { direct::fcntl(to, set, direct::fcntl(from, get, 0) as usize) };
    }
    refused
}

/// Lets the buffer reach the system's limit at once. A low-water mark does that, and fixes no size.
pub fn grow_receive_buffer(fd: RawFd) {
    set_number(fd, SO_RCVLOWAT, c_int::MAX);
    set_number(fd, SO_RCVLOWAT, 1);
}

/// Undoes the options that would hold back a relay's bytes, or signal the program a second time.
pub fn pass_bytes_promptly(fd: RawFd) {
    // SAFETY: this command takes a plain number.
    unsafe { direct::fcntl(fd, F_SETOWN, 0) };
    set_number(fd, SO_PEEK_OFF, -1);
    set_number(fd, SO_RCVLOWAT, 1);
    let _ = sockopt::set_tcp_cork(borrow(fd), false);
    let _ = sockopt::set_tcp_nodelay(borrow(fd), true);
}
