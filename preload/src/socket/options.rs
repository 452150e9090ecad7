//! `setsockopt`, `getsockopt` and the file's flags, on a socket that may have rings or a proxy socket.
//!
//! [`option_table`](crate::sys::option_table) gives each option's [`Policy`], and its [`Home`]: whether it
//! belongs to the [proxy socket](proxy), to the real socket behind that, or to both.

use std::os::fd::{AsRawFd, RawFd};

use libc::c_int;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::native;
use crate::connection::{Host, KernelSocket, OptionCache, Syscall, options};
use crate::registry::native::NativeState;
use crate::registry::{Listener, LockedSocket, Socket, TcpConnection, proxy};
use crate::runtime::sandbox;
use crate::stats::reason::Reason;
use crate::sys::option_table::{Home, OptionId, Policy};
use crate::sys::{socket_options, tcp};

const OOB_INLINE: OptionId = OptionId::new(libc::SOL_SOCKET, libc::SO_OOBINLINE);

impl Socket {
    /// `value` is the start of the program's value, and `kernel` makes its call on any socket.
    pub fn set_option(
        &self,
        fd: RawFd,
        id: OptionId,
        value: &[u8],
        kernel: impl Fn(RawFd) -> Result<usize>,
    ) -> Result<usize> {
        // The lock keeps the rings from being used between the change and our answer to it.
        match &mut self.lock_and_take_proxy() {
            LockedSocket::Tcp(connection) => set_option(connection, fd, id, value, kernel),
            LockedSocket::Native(native) => {
                socket_options::note_native_use(id);
                kernel(fd).inspect(|_| native.update(NativeState::read_options))
            }
        }
    }

    /// `kernel` makes the program's call on any socket, and `probe` makes it with no buffer.
    pub fn get_option(
        &self,
        fd: RawFd,
        id: OptionId,
        kernel: impl Fn(RawFd) -> Result<usize>,
        probe: impl FnOnce(RawFd) -> Result<usize>,
    ) -> Result<usize> {
        let mut socket = self.lock_and_take_proxy();
        let Some(connection) = socket.connection() else {
            return kernel(fd);
        };
        if id == OptionId::new(libc::SOL_SOCKET, libc::SO_ERROR) && connection.has_rings() {
            // A peer that died with ring bytes unread has yet to cause its reset.
            connection.refresh_kernel_state();
        }
        let proxy = connection.owner().proxy();
        let proxy_lacks_it = proxy.is_some_and(|ticket| ticket.uncopied.contains(id));
        match id.rules() {
            (Policy::Receives, _) => {
                let is_refused =
                    |scratch| matches!(probe(scratch), Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP));
                call_on_whole_stream(connection, Reason::Option(id), is_refused, || kernel(fd))
            }
            (_, home) if home == Home::Real || proxy_lacks_it => {
                let real = borrow_real_socket(connection);
                kernel(real.as_ref().map_or(fd, AsRawFd::as_raw_fd))
            }
            _ if id == OOB_INLINE => with_own_oob_inline(connection, || kernel(fd)),
            _ => kernel(fd),
        }
    }

    /// The value of a `SOL_SOCKET` option, where the kernel's is not the one that the program should see.
    pub fn own_option(&self, name: c_int) -> Option<[c_int; 2]> {
        match self {
            Self::Tcp(_) if name != libc::SO_LINGER => None,
            Self::Tcp(socket) => socket.lock().with_overrides(|own, _| own.own_linger),
            Self::Native(socket) => Some([native::option(&mut socket.lock(), name)?, 0]),
        }
    }

    /// `kernel` changes the file's flags.
    pub fn set_flags(&self, is_async: bool, kernel: impl Syscall) -> Result<usize> {
        let mut socket = self.lock_and_take_proxy();
        if is_async {
            socket.fall_back(Reason::SIGNAL_DRIVEN_IO);
        }
        socket.with_options(|options| *options = OptionCache::default());
        kernel()
    }

    /// Whether the kernel has an error pending, for a call that must not take it by the way.
    pub fn has_error(&self) -> bool {
        self.lock_and_take_proxy().with_connection(|connection| {
            connection.refresh_kernel_state_if_due();
            // A peer that has closed says so on the ring.
            connection.poll_ring();
            !connection.is_tcp_idle() && connection.refresh_kernel_state().contains(PollFlags::ERR)
        })
    }

    /// The count for a `TCP_CM_INQ` control message, if the program has asked for those.
    pub fn inq_hint(&self) -> Option<usize> {
        let mut socket = self.lock_and_take_proxy();
        let fd = socket.file().fd();
        let ask = || tcp::option(fd, libc::IPPROTO_TCP, libc::TCP_INQ) == Ok(1);
        if !socket.with_options(|options| *options.reports_inq.get_or_insert_with(ask)) {
            return None;
        }
        // The peer's FIN counts as a byte, and goes on counting once it has been read.
        let queued = socket.poll_queued_bytes();
        let has_fin = match &mut socket {
            LockedSocket::Tcp(connection) => {
                !connection.link_is(|link| link.is_tcp_input_idle())
                    && tcp::info(fd).is_ok_and(|info| tcp::has_received_fin(fd, &info))
            }
            LockedSocket::Native(native) => {
                native.readiness() & (PollFlags::RDHUP | PollFlags::ERR) == PollFlags::RDHUP
            }
        };
        Some(queued + usize::from(has_fin))
    }
}

/// Call this once the kernel has taken an option for a listener, whose connections inherit it.
pub fn note_listener_option(listener: &Listener, id: OptionId, value: &[u8]) {
    let (policy, _) = id.rules();
    if !matches!(policy, Policy::Harmless | Policy::Emulated) {
        listener.lock().note_option(id, !policy.allows(value));
    }
}

fn set_option(
    connection: &mut TcpConnection,
    fd: RawFd,
    id: OptionId,
    value: &[u8],
    kernel: impl Fn(RawFd) -> Result<usize>,
) -> Result<usize> {
    let (policy, home) = id.rules();
    if id == OOB_INLINE && connection.has_rings() {
        // This falls back for any urgent data, which has arrived under the old value.
        connection.refresh_kernel_state();
    }
    if matches!(policy, Policy::ActsOnBytes(_) | Policy::Receives) && !policy.allows(value) {
        // Any other error may come only of the scratch socket's not being connected.
        let is_refused = |scratch| match kernel(scratch) {
            Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP | Errno::NOENT) => true,
            Err(Errno::PERM | Errno::FAULT) => true,
            result => result == Err(Errno::INVAL) && value.len() < size_of::<c_int>(),
        };
        let done = call_on_whole_stream(connection, Reason::Option(id), is_refused, || kernel(fd));
        count_change_on_proxy(connection);
        return done.inspect_err(|_| after_option_off(connection));
    }
    let real = matches!(home, Home::Real | Home::Both).then(|| borrow_real_socket(connection));
    let done = match real.flatten() {
        Some(real) if home == Home::Real => kernel(real.as_raw_fd()),
        Some(real) => kernel(real.as_raw_fd()).inspect(|_| _ = kernel(fd)),
        None => kernel(fd),
    }?;
    match policy {
        Policy::Emulated => emulate(connection, id),
        Policy::Harmless => {}
        _ if policy.allows(value) => after_option_off(connection),
        _ => connection.start_fall_back(Reason::Option(id)),
    }
    Ok(done)
}

/// Has the rings obey an option whose new value the kernel has.
fn emulate(connection: &mut TcpConnection, id: OptionId) {
    match (id.level, id.number) {
        (libc::SOL_SOCKET, libc::SO_RCVLOWAT) => {
            let bytes = tcp::low_water_mark(connection.host.fd());
            if options::after_low_water_mark(connection, bytes) {
                proxy::leave_hooks(connection, Reason::LowWaterMark);
                count_change_on_proxy(connection);
            }
        }
        (libc::SOL_SOCKET, libc::SO_LINGER) => options::after_linger(connection),
        (libc::SOL_SOCKET, libc::SO_OOBINLINE) => options::after_oob_inline(connection),
        _ => connection.with_options(|options, _| *options = OptionCache::default()),
    }
}

fn after_option_off(connection: &mut TcpConnection) {
    let fd = connection.host.fd();
    if !sandbox::has_kill_filter() {
        options::after_option_off(connection, || socket_options::find_fallback_option(fd));
    }
}

fn count_change_on_proxy(connection: &mut TcpConnection) {
    let is_proxied = connection.owner().proxy().is_some();
    let changes = &mut connection.host.proxy.option_changes;
    *changes = changes.saturating_add(is_proxied.into());
}

/// A copy of the real socket, if the program holds a proxy socket.
fn borrow_real_socket(connection: &TcpConnection) -> Option<Descriptor> {
    let ticket = connection.owner().proxy()?;
    (!sandbox::has_kill_filter()).then(|| ticket.borrow_real_socket().ok()?)?
}

/// Makes a call that may act on unread bytes, once the kernel has all of them. A call that
/// `is_refused` on a scratch socket is expected to fail here too, and then costs the rings nothing.
pub(super) fn call_on_whole_stream(
    connection: &mut TcpConnection,
    reason: Reason,
    is_refused: impl FnOnce(RawFd) -> bool,
    kernel: impl Syscall,
) -> Result<usize> {
    let may_have_ring_bytes = connection.has_rings() || connection.is_draining();
    if !may_have_ring_bytes
        || !sandbox::has_kill_filter()
            && socket_options::try_on_scratch_socket(connection.host.fd(), is_refused) == Some(true)
    {
        return kernel().inspect(|_| proxy::fall_back_with_unread(connection, reason));
    }
    proxy::fall_back_with_unread(connection, reason);
    kernel()
}

/// Whether we have `SO_OOBINLINE` on against the program's value, and may switch it. A sandbox that can
/// kill may not allow that.
pub(super) fn can_lift_oob_inline(connection: &mut TcpConnection) -> bool {
    (connection.has_rings() || !sandbox::has_kill_filter())
        && connection.with_overrides(|own, _| own.is_oob_inline_forced)
}

/// Makes a call whose result depends on the program's own `SO_OOBINLINE`.
pub fn with_own_oob_inline<T>(connection: &mut TcpConnection, call: impl FnOnce() -> T) -> T {
    if connection.has_rings() {
        // This falls back if there is urgent data.
        connection.refresh_kernel_state();
    }
    if !can_lift_oob_inline(connection) {
        return call();
    }
    let socket = connection.host.socket();
    socket.clear_oob_inline();
    let result = call();
    socket.force_oob_inline();
    result
}
