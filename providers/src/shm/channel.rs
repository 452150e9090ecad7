//! Completion channels on shared memory. Each connection has a *doorbell*, a Unix socket to which
//! the peer writes a byte when it fills an armed slot of our inbox. A shared channel is an epoll
//! set of doorbells, with an eventfd for the completions that this process makes itself.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use once_cell::race::OnceBox;
use parking_lot::Mutex;
use rsocket_sys::Descriptor;
use rsocket_verbs::{ChannelEvent, Error, Result, Sharing};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, ReturnFlags, SendFlags, Shutdown};
use slab::Slab;

const LOCAL_EVENTS: u64 = u64::MAX;

#[derive(Clone)]
pub struct Doorbell {
    descriptor: Arc<Descriptor>,
    tag: u64,
}

pub enum Channel {
    /// The doorbell itself, so that a connection costs one descriptor.
    Dedicated(OnceBox<Doorbell>),
    Shared(Box<Shared>),
}

pub struct Shared {
    epoll: Arc<Descriptor>,
    doorbells: Mutex<Slab<Doorbell>>,
    /// An eventfd that counts `local_tags`.
    local_count: Descriptor,
    local_tags: Mutex<VecDeque<u64>>,
}

/// Takes a doorbell off its channel when dropped.
pub struct Attachment {
    channel: Arc<Channel>,
    key: usize,
}

/// Rings the doorbell, which wakes the peer.
#[cold]
pub fn ring(doorbell: &Descriptor) {
    rsocket_sys::fault_point!("wake.before_doorbell");
    // A full socket has rung already, and a closed one has nobody to wake.
    let _ = net::send(doorbell, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

impl Doorbell {
    fn take_event(&self) -> Option<ChannelEvent> {
        let tag = self.tag;
        match self.drain() {
            Err(Errno::AGAIN | Errno::INTR) => None,
            Ok(0) | Err(_) => Some(ChannelEvent::Hangup { tag }),
            Ok(_) => Some(ChannelEvent::Completions { tag }),
        }
    }

    /// Reads the pending bytes. It peeks first, since reading past an fd that the peer has sent
    /// would close that fd here, which can block.
    fn drain(&self) -> rustix::io::Result<usize> {
        let (socket, mut bytes) = (&*self.descriptor, [0u8; 256]);
        let (into, no_fds) = (&mut [IoSliceMut::new(&mut bytes)], &mut Default::default());
        let peeked = net::recvmsg(socket, into, no_fds, RecvFlags::DONTWAIT | RecvFlags::PEEK)?;
        if peeked.flags.contains(ReturnFlags::CTRUNC) {
            socket.defer_close();
            return net::shutdown(socket, Shutdown::Both).map(|()| 0);
        }
        if peeked.bytes == 0 {
            return Ok(0);
        }
        net::recv(socket, &mut bytes[..peeked.bytes], RecvFlags::DONTWAIT).map(|(len, _)| len)
    }
}

impl Channel {
    pub fn new(sharing: Sharing) -> Result<Self> {
        if sharing == Sharing::Dedicated {
            return Ok(Self::Dedicated(OnceBox::new()));
        }
        let long_lived = |call, made: rustix::io::Result<OwnedFd>| {
            let made = made.map_err(Error::from_call(call))?;
            Descriptor::long_lived(made).map_err(Error::from_call(call))
        };
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC);
        let shared = Shared {
            epoll: Arc::new(long_lived("epoll_create", epoll)?),
            doorbells: Mutex::default(),
            local_count: long_lived("eventfd", eventfd(0, flags))?,
            local_tags: Mutex::default(),
        };
        shared.watch(&shared.local_count, LOCAL_EVENTS)?;
        Ok(Self::Shared(Box::new(shared)))
    }

    pub fn descriptor(&self) -> Option<&Arc<Descriptor>> {
        match self {
            Self::Dedicated(doorbell) => doorbell.get().map(|doorbell| &doorbell.descriptor),
            Self::Shared(shared) => Some(&shared.epoll),
        }
    }

    pub fn attach(self: &Arc<Self>, socket: &Arc<Descriptor>, tag: u64) -> Result<Attachment> {
        let descriptor = Arc::clone(socket);
        let doorbell = Doorbell { descriptor, tag };
        let key = match &**self {
            Self::Dedicated(only) => only
                .set(Box::new(doorbell))
                .map(|()| 0)
                .map_err(|_| Error::Invalid("a dedicated channel serves one connection"))?,
            Self::Shared(shared) => {
                let mut doorbells = shared.doorbells.lock();
                shared.watch(socket, doorbells.vacant_key() as u64)?;
                doorbells.insert(doorbell)
            }
        };
        let channel = Arc::clone(self);
        Ok(Attachment { channel, key })
    }

    /// Raises an event for a completion that this process made.
    pub fn raise(&self, tag: u64) {
        if let Self::Shared(shared) = self {
            shared.local_tags.lock().push_back(tag);
            // The write fails only when the count is near 2^64.
            let _ = rustix::io::write(&shared.local_count, &1u64.to_ne_bytes());
        }
    }

    pub fn next_event(&self) -> Result<Option<ChannelEvent>> {
        match self {
            Self::Dedicated(doorbell) => Ok(doorbell.get().and_then(Doorbell::take_event)),
            Self::Shared(shared) => shared.next_event(),
        }
    }
}

impl Shared {
    fn watch(&self, descriptor: &Descriptor, key: u64) -> Result<()> {
        let data = epoll::EventData::new_u64(key);
        epoll::add(&self.epoll, descriptor, data, epoll::EventFlags::IN)
            .map_err(Error::from_call("epoll_ctl"))
    }

    fn unwatch(&self, doorbell: &Doorbell) {
        // The doorbell has already left the set if the peer hung up.
        let _ = epoll::delete(&self.epoll, &doorbell.descriptor);
    }

    fn next_event(&self) -> Result<Option<ChannelEvent>> {
        let mut space = [MaybeUninit::uninit()];
        let (ready, _) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            .map_err(Error::from_call("epoll_wait"))?;
        let Some(key) = ready.first().map(|event| event.data.u64()) else {
            return Ok(None);
        };
        if key == LOCAL_EVENTS {
            let counted = rustix::io::read(&self.local_count, &mut [0u8; 8]).ok();
            let tag = counted.and_then(|_| self.local_tags.lock().pop_front());
            return Ok(tag.map(|tag| ChannelEvent::Completions { tag }));
        }
        let Some(doorbell) = self.doorbells.lock().get(key as usize).cloned() else {
            return Ok(None);
        };
        let event = doorbell.take_event();
        if matches!(event, Some(ChannelEvent::Hangup { .. })) {
            self.unwatch(&doorbell);
        }
        Ok(event)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Channel::Shared(shared) = &*self.channel {
            shared.unwatch(&shared.doorbells.lock().remove(self.key));
        }
    }
}
