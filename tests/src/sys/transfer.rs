//! Every libc call that moves bytes through a socket.

use super::{Errno, Fd, Result, count};
use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, sockaddr, socklen_t};
use std::ptr::{self, null_mut};

// What `_FORTIFY_SOURCE` compiles the plain calls to.
unsafe extern "C" {
    fn __read_chk(fd: c_int, buffer: *mut c_void, length: usize, room: usize) -> isize;
    fn __recv_chk(
        fd: c_int,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
    ) -> isize;
    fn __recvfrom_chk(
        fd: c_int,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_length: *mut socklen_t,
    ) -> isize;
}

#[derive(Clone, Copy, Debug)]
pub enum SendCall {
    Write,
    Send,
    Sendto,
    Writev,
    Pwritev2,
    Sendmsg,
    Sendmmsg,
    SyscallWrite,
    SyscallSendmsg,
}

impl SendCall {
    pub const ALL: [Self; 9] = {
        use SendCall::*;
        [
            Write,
            Send,
            Sendto,
            Writev,
            Pwritev2,
            Sendmsg,
            Sendmmsg,
            SyscallWrite,
            SyscallSendmsg,
        ]
    };
}

#[derive(Clone, Copy, Debug)]
pub enum RecvCall {
    Read,
    ReadChk,
    Recv,
    RecvChk,
    Recvfrom,
    RecvfromChk,
    Readv,
    Preadv2,
    Recvmsg,
    Recvmmsg,
    SyscallRead,
    SyscallRecvmsg,
}

impl RecvCall {
    pub const ALL: [Self; 12] = {
        use RecvCall::*;
        [
            Read,
            ReadChk,
            Recv,
            RecvChk,
            Recvfrom,
            RecvfromChk,
            Readv,
            Preadv2,
            Recvmsg,
            Recvmmsg,
            SyscallRead,
            SyscallRecvmsg,
        ]
    };
}

fn part(start: *const u8, length: usize) -> iovec {
    iovec {
        iov_base: start.cast_mut().cast(),
        iov_len: length,
    }
}

/// Cuts a buffer in two with an empty part between, which vector calls must step over.
fn scatter(start: *const u8, length: usize) -> [iovec; 3] {
    let cut = length / 3;
    [
        part(start, cut),
        part(ptr::null(), 0),
        part(start.wrapping_add(cut), length - cut),
    ]
}

fn message(parts: &mut [iovec]) -> mmsghdr {
    // SAFETY: integers and null pointers are all valid as zero.
    let mut header: msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
    mmsghdr {
        msg_hdr: header,
        msg_len: 0,
    }
}

fn one_message_each(parts: &mut [iovec]) -> Vec<mmsghdr> {
    parts.chunks_mut(1).map(message).collect()
}

fn lengths(messages: &[mmsghdr]) -> Vec<usize> {
    messages
        .iter()
        .map(|message| message.msg_len as usize)
        .collect()
}

/// A control message that holds one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: c_int,
}

impl Fd {
    pub fn send(&self, data: &[u8], flags: c_int) -> Result<usize> {
        // SAFETY: the pointer and length come from one slice.
        count(unsafe { libc::send(self.0, data.as_ptr().cast(), data.len(), flags) })
    }

    pub fn recv(&self, buffer: &mut [u8], flags: c_int) -> Result<usize> {
        // SAFETY: the pointer and length come from one slice.
        count(unsafe { libc::recv(self.0, buffer.as_mut_ptr().cast(), buffer.len(), flags) })
    }

    pub fn send_by(&self, call: SendCall, data: &[u8]) -> Result<usize> {
        let (fd, start, length) = (self.0, data.as_ptr().cast::<c_void>(), data.len());
        let mut parts = scatter(data.as_ptr(), length);
        let mut batch = message(&mut parts);
        let header = batch.msg_hdr;
        // SAFETY: every pointer describes `data`, which is only read, or a local above.
        count(unsafe {
            match call {
                SendCall::Write => libc::write(fd, start, length),
                SendCall::Send => libc::send(fd, start, length, 0),
                SendCall::Sendto => libc::sendto(fd, start, length, 0, ptr::null(), 0),
                SendCall::Writev => libc::writev(fd, header.msg_iov, 3),
                SendCall::Pwritev2 => libc::pwritev2(fd, header.msg_iov, 3, -1, 0),
                SendCall::Sendmsg => libc::sendmsg(fd, &header, 0),
                SendCall::Sendmmsg => match libc::sendmmsg(fd, &mut batch, 1, 0) {
                    1 => batch.msg_len as isize,
                    other => other as isize,
                },
                SendCall::SyscallWrite => libc::syscall(libc::SYS_write, fd, start, length) as _,
                SendCall::SyscallSendmsg => libc::syscall(libc::SYS_sendmsg, fd, &header, 0) as _,
            }
        })
    }

    pub fn recv_by(&self, call: RecvCall, buffer: &mut [u8]) -> Result<usize> {
        let (fd, length) = (self.0, buffer.len());
        let start = buffer.as_mut_ptr().cast::<c_void>();
        let mut parts = scatter(start.cast(), length);
        let mut batch = message(&mut parts);
        let mut header = batch.msg_hdr;
        // SAFETY: every pointer describes `buffer` or a local above.
        count(unsafe {
            match call {
                RecvCall::Read => libc::read(fd, start, length),
                RecvCall::ReadChk => __read_chk(fd, start, length, length),
                RecvCall::Recv => libc::recv(fd, start, length, 0),
                RecvCall::RecvChk => __recv_chk(fd, start, length, length, 0),
                RecvCall::Recvfrom => libc::recvfrom(fd, start, length, 0, null_mut(), null_mut()),
                RecvCall::RecvfromChk => {
                    __recvfrom_chk(fd, start, length, length, 0, null_mut(), null_mut())
                }
                RecvCall::Readv => libc::readv(fd, header.msg_iov, 3),
                RecvCall::Preadv2 => libc::preadv2(fd, header.msg_iov, 3, -1, 0),
                RecvCall::Recvmsg => libc::recvmsg(fd, &mut header, 0),
                RecvCall::Recvmmsg => match libc::recvmmsg(fd, &mut batch, 1, 0, null_mut()) {
                    1 => batch.msg_len as isize,
                    other => other as isize,
                },
                RecvCall::SyscallRead => libc::syscall(libc::SYS_read, fd, start, length) as _,
                RecvCall::SyscallRecvmsg => {
                    libc::syscall(libc::SYS_recvmsg, fd, &mut header, 0) as _
                }
            }
        })
    }

    /// Returns the length of each message sent.
    pub fn sendmmsg(&self, data: &[&[u8]]) -> Result<Vec<usize>> {
        let mut parts: Vec<_> = data
            .iter()
            .map(|one| part(one.as_ptr(), one.len()))
            .collect();
        let mut batch = one_message_each(&mut parts);
        // SAFETY: each message describes one of `data`, which is only read.
        let sent = unsafe { libc::sendmmsg(self.0, batch.as_mut_ptr(), batch.len() as _, 0) };
        Ok(lengths(&batch[..count(sent)?]))
    }

    /// Receives into `buffer` as messages of `size` bytes, and returns the length of each.
    pub fn recvmmsg(&self, buffer: &mut [u8], size: usize, flags: c_int) -> Result<Vec<usize>> {
        let pieces = buffer.chunks_mut(size);
        let mut parts: Vec<_> = pieces
            .map(|one| part(one.as_mut_ptr(), one.len()))
            .collect();
        let mut batch = one_message_each(&mut parts);
        let (first, room) = (batch.as_mut_ptr(), batch.len() as _);
        // SAFETY: each message describes its own piece of `buffer`.
        let received = unsafe { libc::recvmmsg(self.0, first, room, flags, null_mut()) };
        Ok(lengths(&batch[..count(received)?]))
    }

    pub fn sendfile(&self, file: &Fd, offset: Option<&mut i64>, length: usize) -> Result<usize> {
        let offset = offset.map_or(null_mut(), ptr::from_mut);
        // SAFETY: the offset is null or an exclusive reference.
        count(unsafe { libc::sendfile(self.0, file.0, offset, length) })
    }

    pub fn splice_to(&self, sink: &Fd, length: usize, flags: c_uint) -> Result<usize> {
        self.splice_at(sink, [None, None], length, flags)
    }

    /// The offsets are the source's, then the sink's.
    pub fn splice_at(
        &self,
        sink: &Fd,
        mut offsets: [Option<i64>; 2],
        length: usize,
        flags: c_uint,
    ) -> Result<usize> {
        let [from, to] = offsets
            .each_mut()
            .map(|offset| offset.as_mut().map_or(null_mut(), ptr::from_mut));
        // SAFETY: each offset is null or a local.
        count(unsafe { libc::splice(self.0, from, sink.0, to, length, flags) })
    }

    /// Reads in one of libc's own threads, and waits for the result.
    pub fn aio_read(&self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: integers and null pointers are all valid as zero.
        let mut request: libc::aiocb = unsafe { std::mem::zeroed() };
        (request.aio_buf, request.aio_nbytes) = (buffer.as_mut_ptr().cast(), buffer.len());
        request.aio_fildes = self.0;
        request.aio_sigevent.sigev_notify = libc::SIGEV_NONE;
        let request = &raw mut request;
        // SAFETY: the request and its buffer outlive the read, which has ended when the loop does.
        unsafe {
            count(libc::aio_read(request))?;
            while libc::aio_error(request) == libc::EINPROGRESS {
                libc::aio_suspend(&request.cast_const(), 1, ptr::null());
            }
            Errno(libc::aio_error(request)).make_current();
            count(libc::aio_return(request))
        }
    }

    /// Sends `descriptor` through this Unix socket, by `SCM_RIGHTS`.
    pub fn send_descriptor(&self, descriptor: &Fd) -> Result<()> {
        // SAFETY: `carry` describes only its own locals.
        carry(descriptor.0, |carrier| unsafe {
            libc::sendmsg(self.0, carrier, 0)
        })
        .map(drop)
    }

    pub fn recv_descriptor(&self) -> Result<Fd> {
        // SAFETY: `carry` describes only its own locals.
        let number = carry(-1, |carrier| unsafe {
            libc::recvmsg(self.0, carrier, libc::MSG_CMSG_CLOEXEC)
        })?;
        assert_ne!(number, -1, "no descriptor arrived");
        Ok(Fd(number))
    }

    /// Passes `descriptor` from this Unix socket to its peer, `receiver`.
    pub fn pass_descriptor(&self, descriptor: &Fd, receiver: &Fd) -> Result<Fd> {
        self.send_descriptor(descriptor)?;
        receiver.recv_descriptor()
    }
}

/// Gives `call` a message of one byte and `descriptor`, and returns the descriptor left in it.
fn carry(descriptor: c_int, call: impl FnOnce(&mut msghdr) -> isize) -> Result<c_int> {
    let header = libc::cmsghdr {
        cmsg_len: size_of::<libc::cmsghdr>() + size_of::<c_int>(),
        cmsg_level: libc::SOL_SOCKET,
        cmsg_type: libc::SCM_RIGHTS,
    };
    let mut rights = Rights { header, descriptor };
    let mut byte = 0;
    let mut parts = [part(&raw mut byte, 1)];
    let mut carrier = message(&mut parts).msg_hdr;
    carrier.msg_control = (&raw mut rights).cast();
    carrier.msg_controllen = size_of::<Rights>();
    count(call(&mut carrier))?;
    Ok(rights.descriptor)
}
