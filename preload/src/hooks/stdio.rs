//! The parts of libc that reach the kernel without a call that we could hook: stdio and `aio`.

use libc::{FILE, aiocb, c_char, c_int, c_void, sigevent};

use super::opening::Makes;
use crate::fd::streams;
use crate::lifecycle::{fd_room, fds};
use crate::registry::table;
use crate::runtime::{real, stack};
use crate::stats::reason::Reason;
use crate::sys::errno;

unsafe fn descriptor_of(stream: *mut FILE) -> Option<c_int> {
    // SAFETY: the program gave an open stream, if any.
    errno::kept(|| Some(unsafe { libc::fileno(stream.as_mut()?) }))
}

/// Runs a call that opens a stream on a new descriptor, again if that has failed for lack of numbers.
#[inline(always)]
pub unsafe fn opening(open: impl Fn() -> *mut FILE) -> *mut FILE {
    // SAFETY: the call returns an open stream or null.
    unsafe {
        let stream = opened(Makes::Pointer.run([0; 5], || open() as usize) as *mut FILE);
        descriptor_of(stream)
            .into_iter()
            .for_each(fd_room::note_new);
        stream
    }
}

/// Takes a stream that libc has just opened, or null.
unsafe fn opened(stream: *mut FILE) -> *mut FILE {
    // SAFETY: it is open.
    if let Some(fd) = unsafe { descriptor_of(stream) } {
        errno::kept(|| streams::note_opened(fd));
    }
    stream
}

/// Runs a call that closes the stream's descriptor, whatever file that is by now.
unsafe fn closing<T>(stream: *mut FILE, close: impl FnOnce() -> T) -> T {
    // SAFETY: the program gave an open stream, if any.
    let fd = unsafe { descriptor_of(stream) };
    fd.inspect(|&fd| streams::note_closed(fd));
    closing_fd(fd, close)
}

/// Runs a call in which libc closes `fd` by itself.
pub fn closing_fd<T>(fd: Option<c_int>, close: impl FnOnce() -> T) -> T {
    let Some(fd) = fd.filter(|&fd| crate::fd::tags::get(fd) != 0) else {
        return close();
    };
    let _closing = stack::DropOnOurStack::new(stack::run(|| fds::untrack(fd)));
    close()
}

/// libc's `dprintf` would write past the hooks, so the text is made first.
unsafe fn print(fd: c_int, format: impl FnOnce(*mut *mut c_char) -> c_int) -> c_int {
    let mut text = std::ptr::null_mut();
    let len = format(&mut text);
    let Ok(whole) = usize::try_from(len) else {
        return len;
    };
    let mut done = 0;
    // SAFETY: libc has made `whole` bytes of text, which are ours to free.
    unsafe {
        while done < whole
            && let Ok(written) =
                usize::try_from(super::send::write(fd, text.add(done).cast(), whole - done))
        {
            done += written;
        }
        errno::kept(|| libc::free(text.cast()));
    }
    if done == whole { len } else { -1 }
}

unsafe extern "C" {
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, arguments: *mut c_void) -> c_int;
    fn __vasprintf_chk(
        text: *mut *mut c_char,
        flag: c_int,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int;
}

unsafe fn hand_back_request(request: *const aiocb) {
    // SAFETY: the program gave this request, if any.
    if let Some(request) = unsafe { request.as_ref() } {
        fds::leave_hooks(request.aio_fildes, Reason::Feature("asynchronous I/O"));
    }
}

unsafe fn hand_back_requests(requests: *const *mut aiocb, count: c_int) {
    // SAFETY: the program gave that many requests.
    (0..count.max(0) as usize).for_each(|index| unsafe { hand_back_request(*requests.add(index)) });
}

hooks! {
    /// Even a writer must have any stand-in from the start, since it could not change to one later.
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
        fds::leave_hooks(fd, Reason::STDIO);
        opened(real::fdopen(fd, mode))
    }

    fn _IO_file_attach(stream: *mut FILE, fd: c_int) -> *mut FILE {
        fds::leave_hooks(fd, Reason::STDIO);
        opened(real::_IO_file_attach(stream, fd))
    }

    fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE {
        opening(|| real::fopen(path, mode))
    }

    fn setmntent(path: *const c_char, mode: *const c_char) -> *mut FILE {
        opening(|| real::setmntent(path, mode))
    }

    fn tmpfile() -> *mut FILE {
        opening(|| real::tmpfile())
    }

    fn freopen | freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        // A failure closes the stream, so there is no second try.
        fd_room::reserve(1);
        opened(closing(stream, || real::freopen(path, mode, stream)))
    }

    fn fclose(stream: *mut FILE) -> c_int {
        closing(stream, || real::fclose(stream))
    }

    fn pclose(stream: *mut FILE) -> c_int {
        closing(stream, || real::pclose(stream))
    }

    fn endmntent(stream: *mut FILE) -> c_int {
        closing(stream, || real::endmntent(stream))
    }

    /// A `va_list` is passed as a pointer on both architectures.
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        match table::is_socket(fd) {
            true => print(fd, |text| vasprintf(text, format, arguments)),
            false => real::vdprintf(fd, format, arguments),
        }
    }

    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        match table::is_socket(fd) {
            true => print(fd, |text| __vasprintf_chk(text, flag, format, arguments)),
            false => real::__vdprintf_chk(fd, flag, format, arguments),
        }
    }

    fn aio_read(request: *mut aiocb) -> c_int {
        hand_back_request(request);
        real::aio_read(request)
    }

    fn aio_write(request: *mut aiocb) -> c_int {
        hand_back_request(request);
        real::aio_write(request)
    }

    fn lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, notice: *mut sigevent) -> c_int {
        hand_back_requests(requests, count);
        real::lio_listio(mode, requests, count, notice)
    }

    fn lio_listio__old(mode: c_int, requests: *const *mut aiocb, count: c_int, notice: *mut sigevent) -> c_int {
        hand_back_requests(requests, count);
        real::lio_listio__old(mode, requests, count, notice)
    }
}
