//! A BPF filter that drops strangers' datagrams as they are sent, so that they never fill a socket's queue.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{BPF_ABS, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MISC, BPF_OR, BPF_RET, BPF_X, BPF_XOR};
use rustix::io::Result;

use super::{direct, errno};

/// Drops every datagram that does not start with `secret`, which is whole 32-bit words. It takes
/// the same time whichever word is wrong.
pub fn admit_only(socket: BorrowedFd<'_>, secret: &[u8]) -> Result<()> {
    let step = |code: u32, k: u32| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let mut steps = Vec::new();
    for (offset, word) in (0..).step_by(4).zip(secret.as_chunks().0) {
        steps.extend([
            step(BPF_LD | BPF_ABS, offset),
            step(BPF_ALU | BPF_XOR, u32::from_be_bytes(*word)),
            step(BPF_ALU | BPF_OR | BPF_X, 0),
            // The differences so far go to the index register, which starts at zero.
            step(BPF_MISC, 0),
        ]);
    }
    let unless_zero = libc::sock_filter {
        jf: 1,
        ..step(BPF_JMP | BPF_JEQ, 0)
    };
    steps.extend([unless_zero, step(BPF_RET, u32::MAX), step(BPF_RET, 0)]);
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let (fd, level, name) = (socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    let (value, len) = ((&raw const program).cast(), size_of_val(&program) as _);
    // SAFETY: the kernel copies the program and its steps, which outlive the call.
    errno::from_c(unsafe { direct::setsockopt(fd, level, name, value, len) }).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    #[test]
    fn only_a_datagram_with_the_whole_secret_arrives() {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        super::admit_only(receiver.as_fd(), b"open sesame!").unwrap();
        for datagram in ["Open sesame!", "open sesame?", "open", "open sesame! now"] {
            sender.send(datagram.as_bytes()).unwrap();
        }
        let mut first = [0; 32];
        let len = receiver.recv(&mut first).unwrap();
        assert_eq!(&first[..len], b"open sesame! now");
    }
}
