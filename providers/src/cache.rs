//! The devices that this process has open, so that its connections share them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use once_cell::race::OnceBox;
use rsocket_verbs::{Device, Result, WeakDevice};

use crate::any::OneOf;
use crate::kernel::Process;
use crate::{Any, ProviderKind};

/// A forked child adds a link of its own. It never touches an ancestor's lock, which may be held.
static CHAIN: OnceBox<Link> = OnceBox::new();

struct Link {
    process: Process,
    cache: Mutex<Cache>,
    next: OnceBox<Link>,
}

#[derive(Default)]
pub struct Cache(Vec<(ProviderKind, WeakDevice<Any>)>);

pub fn lock() -> Result<MutexGuard<'static, Cache>> {
    let process = Process::current()?;
    let mut place = &CHAIN;
    loop {
        let link = place.get_or_init(|| {
            Box::new(Link {
                process,
                cache: Mutex::default(),
                next: OnceBox::new(),
            })
        });
        if link.process.is_current() {
            return Ok(link.cache.lock().unwrap_or_else(PoisonError::into_inner));
        }
        place = &link.next;
    }
}

impl Cache {
    /// A device may be here more than once, since threads can differ in their credentials.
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
