//! Maps descriptors to counted objects. A look-up takes no lock and never waits.
//!
//! A node's memory is never freed, only reused for another object of the same type. A reader may
//! therefore count itself in on a node that is being removed, and check afterwards that the
//! descriptor still names it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::pages::Pages;
use crate::runtime::lock::Lock;
use crate::sys::alone;

struct Node<T: 'static> {
    /// Zero while the node is spare.
    handles: AtomicUsize,
    next_spare: AtomicPtr<Node<T>>,
    indexer: &'static Indexer<T>,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is shared only while `handles` is not zero, and then only as `&T`.
unsafe impl<T: Send + Sync> Sync for Node<T> {}

pub struct Indexer<T: 'static> {
    slots: Pages<AtomicPtr<Node<T>>>,
    spares: AtomicPtr<Node<T>>,
    /// With one taker at a time, the stack of spares has no ABA problem.
    taking: Lock<()>,
}

/// Keeps an object alive, whatever happens to its descriptors.
pub struct Handle<T: 'static>(&'static Node<T>);

impl<T: Send + Sync> Indexer<T> {
    pub const fn new() -> Self {
        Self {
            slots: Pages::new(),
            spares: AtomicPtr::new(ptr::null_mut()),
            taking: Lock::new(()),
        }
    }

    pub fn create(&'static self, value: T) -> Handle<T> {
        let node = self.take_spare().unwrap_or_else(|| {
            Box::leak(Box::new(Node {
                handles: AtomicUsize::new(0),
                next_spare: AtomicPtr::default(),
                indexer: self,
                value: UnsafeCell::new(MaybeUninit::uninit()),
            }))
        });
        // SAFETY: a node with no handles that is off the stack is ours alone.
        unsafe { (*node.value.get()).write(value) };
        // Release: pairs with the Acquire in `get`.
        node.handles.store(1, Release);
        Handle(node)
    }

    fn take_spare(&self) -> Option<&'static Node<T>> {
        let _only_taker = self.taking.lock();
        // Acquire: pairs with the Release in `Handle::recycle`.
        let taken = self.spares.fetch_update(Acquire, Acquire, |top| {
            Some(node(top)?.next_spare.load(Relaxed))
        });
        node(taken.ok()?)
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Option<Handle<T>> {
        let slot = self.slots.get(fd)?;
        loop {
            let found = node(slot.load(Acquire))?;
            let is_counted = alone::try_increment(&found.handles).unwrap_or_else(|| {
                let raised = |count| (count > 0).then(|| count + 1);
                found.handles.fetch_update(Acquire, Relaxed, raised).is_ok()
            });
            if is_counted {
                let handle = Handle(found);
                if ptr::eq(slot.load(Acquire), found) {
                    return Some(handle);
                }
            }
            // The slot has changed already, and the next load or a later one will show it.
            std::hint::spin_loop();
        }
    }

    /// Returns false if `fd` is beyond the table.
    pub fn insert(&self, fd: RawFd, handle: Handle<T>) -> bool {
        let Some(slot) = self.slots.get_or_make(fd) else {
            return false;
        };
        let previous = slot.swap(ptr::from_ref(handle.0).cast_mut(), AcqRel);
        // The slot has taken over its count.
        std::mem::forget(handle);
        drop(node(previous).map(Handle));
        true
    }

    pub fn remove(&self, fd: RawFd) -> Option<Handle<T>> {
        node(self.slots.get(fd)?.swap(ptr::null_mut(), AcqRel)).map(Handle)
    }
}

#[inline(always)]
fn node<T>(pointer: *mut Node<T>) -> Option<&'static Node<T>> {
    // SAFETY: every pointer stored here is null or to a leaked node.
    unsafe { pointer.as_ref() }
}

impl<T> Handle<T> {
    #[cold]
    fn recycle(&mut self) {
        // SAFETY: this was the last handle, and `get` never revives a count of zero.
        unsafe { (*self.0.value.get()).assume_init_drop() };
        let _ = self.0.indexer.spares.fetch_update(Release, Relaxed, |top| {
            self.0.next_spare.store(top, Relaxed);
            Some(ptr::from_ref(self.0).cast_mut())
        });
    }

    /// Tells objects apart while handles to them exist.
    pub fn identity(&self) -> usize {
        ptr::from_ref(self.0).addr()
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value exists while any handle does.
        unsafe { (*self.0.value.get()).assume_init_ref() }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl<T> Drop for Handle<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // AcqRel: every use of the value comes before its destruction.
        let handles = &self.0.handles;
        if alone::decrement(handles).unwrap_or_else(|| handles.fetch_sub(1, AcqRel)) == 1 {
            self.recycle();
        }
    }
}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn an_object_lives_until_its_last_descriptor_and_handle_have_gone() {
        static INDEXER: Indexer<Arc<()>> = Indexer::new();
        let witness = Arc::new(());
        let handle = INDEXER.create(Arc::clone(&witness));
        let identity = handle.identity();
        assert!(INDEXER.insert(3, handle.clone()) && INDEXER.insert(70_000, handle.clone()));
        assert!(!INDEXER.insert(-1, handle.clone()) && !INDEXER.insert(RawFd::MAX, handle));
        assert!(
            [-1, 4, RawFd::MAX]
                .iter()
                .all(|&fd| INDEXER.get(fd).is_none())
        );

        let held = INDEXER.get(3).unwrap();
        assert!(INDEXER.remove(3).is_some() && INDEXER.remove(70_000).is_some());
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(held);
        assert_eq!(Arc::strong_count(&witness), 1);
        assert_eq!(
            INDEXER.create(witness).identity(),
            identity,
            "the node is reused"
        );
    }

    #[test]
    fn a_look_up_never_finds_another_descriptors_object() {
        static INDEXER: Indexer<(RawFd, Arc<()>)> = Indexer::new();
        let (witness, done) = (Arc::new(()), AtomicBool::new(false));
        let churn = || {
            for fd in (0..4).cycle().take(400_000) {
                INDEXER.insert(fd, INDEXER.create((fd, Arc::clone(&witness))));
                INDEXER.remove((fd + 2) % 4);
            }
        };
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let lookups = (0..4).cycle().take_while(|_| !done.load(Relaxed));
                let found = lookups.filter_map(|fd| Some((fd, INDEXER.get(fd)?)));
                found
                    .inspect(|(fd, object)| assert_eq!(*fd, (**object).0))
                    .count()
            });
            let other = scope.spawn(churn);
            churn();
            other.join().unwrap();
            done.store(true, Relaxed);
            assert!(reader.join().unwrap() > 0);
        });
        (0..4).for_each(|fd| drop(INDEXER.remove(fd)));
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
