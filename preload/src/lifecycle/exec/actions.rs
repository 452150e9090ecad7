//! Reads the file actions of a `posix_spawn`, to learn which fds and working directory the child gets. A
//! program may keep its actions for many spawns, so they are read from glibc's own list.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, RawFd};
use std::slice;

use libc::{c_char, c_int, posix_spawn_file_actions_t};
use rsocket_sys::Descriptor;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Result;

use crate::sys;

const DUP2: c_int = 1;
const OPEN: c_int = 2;
const CHDIR: c_int = 3;
const FCHDIR: c_int = 4;

#[repr(C)]
struct List {
    _allocated: c_int,
    used: c_int,
    actions: *const Action,
}

#[repr(C)]
struct Action {
    kind: c_int,
    operands: Operands,
}

#[repr(C)]
union Operands {
    fd: c_int,
    dup2: [c_int; 2],
    open: Open,
    chdir: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Open {
    fd: c_int,
    path: *const c_char,
    _flags_and_mode: [c_int; 2],
}

const _: () = assert!(size_of::<Action>() == 32);

#[derive(Clone, Copy, Default)]
pub struct FileActions<'a>(&'a [Action]);

impl FileActions<'_> {
    /// # Safety
    /// `actions` must be as `posix_spawn` takes it, and outlive the result.
    pub unsafe fn new(actions: *const posix_spawn_file_actions_t) -> Self {
        // SAFETY: the list, if there is one, has `used` actions.
        unsafe {
            match actions.cast::<List>().as_ref() {
                Some(list) if list.used > 0 => {
                    Self(slice::from_raw_parts(list.actions, list.used as usize))
                }
                _ => Self(&[]),
            }
        }
    }

    /// The fds that `dup2` actions give the child, even if they are close-on-exec.
    pub fn copied(self) -> Vec<RawFd> {
        let copies = self.0.iter().filter(|action| action.kind == DUP2);
        // SAFETY: such an action starts with its source.
        copies.map(|action| unsafe { action.operands.fd }).collect()
    }

    /// Opens the child's working directory, unless that is the caller's.
    pub fn open_cwd(self) -> Result<Option<Descriptor>> {
        let is_change = |action: &Action| [CHDIR, FCHDIR].contains(&action.kind);
        let Some(last) = self.0.iter().rposition(is_change) else {
            return Ok(None);
        };
        let (before, Action { kind, operands }) = (Self(&self.0[..last]), &self.0[last]);
        let directory = match *kind {
            // SAFETY: the kind says which operands there are, and glibc owns the path.
            CHDIR => before.open_path(unsafe { CStr::from_ptr(operands.chdir) }),
            // SAFETY: as above.
            _ => before.open_fd(unsafe { operands.fd }),
        };
        directory.map(Some)
    }

    /// Opens the directory that `path` names after these actions.
    fn open_path(self, path: &CStr) -> Result<Descriptor> {
        let cwd = self.open_cwd()?;
        open_directory(cwd.as_ref().map_or(CWD, AsFd::as_fd), path)
    }

    /// Opens the directory that `fd` refers to after these actions.
    fn open_fd(self, mut fd: RawFd) -> Result<Descriptor> {
        for (index, Action { kind, operands }) in self.0.iter().enumerate().rev() {
            // SAFETY: the kind says which operands there are, and glibc owns the path.
            unsafe {
                match *kind {
                    DUP2 if operands.dup2[1] == fd => fd = operands.dup2[0],
                    OPEN if operands.open.fd == fd => {
                        return Self(&self.0[..index])
                            .open_path(CStr::from_ptr(operands.open.path));
                    }
                    _ => {}
                }
            }
        }
        open_directory(sys::borrow(fd), c".")
    }
}

fn open_directory(from: impl AsFd, path: &CStr) -> Result<Descriptor> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(from, path, flags, Mode::empty()).map(Descriptor::transient)
}
