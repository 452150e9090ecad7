//! What the operating system holds for one TCP connection. `host.rs` makes [`Os`] the connection's `Host`.
//!
//! [`proxy`](super::proxy) explains relays and proxy sockets.

use std::os::fd::{AsRawFd, RawFd};

use rsocket_sys::Descriptor;

use super::open_file::OpenFile;
use crate::connection::Connection;
use crate::eligibility::scan::CallsSinceSlice;
use crate::fd::tags;
use crate::registration::Registrations;
use crate::runtime::service::TaskId;
use crate::share::holders::SocketHolders;
use crate::share::relay::RealSocketInfo;
use crate::share::relay::pin::ProxyPin;

pub type TcpConnection = Connection<Os>;

#[inline]
pub fn registrations(connection: &mut TcpConnection) -> &mut Registrations {
    &mut connection.host.file.registrations
}

pub struct Os {
    pub file: OpenFile,
    /// Keeps the socket open after the program's last `close`.
    pub keepalive_fd: Option<Descriptor>,
    /// The record lock by which other processes see this one hold the socket.
    pub holder_lock: Option<SocketHolders>,
    pub proxy: ProxyState,
    pub scan_calls: CallsSinceSlice,
}

/// Which file the fds name: the real socket, or a proxy socket from a relay.
#[derive(Default)]
pub struct ProxyState {
    /// The real socket's inode, once it has been upgraded.
    pub real_inode: Option<u64>,
    /// The inode of the socket that the fds named before they last changed files.
    pub former_inode: Option<u64>,
    /// Keeps a new relay waiting for us, from its start until we have tried to fetch the proxy socket.
    pub pin: Option<ProxyPin>,
    /// The real socket's counts, kept for when a seccomp filter could kill for reading them off the proxy.
    pub real_info: Option<Box<RealSocketInfo>>,
    /// Times that an option which needs TCP has been set on a proxy socket, or has called for one.
    pub option_changes: u8,
}

impl AsMut<Registrations> for Os {
    fn as_mut(&mut self) -> &mut Registrations {
        &mut self.file.registrations
    }
}

impl Os {
    pub fn new(fd: RawFd) -> Self {
        Self {
            file: OpenFile::new(fd),
            keepalive_fd: None,
            holder_lock: None,
            proxy: ProxyState::default(),
            scan_calls: CallsSinceSlice::default(),
        }
    }

    /// Takes the fd that has kept a closed socket open. The kernel closes the socket with it.
    pub fn take_keepalive_fd(&mut self) -> Option<Descriptor> {
        self.file.fds.clear();
        let fd = self.keepalive_fd.take()?;
        tags::clear(fd.as_raw_fd(), tags::KEEPALIVE);
        Some(fd)
    }

    /// Has `poll` and `select` come to us for every fd. Fails if a thread is polling one in the kernel.
    pub fn try_tag_as_ring(&self) -> bool {
        self.file.fds.iter().all(|&fd| tags::try_set_ring(fd))
    }

    /// Names the connection's task on the service thread.
    pub fn task_id(&self) -> TaskId {
        std::ptr::from_ref(self).addr()
    }
}
