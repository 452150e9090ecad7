//! Completion channels. A sender that finds a slot armed writes a byte to the pair's doorbell.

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
use rustix::net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendFlags, Shutdown};
use slab::Slab;

const LOCAL_EVENTS: u64 = u64::MAX;

#[derive(Clone)]
pub struct Bell {
    descriptor: Arc<Descriptor>,
    tag: u64,
}

pub enum Channel {
    /// The doorbell itself, so that a connection costs one descriptor.
    Dedicated(OnceBox<Bell>),
    Shared(Box<Shared>),
}

pub struct Shared {
    epoll: Arc<Descriptor>,
    bells: Mutex<Slab<Bell>>,
    /// Counts `local_tags`.
    local_count: Descriptor,
    local_tags: Mutex<VecDeque<u64>>,
}

/// Takes a doorbell off its channel when dropped.
pub struct Attachment {
    channel: Arc<Channel>,
    key: usize,
}

#[cold]
pub fn ring(doorbell: &Descriptor) {
    rsocket_sys::fault_point!("wake.before_doorbell");
    // A full socket has rung already, and a closed one has nobody to wake.
    let _ = rustix::net::send(doorbell, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

impl Bell {
    fn answer(&self) -> Option<ChannelEvent> {
        let tag = self.tag;
        match self.silence() {
            Err(Errno::AGAIN | Errno::INTR) => None,
            Ok(0) | Err(_) => Some(ChannelEvent::Hangup { tag }),
            Ok(_) => Some(ChannelEvent::Completions { tag }),
        }
    }

    /// Looks first, since reading past a descriptor would close it here and now.
    fn silence(&self) -> rustix::io::Result<usize> {
        let (socket, mut bytes) = (&*self.descriptor, [0u8; 256]);
        let seen = rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut RecvAncillaryBuffer::default(),
            RecvFlags::DONTWAIT | RecvFlags::PEEK,
        )?;
        if seen.flags.contains(ReturnFlags::CTRUNC) {
            socket.suspect();
            return rustix::net::shutdown(socket, Shutdown::Both).map(|()| 0);
        }
        if seen.bytes == 0 {
            return Ok(0);
        }
        rustix::net::recv(socket, &mut bytes[..seen.bytes], RecvFlags::DONTWAIT).map(|(len, _)| len)
    }
}

impl Channel {
    pub fn new(sharing: Sharing) -> Result<Self> {
        if sharing == Sharing::Dedicated {
            return Ok(Self::Dedicated(OnceBox::new()));
        }
        let keep = |call, made: rustix::io::Result<OwnedFd>| {
            let made = made.map_err(Error::from_call(call))?;
            Descriptor::transient(made)
                .keep()
                .map_err(Error::from_call(call))
        };
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let shared = Shared {
            epoll: Arc::new(keep(
                "epoll_create",
                epoll::create(epoll::CreateFlags::CLOEXEC),
            )?),
            bells: Mutex::default(),
            local_count: keep("eventfd", eventfd(0, flags))?,
            local_tags: Mutex::default(),
        };
        shared.watch(&shared.local_count, LOCAL_EVENTS)?;
        Ok(Self::Shared(Box::new(shared)))
    }

    pub fn descriptor(&self) -> Option<&Arc<Descriptor>> {
        match self {
            Self::Dedicated(bell) => bell.get().map(|bell| &bell.descriptor),
            Self::Shared(shared) => Some(&shared.epoll),
        }
    }

    pub fn attach(self: &Arc<Self>, doorbell: &Arc<Descriptor>, tag: u64) -> Result<Attachment> {
        let descriptor = Arc::clone(doorbell);
        let bell = Bell { descriptor, tag };
        let key = match &**self {
            Self::Dedicated(only) => only
                .set(Box::new(bell))
                .map(|()| 0)
                .map_err(|_| Error::Invalid("a dedicated channel serves one connection"))?,
            Self::Shared(shared) => {
                let mut bells = shared.bells.lock();
                shared.watch(doorbell, bells.vacant_key() as u64)?;
                bells.insert(bell)
            }
        };
        let channel = Arc::clone(self);
        Ok(Attachment { channel, key })
    }

    pub fn raise(&self, tag: u64) {
        if let Self::Shared(shared) = self {
            shared.local_tags.lock().push_back(tag);
            // It fails only when the count is near 2^64.
            let _ = rustix::io::write(&shared.local_count, &1u64.to_ne_bytes());
        }
    }

    pub fn next_event(&self) -> Result<Option<ChannelEvent>> {
        match self {
            Self::Dedicated(bell) => Ok(bell.get().and_then(Bell::answer)),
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

    fn forget(&self, bell: &Bell) {
        // It is gone already if the peer hung up.
        let _ = epoll::delete(&self.epoll, &bell.descriptor);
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
        let Some(bell) = self.bells.lock().get(key as usize).cloned() else {
            return Ok(None);
        };
        let event = bell.answer();
        if matches!(event, Some(ChannelEvent::Hangup { .. })) {
            self.forget(&bell);
        }
        Ok(event)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Channel::Shared(shared) = &*self.channel {
            shared.forget(&shared.bells.lock().remove(self.key));
        }
    }
}
