//! Calls that read directories. They [hide](fd_listing) the library's private fds from `/proc/self/fd`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;

use libc::{DIR, dirent64, off_t};

use crate::fd::tags;
use crate::lifecycle::fd_listing;
use crate::sys;

/// An entry's name and `d_type`. The entry may be shorter than `dirent64`, so no reference to it is made.
unsafe fn name_and_kind<'a>(entry: *const dirent64) -> (&'a CStr, u8) {
    // SAFETY: the kernel wrote this entry, with a NUL-terminated name.
    unsafe {
        let bytes = entry.cast::<u8>();
        let name = CStr::from_ptr(bytes.add(offset_of!(dirent64, d_name)).cast());
        (name, *bytes.add(offset_of!(dirent64, d_type)))
    }
}

#[inline(never)]
unsafe fn is_hidden(directory: *mut DIR, entry: *const dirent64) -> bool {
    // SAFETY: libc has just read the entry from that directory.
    unsafe {
        let (name, kind) = name_and_kind(entry);
        fd_listing::is_hidden(libc::dirfd(directory), name, kind)
    }
}

/// The layouts of the kernel's entries. They differ only after the length.
#[derive(Clone, Copy)]
pub enum Layout {
    Dirent64,
    /// The name comes first, and the kind is in the last byte.
    #[cfg(target_arch = "x86_64")]
    Dirent,
}

/// Runs a call that fills `buffer` with entries, and removes the hidden ones. Repeats it if all were hidden,
/// since an empty result would mean the end of the directory.
pub unsafe fn read_entries(
    (directory, buffer): (c_int, *mut c_void),
    layout: Layout,
    read: impl Fn() -> isize,
) -> isize {
    loop {
        let filled = read();
        if filled <= 0 || !tags::has_had_private() {
            return filled;
        }
        let (buffer, mut at, mut kept) = (buffer.cast::<u8>(), 0, 0);
        while at < filled as usize {
            // SAFETY: the kernel has filled that much of the buffer with whole entries.
            unsafe {
                let entry = buffer.add(at);
                let len = entry.add(offset_of!(dirent64, d_reclen)).cast::<u16>();
                let len = usize::from(len.read_unaligned());
                let (name, kind) = match layout {
                    Layout::Dirent64 => name_and_kind(entry.cast()),
                    #[cfg(target_arch = "x86_64")]
                    Layout::Dirent => {
                        let name = entry.add(offset_of!(dirent64, d_type));
                        (CStr::from_ptr(name.cast()), *entry.add(len - 1))
                    }
                };
                if !fd_listing::is_hidden(directory, name, kind) {
                    entry.copy_to(buffer.add(kept), len);
                    kept += len;
                }
                at += len;
            }
        }
        if kept > 0 {
            return kept as isize;
        }
    }
}

/// Removes the hidden entries from the list that `scandir` has made of `path`. Returns how many are left.
pub unsafe fn filter_list(
    (start, path): (c_int, *const c_char),
    list: *const *mut *mut dirent64,
    count: usize,
) -> usize {
    let start = match start {
        libc::AT_FDCWD => rustix::fs::CWD,
        fd => sys::borrow(fd),
    };
    let mut kept = 0;
    for index in 0..count as c_int as usize {
        // SAFETY: libc has made a list of that many entries, each from `malloc`.
        unsafe {
            let entry = *(*list).add(index);
            let (name, kind) = name_and_kind(entry);
            if fd_listing::is_hidden_at(start, CStr::from_ptr(path), name, kind) {
                libc::free(entry.cast());
            } else {
                *(*list).add(kept) = entry;
                kept += 1;
            }
        }
    }
    kept
}

hooks!(
    fn readdir(directory: *mut DIR) -> *mut dirent64 {
        loop {
            let entry = forward!();
            if entry.is_null() || !tags::has_had_private() || !is_hidden(directory, entry) {
                return entry;
            }
        }
    }

    fn readdir_r(directory: *mut DIR, entry: *mut dirent64, result: *mut *mut dirent64) -> c_int {
        loop {
            let error = forward!();
            if error != 0 || (*result).is_null() || !is_hidden(directory, entry) {
                return error;
            }
        }
    }

    fn getdents64(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
        read_entries((fd, buffer), Layout::Dirent64, || forward!())
    }

    fn getdirentries(fd: c_int, buffer: *mut c_void, len: usize, position: *mut off_t) -> isize {
        read_entries((fd, buffer), Layout::Dirent64, || forward!())
    }
);
