//! The devices that this process has open, so that its connections share them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rsocket_sys::per_process::PerProcess;
use rsocket_verbs::{Device, WeakDevice};

use crate::any::{Any, OneOf};
use crate::table::ProviderKind;

static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();

#[derive(Default)]
pub struct Cache(Vec<(ProviderKind, WeakDevice<Any>)>);

pub fn lock() -> MutexGuard<'static, Cache> {
    CACHE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    /// Finds an open device that this thread can use. A device may be cached more than once, since
    /// threads can differ in their credentials.
    pub fn find(&self, kind: ProviderKind, guid: u64) -> Option<Device<Any>> {
        let entries = self.0.iter().filter(|entry| entry.0 == kind);
        entries
            .filter_map(|(_, device)| device.upgrade())
            .find(|device| device.attributes().guid == guid && is_usable(device))
    }

    pub fn insert(&mut self, kind: ProviderKind, device: &Device<Any>) {
        self.0.retain(|(_, device)| device.upgrade().is_some());
        self.0.push((kind, device.downgrade()));
    }
}

fn is_usable(device: &Device<Any>) -> bool {
    !device.is_lost()
        && match device.raw() {
            OneOf::Shm(()) => true,
            OneOf::Ibverbs(device) => device.is_usable(),
            OneOf::Rxe(device) => device.is_usable(),
        }
}
