//! Loads libibverbs, and makes calls into it safe inside someone else's process.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use once_cell::race::OnceBox;
use rsocket_sys::clock::{self, MICROSECOND};
use rsocket_sys::generation::generation;
use rsocket_verbs::{Error, Result};
use rustix::io::Errno;
use rustix::thread::nanosleep;

use super::abi::{
    AsyncEvent, CompChannel, Context, Cq, Device, DeviceAttr, Mr, Pd, PortAttr, Qp, QpAttr,
    QpInitAttr,
};
use crate::kernel::abi::GidEntry;

const FILE: &CStr = c"libibverbs.so.1";
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// The library is never unloaded. The cell never blocks, so a forked child can use it too.
static LIBRARY: OnceBox<Library> = OnceBox::new();
/// The fork generation of the process that has a thread listing devices, or zero.
static LISTER: AtomicU32 = AtomicU32::new(0);

type QueryGidTable = unsafe extern "C" fn(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;

/// Declares the functions by symbol version: most have an older one too, with other structures.
macro_rules! functions {
    ($($version:literal $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Since rdma-core 32.
            pub query_gid_table: Option<QueryGidTable>,
        }

        impl Library {
            fn bind(handle: *mut c_void) -> Result<Self> {
                // SAFETY: each type is the one that the header declares for that name and version.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!(stringify!($name), "\0"), $version)?,)*
                        query_gid_table:
                            symbol(handle, "_ibv_query_gid_table\0", c"IBVERBS_1.11").ok(),
                    })
                }
            }
        }
    };
}

functions! {
    c"IBVERBS_1.1" ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    c"IBVERBS_1.1" ibv_free_device_list(*mut *mut Device);
    c"IBVERBS_1.1" ibv_get_device_name(*mut Device) -> *const c_char;
    c"IBVERBS_1.1" ibv_open_device(*mut Device) -> *mut Context;
    c"IBVERBS_1.1" ibv_close_device(*mut Context) -> c_int;
    c"IBVERBS_1.1" ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    c"IBVERBS_1.1" ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    c"IBVERBS_1.1" ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    c"IBVERBS_1.1" ibv_ack_async_event(*mut AsyncEvent);
    c"IBVERBS_1.1" ibv_alloc_pd(*mut Context) -> *mut Pd;
    c"IBVERBS_1.1" ibv_dealloc_pd(*mut Pd) -> c_int;
    c"IBVERBS_1.1" ibv_reg_mr(*mut Pd, *mut c_void, usize, u32) -> *mut Mr;
    c"IBVERBS_1.1" ibv_dereg_mr(*mut Mr) -> c_int;
    c"IBVERBS_1.0" ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    c"IBVERBS_1.0" ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    c"IBVERBS_1.1" ibv_create_cq(*mut Context, c_int, usize, *mut CompChannel, c_int) -> *mut Cq;
    c"IBVERBS_1.1" ibv_destroy_cq(*mut Cq) -> c_int;
    c"IBVERBS_1.1" ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut usize) -> c_int;
    c"IBVERBS_1.1" ibv_ack_cq_events(*mut Cq, u32);
    c"IBVERBS_1.1" ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
    c"IBVERBS_1.1" ibv_modify_qp(*mut Qp, *mut QpAttr, u32) -> c_int;
    c"IBVERBS_1.1" ibv_destroy_qp(*mut Qp) -> c_int;
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        LIBRARY.get_or_try_init(|| Self::load(FILE).map(Box::new))
    }

    fn load(file: &CStr) -> Result<Self> {
        let _guard = CallGuard::begin();
        // SAFETY: the name is a C string, and the library's constructors need nothing of us.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return Err(loader_error());
        }
        Self::bind(handle)
    }

    /// Opens the device with this name. The caller owns the context.
    pub fn open(&self, name: &str) -> Result<*mut Context> {
        let _guard = CallGuard::begin();
        let mut count = 0;
        let list = with_listing_lock(|| {
            // SAFETY: `count` is writable.
            pointer(unsafe { (self.ibv_get_device_list)(&mut count) })
        })?;
        let list = list.map_err(Error::from_call("ibv_get_device_list"))?;
        // SAFETY: the list holds `count` devices with names until it is freed, and an open
        // context keeps its own device.
        let opened = unsafe {
            let mut devices = (0..count as usize).map(|index| *list.add(index));
            let name_of = |device| CStr::from_ptr((self.ibv_get_device_name)(device));
            let device = devices.find(|&device| name_of(device).to_bytes() == name.as_bytes());
            let opened = device.map(|device| pointer((self.ibv_open_device)(device)));
            (self.ibv_free_device_list)(list);
            opened
        };
        let missing =
            || format!("libibverbs has no driver for {name}, or cannot see its file in /dev");
        opened
            .ok_or_else(|| Error::Driver(missing()))?
            .map_err(Error::from_call("ibv_open_device"))
    }
}

/// Runs `list` on one thread at a time. libibverbs lists devices under a global lock, which a fork
/// can leave held for ever, so a child that was forked meanwhile gets an error and does not hang.
fn with_listing_lock<T>(list: impl FnOnce() -> T) -> Result<T> {
    while let Err(lister) = LISTER.compare_exchange(0, generation(), Acquire, Acquire) {
        if lister != generation() {
            let cause = "this process was forked while another thread was inside libibverbs";
            return Err(Error::Driver(cause.to_owned()));
        }
        let _ = nanosleep(&clock::to_timespec(200 * MICROSECOND));
    }
    let listed = list();
    LISTER.store(0, Release);
    Ok(listed)
}

/// # Safety
/// `handle` must come from `dlopen`, `name` end in a zero, and `F` be that function's pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &str, version: &CStr) -> Result<F> {
    // SAFETY: the caller vouches for the handle and the name.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr()) };
    if address.is_null() {
        return Err(loader_error());
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

fn loader_error() -> Error {
    // SAFETY: the text, if any, is a C string that lasts until this thread's next call to the loader.
    let cause = unsafe {
        let text = libc::dlerror();
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    let cause = cause.unwrap_or_default();
    Error::Driver(format!("libibverbs cannot be loaded: {cause}"))
}

/// Turns off thread cancellation, and saves `errno`, during calls into the library. Those reach
/// `read`, `write` and `close`, where a cancellation would unwind through us.
pub struct CallGuard {
    cancellation: c_int,
    errno: *mut c_int,
    saved_errno: c_int,
}

impl CallGuard {
    #[inline]
    pub fn begin() -> Self {
        let mut cancellation = 0;
        // SAFETY: both calls touch only this thread's own state.
        unsafe {
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancellation);
            let errno = libc::__errno_location();
            Self {
                cancellation,
                errno,
                saved_errno: errno.replace(0),
            }
        }
    }
}

impl Drop for CallGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `begin`; the pointer keeps `self` on that thread.
        unsafe {
            pthread_setcancelstate(self.cancellation, &mut 0);
            self.errno.write(self.saved_errno);
        }
    }
}

fn to_errno(code: c_int) -> Errno {
    match code.unsigned_abs() {
        code @ 1..4096 => Errno::from_raw_os_error(code as c_int),
        _ => Errno::INVAL,
    }
}

fn last_errno() -> Errno {
    to_errno(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
}

/// Checks the result of a function that returns null and sets `errno` when it fails.
pub fn pointer<T>(result: *mut T) -> Result<*mut T, Errno> {
    (!result.is_null()).then_some(result).ok_or_else(last_errno)
}

/// Drivers return an error's number with either sign, or -1 and leave it in `errno`.
#[inline]
pub fn status(result: c_int) -> Result<(), Errno> {
    match result {
        0 => Ok(()),
        -1 => Err(last_errno()),
        code => Err(to_errno(code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_function_is_found_at_its_version() {
        assert!(Library::load(FILE).unwrap().query_gid_table.is_some());
    }

    #[test]
    fn a_missing_library_or_function_is_named() {
        let error = |file| Library::load(file).err().unwrap().to_string();
        assert!(
            error(c"libabsent.so.1").starts_with("libibverbs cannot be loaded: libabsent.so.1")
        );
        assert!(error(c"libc.so.6").contains("ibv_get_device_list"));
    }
}
