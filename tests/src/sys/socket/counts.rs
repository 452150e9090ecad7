//! The bytes that have crossed TCP, by `sock_diag`. Under the library, `TCP_INFO` counts ring bytes too.

use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use libc::{c_int, c_long};

use super::super::Fd;
use crate::{preloaded, tests_native_sockets};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const REQUEST_BYTES: u32 = 72;
// Offsets in a reply.
const COOKIE: usize = 60;
const ATTRIBUTES: usize = 88;

/// The library's period is a second, by a coarse clock.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_millis(900);
const LONGEST_KEEP_ALIVE: usize = 32 << 10;
/// A fixed number, since some scenarios look for leaks.
const REMEMBERED_SOCKETS: usize = 256;

/// The kernel's `struct tcp_info`; glibc's copy stops before the byte counts.
pub struct TcpInfo(pub [u8; 216]);

impl TcpInfo {
    fn word(&self, offset: usize) -> usize {
        u32::from_ne_bytes(field(&self.0, offset)) as usize
    }

    fn counter(&self, offset: usize) -> usize {
        u64::from_ne_bytes(field(&self.0, offset)) as usize
    }

    /// Sent once or more, or waiting to be.
    pub fn written(&self) -> usize {
        self.counter(200) - self.counter(208) + self.word(144)
    }

    /// A FIN counts as one.
    pub fn received(&self) -> usize {
        self.counter(128)
    }

    /// What was written, then what was received.
    fn samples(&self) -> [Sample; 2] {
        let sample = |bytes, segments, silent_millis| Sample {
            bytes,
            segments,
            segment_size: self.word(16),
            silence: Duration::from_millis(silent_millis as u64),
            time: Instant::now(),
            keep_alive_bytes: 0,
        };
        let first_sendings = self.word(156).saturating_sub(self.word(100));
        [
            sample(self.written(), first_sendings, self.word(44)),
            sample(self.received(), self.word(152), self.word(52)),
        ]
    }
}

/// One direction of a socket at one moment.
#[derive(Clone, Copy)]
struct Sample {
    bytes: usize,
    segments: usize,
    segment_size: usize,
    silence: Duration,
    time: Instant,
    keep_alive_bytes: usize,
}

impl Sample {
    /// Takes what `now` adds for keep-alives if they explain all of it: one write for each second of silence.
    fn advance(&mut self, mut now: Self) {
        let span = self.silence.min(KEEP_ALIVE_PERIOD) + (now.time - self.time);
        let writes = span.div_duration_f32(KEEP_ALIVE_PERIOD) as usize;
        let added = now.bytes.saturating_sub(self.bytes);
        let is_explained = preloaded()
            && added <= writes * LONGEST_KEEP_ALIVE
            && now.segments <= self.segments + writes + added / now.segment_size;
        now.keep_alive_bytes = self.keep_alive_bytes + if is_explained { added } else { 0 };
        *self = now;
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

fn request(ends: [SocketAddr; 2], interface: i32) -> Vec<u8> {
    let family = match ends[0] {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    let addresses = ends.map(|end| match end.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    });
    let wanted = 1 << (INET_DIAG_INFO - 1);
    let (any_state, any_cookie) = ([0xff; 4], [0xff; 8]);
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, wanted, 0],
        &any_state,
        ends.map(|end| end.port().to_be_bytes()).as_flattened(),
        addresses.as_flattened(),
        &interface.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}

impl Fd {
    /// The socket's cookie and counts. The kernel lists none that has ended, or is in another network namespace.
    fn ask_sock_diag(&self) -> Option<(u64, TcpInfo)> {
        let own = self.getsockname().expect("getsockname");
        let ends = [own, self.getpeername().ok()?];
        let interface = self.getsockopt(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
        // SAFETY: takes no pointers.
        let netlink = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_SOCK_DIAG) };
        let (netlink, mut reply) = (Self::adopt(netlink).expect("netlink"), [0; 1024]);
        let asked = netlink.send(&request(ends, interface.unwrap_or(0)), 0);
        let len = asked.and_then(|_| netlink.recv(&mut reply, 0));
        let (reply, mut next) = (&reply[..len.expect("sock_diag")], ATTRIBUTES);
        let half = |offset| u16::from_ne_bytes(field(reply, offset));
        while half(4) == SOCK_DIAG_BY_FAMILY && next < reply.len() {
            if half(next + 2) == INET_DIAG_INFO {
                let cookie = u64::from_ne_bytes(field(reply, COOKIE));
                // With no such connection, the kernel answers with a listener, which has no segment size.
                let info = TcpInfo(field(reply, next + 4));
                return (info.word(16) > 0).then_some((cookie, info));
            }
            next += usize::from(half(next)).next_multiple_of(4);
        }
        None
    }

    /// The system call itself, by code that is made at run time, which the library neither hooks nor finds.
    fn ask_past_the_hooks(&self) -> (u64, TcpInfo) {
        type Call = extern "C" fn(c_int, c_int, c_int, *mut u8, &mut u32, c_long) -> c_long;
        // mov eax, r9d; mov r10, rcx; syscall; ret
        #[cfg(target_arch = "x86_64")]
        static CODE: [u8; 9] = [0x44, 0x89, 0xc8, 0x49, 0x89, 0xca, 0x0f, 0x05, 0xc3];
        // mov x8, x5; svc 0; ret
        #[cfg(target_arch = "aarch64")]
        static CODE: [u8; 12] = [0xe8, 3, 5, 0xaa, 1, 0, 0, 0xd4, 0xc0, 3, 0x5f, 0xd6];
        let (file, mut info) = (Self::file_with(&CODE), TcpInfo([0; _]));
        let (access, mut len) = (libc::PROT_READ | libc::PROT_EXEC, info.0.len() as u32);
        // SAFETY: the page holds a function of that type, and `len` is that of the buffer.
        let result = unsafe {
            let page = libc::mmap(null_mut(), CODE.len(), access, libc::MAP_PRIVATE, file.0, 0);
            assert_ne!(page, libc::MAP_FAILED, "mmap");
            let call = std::mem::transmute::<*mut libc::c_void, Call>(page);
            let (level, into) = (libc::IPPROTO_TCP, info.0.as_mut_ptr());
            let result = call(
                self.0,
                level,
                libc::TCP_INFO,
                into,
                &mut len,
                libc::SYS_getsockopt,
            );
            libc::munmap(page, CODE.len());
            result
        };
        assert_eq!(result, 0, "TCP_INFO");
        let cookie = self.option_bytes(libc::SOL_SOCKET, libc::SO_COOKIE);
        (u64::from_ne_bytes(cookie.expect("SO_COOKIE")), info)
    }

    fn ask_kernel(&self) -> (u64, TcpInfo) {
        (self.ask_sock_diag()).unwrap_or_else(|| self.ask_past_the_hooks())
    }

    /// The kernel's own counts, with the library's keep-alives.
    pub fn kernel_tcp_info(&self) -> TcpInfo {
        self.ask_kernel().1
    }

    /// Leaves out the library's keep-alives since the first call for this socket.
    fn tcp_counts(&self) -> [usize; 2] {
        type History = Option<(u64, [Sample; 2])>;
        static HISTORIES: Mutex<[History; REMEMBERED_SOCKETS]> = Mutex::new([None; _]);
        let mut histories = HISTORIES.lock().expect("no panic");
        let (cookie, info) = self.ask_kernel();
        if preloaded() && tests_native_sockets() {
            let counts = [info.written(), info.received()];
            assert_eq!(counts, [0; 2], "TCP has carried a native socket's bytes");
            return counts;
        }
        let now = info.samples();
        let is_ours = |history: &History| history.is_some_and(|(known, _)| known == cookie);
        let found = histories.iter().position(is_ours);
        histories[..=found.unwrap_or(REMEMBERED_SOCKETS - 1)].rotate_right(1);
        let history = match &mut histories[0] {
            Some((_, last)) if found.is_some() => last,
            oldest => &mut oldest.insert((cookie, now)).1,
        };
        [0, 1].map(|way| {
            history[way].advance(now[way]);
            history[way].bytes - history[way].keep_alive_bytes
        })
    }

    /// Bytes that this end has given to the kernel's TCP, but for keep-alives.
    pub fn tcp_bytes_written(&self) -> usize {
        self.tcp_counts()[0]
    }

    /// As [`Self::tcp_bytes_written`], for those received. A FIN counts as one.
    pub fn tcp_bytes_received(&self) -> usize {
        self.tcp_counts()[1]
    }
}
