//! Wakes the threads that sleep on a native connection when another thread makes it ready, as a one-way
//! `shutdown` does. The connection's doorbell cannot, since only the peer rings that.
//!
//! This is rare, so all sockets share one eventfd. It is rung once, and the next sleeper makes another.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rsocket_core::engine::wait::event_fd::EventFd;
use rsocket_sys::Descriptor;

use crate::runtime::lock::Lock;

/// Locked only under an open socket's lock, which a fork holds. A child's sockets drop the parent's eventfd.
static CURRENT: Lock<Weak<(EventFd, AtomicBool)>> = Lock::new(Weak::new());

/// The eventfd that a socket's sleepers watch, and whether it has been rung.
#[derive(Default)]
pub struct Alarm(Option<Arc<(EventFd, AtomicBool)>>);

impl Alarm {
    /// The fd for a sleeper to watch. `None` if the process has no fd to spare.
    pub fn arm(&mut self) -> Option<Arc<Descriptor>> {
        if self.0.as_ref().is_none_or(|alarm| alarm.1.load(Relaxed)) {
            let mut current = CURRENT.lock();
            let unrung = current.upgrade().filter(|alarm| !alarm.1.load(Relaxed));
            self.0 = unrung.or_else(|| Some(Arc::new((EventFd::new().ok()?, false.into()))));
            *current = Arc::downgrade(self.0.as_ref()?);
        }
        Some(Arc::clone(self.0.as_ref()?.0.descriptor()))
    }

    pub fn ring(&mut self) {
        if let Some((event_fd, has_rung)) = self.0.take().as_deref() {
            has_rung.store(true, Relaxed);
            event_fd.signal();
        }
    }
}
