//! `getsockopt`, `setsockopt` and `ioctl`. The kernel knows nothing of the bytes on a ring, so these hooks
//! correct its answers, and pass the program's settings on to [`crate::socket`].

use std::{ptr, slice};

use libc::{c_int, c_uint, c_ulong, c_void, socklen_t};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::addresses::real_option;
use crate::lifecycle::inherited;
use crate::registry::table;
use crate::runtime::real;
use crate::socket::{ioctl as ioctls, note_listener_option, tcp_info};
use crate::sys::errno::{from_c, to_c};
use crate::sys::option_table::{OptionId, Policy};
use crate::sys::tcp;

/// Whether an `ioctl` request neither reports nor changes the bytes waiting to be read.
fn is_harmless(request: c_ulong) -> bool {
    // The upper half gives the argument's size, as in `SIOCGSTAMP_NEW`.
    let is_about_interfaces = (0x8901..=0x89ff).contains(&(request as u16));
    let is_for_terminals = (0x5401..=0x54ff).contains(&request);
    // `FIBMAP` and `FIGETBSZ`, then the types of `FS_IOC_GETFLAGS`, `FIFREEZE`, `FICLONE` and `FS_IOC_GETFSUUID`.
    let is_for_file_systems =
        matches!(request, 1 | 2) || matches!((request >> 8) as u8, b'f' | b'X' | 0x94 | 0x15);
    is_about_interfaces || is_for_terminals || is_for_file_systems
}

/// Enough of an option's value to tell whether it turns the option off.
unsafe fn start_of_value<'a>(id: OptionId, value: *const c_void, len: socklen_t) -> &'a [u8] {
    if value.is_null() || matches!(id.rules().0, Policy::Harmless | Policy::Emulated) {
        return &[];
    }
    // SAFETY: the program gave `len` bytes.
    unsafe { slice::from_raw_parts(value.cast(), size_of::<c_int>().min(len as usize)) }
}

system_calls!(
    fn setsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *const c_void,
        len: socklen_t,
    ) -> c_int {
        let kernel = |fd| from_c(real::setsockopt(fd, level, name, value, len));
        let id = OptionId::new(level, name);
        let given = || start_of_value(id, value, len);
        to_c(|| match table::socket(fd) {
            Some(socket) => socket.set_option(fd, id, given(), kernel),
            None => kernel(fd).inspect(|_| {
                table::listener(fd).inspect(|listener| note_listener_option(listener, id, given()));
            }),
        }) as c_int
    }

    fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: *mut socklen_t,
    ) -> c_int {
        let kernel = |fd| real::getsockopt(fd, level, name, value, len);
        if let Some(result) = real_option(fd, (level, name), (value, len), || kernel(fd)) {
            return result;
        }
        let correct_tcp_info = |socket| {
            if (level, name) == (libc::IPPROTO_TCP, libc::TCP_INFO) && *len > 0 {
                let info = slice::from_raw_parts_mut(value.cast(), *len as usize);
                tcp_info::correct(fd, socket, info);
            }
        };
        let Some(socket) = table::socket(fd) else {
            let result = kernel(fd);
            if result == 0 && inherited::has_any() {
                correct_tcp_info(None);
            }
            return result;
        };
        let probe = |fd| from_c(real::getsockopt(fd, level, name, ptr::null_mut(), &mut 0));
        to_c(|| {
            let id = OptionId::new(level, name);
            // The kernel checks the arguments, and sets the length.
            let done = socket.get_option(fd, id, |fd| from_c(kernel(fd)), probe)?;
            correct_tcp_info(Some(&*socket));
            if level == libc::SOL_SOCKET
                && let Some(own) = socket.own_option(name).filter(|_| *len > 0)
            {
                let len = (*len as usize).min(size_of_val(&own));
                ptr::copy_nonoverlapping(own.as_bytes().as_ptr(), value.cast(), len);
            }
            Ok(done)
        }) as c_int
    }

    #[hook(only_if(table::is_socket(fd)))]
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        let Some(socket) = table::socket(fd) else {
            return forward!();
        };
        let kernel = || from_c(forward!());
        let value = argument.cast::<c_int>();
        let is_on = || !value.is_null() && value.read_unaligned() != 0;
        to_c(|| match c_ulong::from(request as c_uint) {
            libc::FIONBIO => socket.set_flags(false, kernel),
            libc::FIOASYNC => socket.set_flags(is_on(), kernel),
            libc::FIONREAD => {
                let mut socket = socket.lock_and_take_proxy();
                if !socket.reads_ring() || value.is_null() {
                    return kernel();
                }
                value.write_unaligned(ioctls::readable_bytes(&mut socket) as c_int);
                Ok(0)
            }
            tcp::SIOCATMARK => {
                if ioctls::at_mark(&socket, kernel)? {
                    value.write_unaligned(0);
                }
                Ok(0)
            }
            request @ (libc::TIOCOUTQ | tcp::SIOCOUTQNSD) => kernel().inspect(|_| {
                let queued = tcp_info::output_queue(fd, &socket, request == tcp::SIOCOUTQNSD);
                queued.inspect(|&bytes| value.write_unaligned(bytes as c_int));
            }),
            request if is_harmless(request) => {
                socket.take_proxy();
                kernel()
            }
            request => {
                let probe = |fd| from_c(real::ioctl(fd, request, ptr::null_mut()));
                let is_refused =
                    |fd| !matches!(probe(fd), Ok(_) | Err(Errno::FAULT | Errno::NOTCONN));
                ioctls::unknown(&socket, request as u32, is_refused, kernel)
            }
        }) as c_int
    }
);

hooks!(
    fn sockatmark(fd: c_int) -> c_int {
        let mut is_at_mark: c_int = 0;
        let result = ioctl(fd, tcp::SIOCATMARK, (&raw mut is_at_mark).cast());
        if result == 0 { is_at_mark } else { -1 }
    }
);
