//! A descriptor that one thread makes readable for another.

use std::sync::Arc;

use rsocket_sys::Descriptor;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result, read, write};

pub struct Bell(Arc<Descriptor>);

impl Bell {
    pub fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let kept = Descriptor::transient(made).keep();
        Ok(Self(Arc::new(kept.map_err(|_| Errno::MFILE)?)))
    }

    pub fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0
    }

    pub fn ring(&self) {
        // It fails only if it has been rung 2^64 times.
        let _ = write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails if it was silent.
        let _ = read(&self.0, &mut [0u8; 8]);
    }
}
