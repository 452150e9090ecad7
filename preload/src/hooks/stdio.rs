//! stdio and POSIX AIO, whose reads and writes reach the kernel from inside libc, where no hook sees them. A
//! socket that is given to either falls back to TCP for good.

use libc::{FILE, aiocb, c_char, c_int, c_void, sigevent};

use super::opening::Opener;
use super::send;
use crate::fd::streams;
use crate::lifecycle::{fd_room, fds};
use crate::registry::table;
use crate::runtime::stack;
use crate::stats::reason::Reason;
use crate::sys::errno;

type Text = *mut c_char;
/// A `va_list` is passed as a pointer on both architectures.
type VaList = *mut c_void;

unsafe fn fd_of(stream: *mut FILE) -> Option<c_int> {
    // SAFETY: the program gave an open stream, if any.
    errno::kept(|| Some(unsafe { libc::fileno(stream.as_mut()?) }))
}

/// Runs a call that opens a stream on a new fd, and retries it if the library's private fds caused `EMFILE`.
#[inline(always)]
pub unsafe fn opening(open: impl Fn() -> *mut FILE) -> *mut FILE {
    // SAFETY: the call returns an open stream or null.
    unsafe {
        let stream = note_opened(Opener::Pointer.run([0; 5], || open() as usize) as *mut FILE);
        fd_of(stream).into_iter().for_each(fd_room::note_new);
        stream
    }
}

/// Records a stream that libc has just opened, unless it is null, and passes it on.
unsafe fn note_opened(stream: *mut FILE) -> *mut FILE {
    // SAFETY: the stream is open.
    if let Some(fd) = unsafe { fd_of(stream) } {
        errno::kept(|| streams::note_opened(fd));
    }
    stream
}

/// Runs a call that closes the stream's fd, whatever file that is by now.
unsafe fn closing<T>(stream: *mut FILE, close: impl FnOnce() -> T) -> T {
    // SAFETY: the program gave an open stream, if any.
    let fd = unsafe { fd_of(stream) };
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

/// Formats the text in memory and writes it through the hook, which libc's `dprintf` would bypass.
unsafe fn print(fd: c_int, format: impl FnOnce(*mut Text) -> c_int) -> c_int {
    let mut text = std::ptr::null_mut();
    let len = format(&mut text);
    let Ok(whole) = usize::try_from(len) else {
        return len;
    };
    let mut done = 0;
    // SAFETY: libc has made `whole` bytes of text, which are ours to free.
    unsafe {
        while done < whole
            && let len @ 0.. = send::write(fd, text.add(done).cast(), whole - done)
        {
            done += len as usize;
        }
        errno::kept(|| libc::free(text.cast()));
    }
    if done == whole { len } else { -1 }
}

unsafe extern "C" {
    fn vasprintf(text: *mut Text, format: *const c_char, list: VaList) -> c_int;
    fn __vasprintf_chk(text: *mut Text, flag: c_int, format: *const c_char, list: VaList) -> c_int;
}

unsafe fn prepare_aio(request: *const aiocb) {
    // SAFETY: the program gave this request, if any.
    if let Some(request) = unsafe { request.as_ref() } {
        fds::leave_hooks(request.aio_fildes, Reason::Feature("asynchronous I/O"));
    }
}

hooks!(
    /// Even a stream that only writes needs any proxy socket from the start, since it could not change to one later.
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
        fds::leave_hooks(fd, Reason::STDIO);
        note_opened(forward!())
    }

    fn _IO_file_attach(stream: *mut FILE, fd: c_int) -> *mut FILE {
        fds::leave_hooks(fd, Reason::STDIO);
        note_opened(forward!())
    }

    #[also(setmntent)]
    fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE {
        opening(|| forward!())
    }

    fn tmpfile() -> *mut FILE {
        opening(|| forward!())
    }

    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        // A failure closes the stream, so there is no second try.
        fd_room::reserve(1);
        note_opened(closing(stream, || forward!()))
    }

    #[also(pclose, endmntent)]
    fn fclose(stream: *mut FILE) -> c_int {
        closing(stream, || forward!())
    }

    fn vdprintf(fd: c_int, format: *const c_char, list: VaList) -> c_int {
        match table::is_socket(fd) {
            true => print(fd, |text| vasprintf(text, format, list)),
            false => forward!(),
        }
    }

    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, list: VaList) -> c_int {
        match table::is_socket(fd) {
            true => print(fd, |text| __vasprintf_chk(text, flag, format, list)),
            false => forward!(),
        }
    }

    #[also(aio_write)]
    fn aio_read(request: *mut aiocb) -> c_int {
        prepare_aio(request);
        forward!()
    }

    #[also(lio_listio__old)]
    fn lio_listio(
        mode: c_int,
        list: *const *mut aiocb,
        count: c_int,
        event: *mut sigevent,
    ) -> c_int {
        (0..count.max(0) as usize).for_each(|index| prepare_aio(*list.add(index)));
        forward!()
    }
);

// libc keeps this copy of `freopen` at another address, so it is not found as an alias.
register!(Libc, freopen64 => freopen);
