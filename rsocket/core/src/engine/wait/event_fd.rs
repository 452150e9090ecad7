//! An eventfd, by which one thread wakes another that sleeps in `poll` or `epoll_wait`.

use std::sync::Arc;

use rsocket_sys::Descriptor;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result, read, write};

pub struct EventFd(Arc<Descriptor>);

impl EventFd {
    pub fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let kept = Descriptor::long_lived(made).map_err(|_| Errno::MFILE)?;
        Ok(Self(Arc::new(kept)))
    }

    pub fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0
    }

    pub fn signal(&self) {
        // The write fails only after 2^64 signals.
        let _ = write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // The read fails only if the counter is zero already.
        let _ = read(&self.0, &mut [0u8; 8]);
    }
}
