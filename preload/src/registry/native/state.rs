//! A native socket behind its lock, and how its events reach the log, the statistics, the epoll sets and
//! the service thread.

use std::fmt::Arguments;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rsocket_core::config::stats::{Counts, SocketStatus};
use rsocket_core::engine::Stream;
use rsocket_core::engine::native::{self, IdOptions, NativeSocket, Progress, SocketEvent};
use rsocket_core::engine::wait::event_fd::EventFd;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use super::alarm::Alarm;
use super::fork::{Fork, PortClaim};
use crate::connection::{OptionCache, TcpFd};
use crate::fd::tags;
use crate::registration::Registrations;
use crate::registry::locked::Locked;
use crate::registry::open_file::OpenFile;
use crate::runtime::clock::Nanos;
use crate::runtime::lock::Lock;
use crate::runtime::log::Level;
use crate::runtime::service::{self, TaskId};
use crate::runtime::{config, signals};
use crate::stats::record::{StatsRecord, log_about};
use crate::sys::{borrow, tcp};

/// A quarter of the ring, so that the peer always has room to reach an `SO_RCVLOWAT`.
const HIGHEST_LOW_WATER: usize = 128 << 10;

/// Gives the socket that has these fds a task on the service thread.
pub type StartTask = fn(TaskId, &OpenFile) -> Result<()>;

pub struct NativeModeSocket(Lock<Box<NativeState>>);

pub struct NativeState {
    /// Change it only through [`Self::update`].
    pub socket: NativeSocket,
    pub file: OpenFile,
    pub stats: StatsRecord,
    /// Until when the last `close` waits for the NIC, because of `SO_LINGER`.
    pub linger_until: Option<Nanos>,
    /// Wakes the sleepers of a socket that listens or connects, and so has no doorbell.
    pub event_fd: Option<EventFd>,
    /// The last fork since the connection was made, while a child may still have the socket.
    pub fork: Option<Arc<Fork>>,
    pub port_claim: PortClaim,
    /// The threads that sleep on the doorbell, or on `event_fd`.
    pub(super) sleepers: u32,
    /// The reads and writes that have had to sleep. These and the sleepers keep a closed connection open.
    pub blocked_calls: u32,
    pub(super) alarm: Alarm,
    pub(super) has_doorbell_rung: bool,
    /// Streams that have ended, kept until their sleepers have woken: a NIC takes back the event that
    /// wakes them when its queue is destroyed.
    #[allow(clippy::vec_box)]
    pub(super) ended_streams: Vec<Box<Stream>>,
    options: OptionCache,
    /// How far the socket had come when its epoll sets were last told.
    published: Progress,
    start_task: StartTask,
}

impl NativeModeSocket {
    pub fn new(fd: RawFd, socket: NativeSocket, start_task: StartTask) -> Self {
        Self(Lock::new(Box::new(NativeState {
            published: socket.progress(),
            socket,
            file: OpenFile::new(fd),
            stats: StatsRecord::default(),
            linger_until: None,
            event_fd: None,
            fork: None,
            port_claim: PortClaim::default(),
            sleepers: 0,
            blocked_calls: 0,
            alarm: Alarm::default(),
            has_doorbell_rung: false,
            ended_streams: Vec::new(),
            options: OptionCache::default(),
            start_task,
        })))
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_, Box<NativeState>> {
        Locked::new(&self.0)
    }
}

impl AsMut<Registrations> for Box<NativeState> {
    fn as_mut(&mut self) -> &mut Registrations {
        &mut self.file.registrations
    }
}

impl NativeState {
    /// Runs `work`, and passes on what came of it.
    #[inline]
    pub fn update<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let result = work(self);
        if !self.file.registrations.is_empty()
            || self.event_fd.is_some()
            || self.socket.has_events()
        {
            self.publish_events();
        }
        if self.stats.is_outdated() {
            self.start_stats();
        }
        self.stats.publish_counts(|| self.counts());
        result
    }

    /// As [`Self::update`], for a call of the program's. Fails if another thread has closed the socket.
    #[inline]
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Self) -> native::Result<T>) -> Result<T> {
        if self.file.fds.is_empty() {
            return Err(Errno::BADF);
        }
        self.update(work).map_err(|error| error.errno())
    }

    #[inline(never)]
    fn publish_events(&mut self) {
        while self.socket.has_events() {
            for event in self.socket.take_events() {
                if let Err(errno) = self.handle_event(event) {
                    let message = format_args!("closed, because it cannot be watched: {errno}");
                    self.log(Level::Error, message);
                    self.socket.abort(errno.into());
                }
            }
            self.socket.restore_binding();
        }
        let socket = &self.socket;
        let needs_event_fd = socket.is_listening() || socket.is_connecting();
        if self.sleepers > 0 && !(needs_event_fd && socket.events().is_empty()) {
            self.event_fd.iter().for_each(EventFd::signal);
        }
        self.event_fd.take_if(|_| !needs_event_fd);
        let progress = socket.progress();
        let edges = progress.edges_since(std::mem::replace(&mut self.published, progress))
            - PollFlags::WRBAND;
        // A set hears of a connection's bytes from the doorbell.
        if !edges.is_empty() && (edges != PollFlags::IN || socket.is_listening()) {
            self.file.registrations.notify(edges);
        }
    }

    fn handle_event(&mut self, event: SocketEvent) -> Result<()> {
        match event {
            SocketEvent::Log(level, message) => self.log(level, format_args!("{message}")),
            SocketEvent::Retired(objects) => service::dispose(objects),
            SocketEvent::StreamEnded(stream) => self.dispose_of(stream),
            // A socket that the program has closed is no longer in the table, but has a task already.
            SocketEvent::NeedsService if self.socket.is_closing() || self.file.fds.is_empty() => {
                self.wake_service()
            }
            SocketEvent::NeedsService => {
                self.start_stats();
                (self.start_task)(self.task_id(), &self.file)?;
            }
            SocketEvent::Connected => {
                signals::intercept_sigbus();
                self.options = OptionCache::default();
                let provider = self.socket.provider();
                self.log(Level::Info, format_args!("connected, on {provider}"));
                self.start_stats();
                self.file.registrations.add_doorbell(self.doorbell())?;
            }
        }
        Ok(())
    }

    fn dispose_of(&mut self, stream: Box<Stream>) {
        let doorbell = stream.doorbell().map(|doorbell| doorbell.as_raw_fd());
        self.file.registrations.remove_doorbell(doorbell);
        if self.sleepers == 0 {
            service::dispose(stream);
        } else {
            if let Some(fd) = doorbell.filter(|_| !stream.is_on_nic()) {
                // The tag has a forked child close it, since that has no sleeper to do so.
                tags::set(fd, tags::PRIVATE | tags::CLOSING);
            }
            self.ended_streams.push(stream);
        }
        self.publish_stats();
        self.wake_service();
    }

    fn task_id(&self) -> TaskId {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn wake_service(&self) {
        service::wake(self.task_id());
    }

    pub fn doorbell(&self) -> Option<RawFd> {
        self.socket.doorbell().map(|doorbell| doorbell.as_raw_fd())
    }

    /// Gives the state machine the options that the program has set on its fd.
    pub fn read_options(&mut self) {
        let fd = self.file.fd();
        self.options = OptionCache::default();
        self.socket.options.id = IdOptions {
            providers: config::settings().providers,
            reuses_address: sockopt::socket_reuseaddr(borrow(fd)) == Ok(true),
            is_ipv6_only: sockopt::ipv6_v6only(borrow(fd)) == Ok(true),
            type_of_service: tcp::type_of_service(fd),
        };
        let low_water = tcp::option(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT).unwrap_or(1);
        let low_water = (low_water as usize).clamp(1, HIGHEST_LOW_WATER);
        if low_water < std::mem::replace(&mut self.socket.options.low_water, low_water) {
            self.alarm.ring();
            self.file.registrations.notify(PollFlags::IN);
        }
        // Should this process be killed, the peer would miss whatever a child meant to send.
        self.socket
            .set_resets_on_close(tcp::resets_on_close(fd) || self.fork.is_some());
    }

    /// Runs `work` on the cached options. Another process may use a socket that is not connected, so none are kept then.
    #[inline]
    pub fn with_options<T>(&mut self, work: impl FnOnce(&mut OptionCache, TcpFd) -> T) -> T {
        if !self.socket.is_open() {
            self.options = OptionCache::default();
        }
        work(&mut self.options, TcpFd(self.file.fd()))
    }

    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (local, peer) = self.socket.addresses();
        local.zip(peer)
    }

    pub fn log(&self, level: Level, message: Arguments<'_>) {
        log_about(self.file.fd(), self.addresses(), level, message);
    }

    #[inline]
    pub(super) fn counts(&self) -> Counts {
        Counts {
            ring_sent: self.socket.counters.bytes_written,
            ring_received: self.socket.bytes_arrived(),
            ..Counts::default()
        }
    }

    pub fn start_stats(&mut self) {
        self.stats.claim(self.file.fd());
        self.publish_stats();
    }

    fn publish_stats(&self) {
        let (is_listener, (local, peer)) = (self.socket.is_listening(), self.socket.addresses());
        let provider = self.socket.is_open().then(|| self.socket.provider());
        self.stats.publish(self.counts(), || SocketStatus {
            is_listener,
            local,
            peer,
            provider: provider.or(is_listener.then_some("native")).map(Into::into),
            ..SocketStatus::default()
        });
    }
}
