//! The `pthread_atfork` handlers.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;

use crate::fd::{Handle, tags};
use crate::runtime::heap::{HEAP, Heap};
use crate::runtime::local::local;
use crate::runtime::lock::Guard;
use crate::runtime::process::{self, Standing};
use crate::runtime::{signals, stack};
use crate::share::holders::family::{self, GapLock};
use crate::stats::board;
use crate::{coverage, descriptors, service, sys};

/// The guards that a fork holds: the heap's, and all the others with the handles that they borrow,
/// and the lock that stands for the child until it has taken its own.
struct Held(UnsafeCell<Option<Guards>>);
type Guards = (Guard<'static, Heap>, Box<dyn Any>, Option<GapLock>);

// SAFETY: only the thread that holds the table's lock touches it.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// Hands every connection back to TCP, and takes every lock so that the child finds none held.
///
/// # Safety
/// The same thread must call [`after_fork`] next, in the parent and in the child.
pub unsafe extern "C" fn before_fork() {
    /// The handles are dropped after the guards that borrow from them.
    fn extend<T>(handle: &Handle<T>) -> &'static T {
        // SAFETY: see above.
        unsafe { &*std::ptr::from_ref(&**handle) }
    }
    stack::run(|| {
        let (step, table) = (service::STEP.lock(), descriptors::TABLE.lock());
        let (sets, sockets) = (descriptors::all_sets(), descriptors::all_sockets());
        let scans: Vec<_> = sets.iter().map(|set| extend(set).lock_scan()).collect();
        let mut states: Vec<_> = sockets.iter().map(|socket| extend(socket).lock()).collect();

        let is_shared = states.iter_mut().fold(false, |is_shared, state| {
            state.prepare_to_fork() | is_shared
        });
        let birth = is_shared.then(family::expect_child).flatten();
        let members: Vec<_> = sets
            .iter()
            .map(|set| extend(set).prepare_to_fork())
            .collect();
        let others = Box::new((
            service::lock_desk(),
            board::lock(),
            coverage::lock_for_fork(),
            members,
            states,
            scans,
            sockets,
            sets,
            table,
            step,
        ));
        rsocket_sys::fault_point!("fork.prepared");
        local().standing.set(Standing::Forking);
        // SAFETY: this thread holds the table's lock.
        unsafe { *HELD.0.get() = Some((HEAP.lock(), others, birth)) };
    });
}

/// # Safety
/// The calling thread must have called [`before_fork`].
pub unsafe extern "C" fn after_fork() {
    stack::run(|| {
        let is_child = process::take_ownership();
        rsocket_sys::fault_point!("fork.forked");
        if is_child {
            tags::forget_pollers();
            signals::forget_pending();
            // SAFETY: this is the child.
            unsafe { stack::leave_parent() };
            tags::having(tags::PRIVATE)
                .filter(|&fd| tags::get(fd) & (tags::GHOST | tags::CLOSING) != 0)
                .for_each(sys::thread::close_orphan);
            tags::having(tags::PRIVATE | tags::CLOSING)
                .for_each(|fd| tags::clear(fd, tags::CLOSING));
        }
        local().standing.set(Standing::Owner);
        // SAFETY: this thread holds the table's lock until what it takes is dropped.
        let mut held = unsafe { (*HELD.0.get()).take() };
        // The parent drops its copy first, or another thread's child could inherit that.
        let birth = held
            .as_mut()
            .and_then(|(.., birth)| birth.take())
            .filter(|_| is_child);
        drop(held);
        // Before any other handler can close a socket, which would end the parent's connection.
        if is_child {
            rsocket_sys::fault_point!("fork.child_started");
            board::leave_parent();
            crate::inherited::leave_parent();
            descriptors::all_sockets()
                .iter()
                .for_each(|socket| socket.leave_parent());
            family::note_start();
            drop(birth);
            crate::namespaces::leave_parent();
        }
    });
}
