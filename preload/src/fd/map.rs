//! Maps fds to reference-counted objects. A lookup takes no lock and never waits.
//!
//! A node's memory is never freed, only reused for another object of the same type. A reader may therefore take
//! a reference to a node that is being removed, and check afterwards that the fd still names it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::pages::PagedArray;
use crate::runtime::lock::Lock;
use crate::sys::single_thread;

struct Node<T: 'static> {
    /// Zero while the node is spare.
    references: AtomicUsize,
    next_spare: AtomicPtr<Node<T>>,
    map: &'static FdMap<T>,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is shared only while `references` is not zero, and then only as `&T`.
unsafe impl<T: Send + Sync> Sync for Node<T> {}

pub struct FdMap<T: 'static> {
    slots: PagedArray<AtomicPtr<Node<T>>>,
    spares: AtomicPtr<Node<T>>,
    /// Held to pop a spare node. With one such thread at a time, the stack of spares has no ABA problem.
    taking: Lock<()>,
}

/// A counted reference, which keeps an object alive whatever happens to its fds.
pub struct ObjectRef<T: 'static>(&'static Node<T>);

impl<T: Send + Sync> FdMap<T> {
    pub const fn new() -> Self {
        Self {
            slots: PagedArray::new(),
            spares: AtomicPtr::new(ptr::null_mut()),
            taking: Lock::new(()),
        }
    }

    pub fn create(&'static self, value: T) -> ObjectRef<T> {
        let node = self.take_spare().unwrap_or_else(|| {
            Box::leak(Box::new(Node {
                references: AtomicUsize::new(0),
                next_spare: AtomicPtr::default(),
                map: self,
                value: UnsafeCell::new(MaybeUninit::uninit()),
            }))
        });
        // SAFETY: a node with no references that is off the stack is ours alone.
        unsafe { (*node.value.get()).write(value) };
        // Release: pairs with the Acquire in `get`.
        node.references.store(1, Release);
        ObjectRef(node)
    }

    fn take_spare(&self) -> Option<&'static Node<T>> {
        let _only_taker = self.taking.lock();
        // Acquire: pairs with the Release in `ObjectRef::recycle`.
        let taken = self.spares.fetch_update(Acquire, Acquire, |top| {
            Some(node(top)?.next_spare.load(Relaxed))
        });
        node(taken.ok()?)
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Option<ObjectRef<T>> {
        let slot = self.slots.get(fd)?;
        loop {
            let found = node(slot.load(Acquire))?;
            let is_counted = single_thread::try_increment(&found.references).unwrap_or_else(|| {
                let raised = |count| (count > 0).then(|| count + 1);
                let references = &found.references;
                references.fetch_update(Acquire, Relaxed, raised).is_ok()
            });
            if is_counted {
                let reference = ObjectRef(found);
                if ptr::eq(slot.load(Acquire), found) {
                    return Some(reference);
                }
            }
            // The slot has changed already, and the next load or a later one will show it.
            std::hint::spin_loop();
        }
    }

    /// Returns false if `fd` is beyond the table.
    pub fn insert(&self, fd: RawFd, reference: ObjectRef<T>) -> bool {
        let Some(slot) = self.slots.get_or_make(fd) else {
            return false;
        };
        let previous = slot.swap(ptr::from_ref(reference.0).cast_mut(), AcqRel);
        // The slot now owns the reference.
        std::mem::forget(reference);
        drop(node(previous).map(ObjectRef));
        true
    }

    pub fn remove(&self, fd: RawFd) -> Option<ObjectRef<T>> {
        node(self.slots.get(fd)?.swap(ptr::null_mut(), AcqRel)).map(ObjectRef)
    }
}

#[inline(always)]
fn node<T>(pointer: *mut Node<T>) -> Option<&'static Node<T>> {
    // SAFETY: every pointer stored here is null or to a leaked node.
    unsafe { pointer.as_ref() }
}

impl<T> ObjectRef<T> {
    #[cold]
    fn recycle(&mut self) {
        // SAFETY: this was the last reference, and `get` never revives a count of zero.
        unsafe { (*self.0.value.get()).assume_init_drop() };
        let _ = self.0.map.spares.fetch_update(Release, Relaxed, |top| {
            self.0.next_spare.store(top, Relaxed);
            Some(ptr::from_ref(self.0).cast_mut())
        });
    }

    /// Tells objects apart while references to them exist.
    pub fn identity(&self) -> usize {
        ptr::from_ref(self.0).addr()
    }
}

impl<T> Deref for ObjectRef<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value exists while any reference does.
        unsafe { (*self.0.value.get()).assume_init_ref() }
    }
}

impl<T> Clone for ObjectRef<T> {
    fn clone(&self) -> Self {
        self.0.references.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl<T> Drop for ObjectRef<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // AcqRel: every use of the value comes before its destruction.
        let references = &self.0.references;
        let before = single_thread::decrement(references);
        if before.unwrap_or_else(|| references.fetch_sub(1, AcqRel)) == 1 {
            self.recycle();
        }
    }
}

impl<T> PartialEq for ObjectRef<T> {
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
        static MAP: FdMap<Arc<()>> = FdMap::new();
        let witness = Arc::new(());
        let reference = MAP.create(Arc::clone(&witness));
        let identity = reference.identity();
        assert!(MAP.insert(3, reference.clone()) && MAP.insert(70_000, reference.clone()));
        assert!(!MAP.insert(-1, reference.clone()) && !MAP.insert(RawFd::MAX, reference));
        assert!([-1, 4, RawFd::MAX].iter().all(|&fd| MAP.get(fd).is_none()));

        let held = MAP.get(3).unwrap();
        assert!(MAP.remove(3).is_some() && MAP.remove(70_000).is_some());
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(held);
        assert_eq!(Arc::strong_count(&witness), 1);
        let reused = MAP.create(witness);
        assert_eq!(reused.identity(), identity, "the node is reused");
    }

    #[test]
    fn a_look_up_never_finds_another_descriptors_object() {
        static MAP: FdMap<(RawFd, Arc<()>)> = FdMap::new();
        let (witness, done) = (Arc::new(()), AtomicBool::new(false));
        let churn = || {
            for fd in (0..4).cycle().take(400_000) {
                MAP.insert(fd, MAP.create((fd, Arc::clone(&witness))));
                MAP.remove((fd + 2) % 4);
            }
        };
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let lookups = (0..4).cycle().take_while(|_| !done.load(Relaxed));
                let found = lookups.filter_map(|fd| Some((fd, MAP.get(fd)?)));
                let checked = found.inspect(|(fd, object)| assert_eq!(*fd, (**object).0));
                checked.count()
            });
            let other = scope.spawn(churn);
            churn();
            other.join().unwrap();
            done.store(true, Relaxed);
            assert!(reader.join().unwrap() > 0);
        });
        (0..4).for_each(|fd| drop(MAP.remove(fd)));
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
