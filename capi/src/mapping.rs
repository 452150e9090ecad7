//! `riomap`, `riounmap` and `riowrite`: the program's memory, which the peer writes directly.

use std::ptr::NonNull;

use libc::{c_int, c_void, off_t, size_t, ssize_t};
use rsocket_core::engine::native::{Error, Result};
use rsocket_verbs::Window;
use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};

use crate::arguments::items;
use crate::boundary::{call, waiting_call};
use crate::table::{Mapping, Rsocket, with_socket};
use crate::transfer::wait_limit;

/// Faults the pages in and fails where a NIC's registration would, so that no later copy crashes.
fn check_writable(start: NonNull<u8>, len: usize) -> Result<()> {
    let before = start.addr().get() % rustix::param::page_size();
    let first_page = start.as_ptr().wrapping_sub(before).cast();
    let len = len.checked_add(before).ok_or(Errno::FAULT)?;
    // SAFETY: neither call changes what the memory holds.
    let checked = unsafe {
        match madvise(first_page, 0, Advice::LinuxPopulateWrite) {
            Ok(()) => madvise(first_page, len, Advice::LinuxPopulateWrite),
            // Before Linux 5.14 we can tell only that it is mapped.
            Err(_) => msync(first_page, len, MsyncFlags::ASYNC),
        }
    };
    checked.map_err(|_| Error::caused(Errno::FAULT, "the memory is not all mapped and writable"))
}

/// # Safety
/// The memory must not be freed while it is mapped.
unsafe fn map(socket: &Rsocket, start: NonNull<u8>, len: usize, offset: u64) -> Result<()> {
    // The check is outside the lock, since it can take long. A length that is too great is refused below.
    if !socket.handle.lock()?.is_on_nic() && u32::try_from(len).is_ok() {
        check_writable(start, len)?;
    }
    let (mut state, mut extras) = socket.lock_with_extras()?;
    // SAFETY: the memory is checked above or by the NIC before any use, and the caller keeps it.
    let slot = Some(state.map_memory(offset, unsafe { Window::new(start, len) })?);
    let range = (start.addr().get(), len);
    extras.mappings.push(Mapping { range, slot });
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn riomap(
    fd: c_int,
    memory: *mut c_void,
    len: size_t,
    protection: c_int,
    _flags: c_int,
    offset: off_t,
) -> off_t {
    let map = |socket: &Rsocket| {
        let start = NonNull::new(memory.cast()).ok_or(Errno::FAULT)?;
        let offset = match offset {
            -1 => memory.addr() as off_t,
            0.. => offset,
            _ => return Err(Errno::INVAL.into()),
        };
        match protection {
            // SAFETY: the caller's promise.
            libc::PROT_WRITE => unsafe { map(socket, start, len, offset as u64) }?,
            // In librdmacm this registers memory that no call then uses.
            libc::PROT_NONE => {
                let (range, slot) = ((memory.addr(), len), None);
                (socket.lock_with_extras()?.1.mappings).push(Mapping { range, slot });
            }
            _ => {
                let cause = "the protection is PROT_WRITE or PROT_NONE";
                return Err(Error::caused(Errno::INVAL, cause));
            }
        }
        Ok(offset)
    };
    call("riomap", || with_socket(fd, map))
}

#[unsafe(no_mangle)]
extern "C" fn riounmap(fd: c_int, memory: *mut c_void, len: size_t) -> c_int {
    let unmap = |socket: &Rsocket| {
        let (mut state, mut extras) = socket.lock_with_extras()?;
        let is_it = |mapping: &Mapping| mapping.range == (memory.addr(), len);
        let index = extras.mappings.iter().position(is_it).ok_or(Errno::INVAL)?;
        if let Some(slot) = extras.mappings.remove(index).slot {
            state.unmap(slot);
        }
        Ok(0)
    };
    call("riounmap", || with_socket(fd, unmap))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn riowrite(
    fd: c_int,
    bytes: *const c_void,
    len: size_t,
    offset: off_t,
    flags: c_int,
) -> size_t {
    let write = |socket: &Rsocket| {
        // SAFETY: the caller's promise.
        let bytes = unsafe { items(bytes.cast(), len) }?;
        let written = (socket.handle).write_mapped(offset as u64, bytes, wait_limit(flags))?;
        Ok(written as ssize_t)
    };
    waiting_call("riowrite", || with_socket(fd, write)) as size_t
}
