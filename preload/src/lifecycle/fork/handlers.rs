//! The `pthread_atfork` handlers, which hold every lock of ours across the fork so that the child finds
//! nothing half-changed.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;

use crate::eligibility::scan;
use crate::epoll::sets;
use crate::fd::{ObjectRef, private, tags};
use crate::lifecycle::{inherited, namespaces};
use crate::registry::{Socket, nic_service, table};
use crate::runtime::heap::{HEAP, Heap};
use crate::runtime::lock::LockGuard;
use crate::runtime::process::ThreadRole;
use crate::runtime::{process, service, signals, stack};
use crate::share::holders::fork_tree;
use crate::share::holders::fork_tree::GapEventfd;
use crate::stats::board;

/// The guards that a fork holds: the heap's, and all the others with the handles that they borrow,
/// and the lock that stands for the child until it has taken its own.
struct Held(UnsafeCell<Option<Guards>>);
type Guards = (LockGuard<'static, Heap>, Box<dyn Any>, Option<GapEventfd>);

// SAFETY: only the thread that holds the table's lock touches it.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// Puts every connection on TCP, and takes every lock.
///
/// # Safety
/// The same thread must call [`after_fork`] next, in the parent and in the child.
pub unsafe extern "C" fn before_fork() {
    fn extend<T>(handle: &ObjectRef<T>) -> &'static T {
        // SAFETY: `others` below drops each handle after the guards that borrow from it.
        unsafe { &*std::ptr::from_ref(&**handle) }
    }
    stack::run(|| {
        let (step, table) = (service::STEP.lock(), table::TABLE.lock());
        let (sets, sockets) = (table::all_sets(), table::all_sockets());
        let listeners = table::all_listeners();
        let hot_lists: Vec<_> = sets.iter().map(|set| extend(set).hot.lock()).collect();
        let mut states: Vec<_> = sockets
            .iter()
            .map(|socket| extend(socket).lock_and_take_proxy())
            .collect();
        let listener_states: Vec<_> = listeners
            .iter()
            .map(|listener| extend(listener).lock())
            .collect();

        let is_shared = states.iter_mut().fold(false, |is_shared, state| {
            state.prepare_to_fork() | is_shared
        });
        let birth = is_shared.then(fork_tree::open_fork_gap).flatten();
        let members: Vec<_> = sets
            .iter()
            .map(|set| sets::prepare_to_fork(&extend(set).kernel))
            .collect();
        let others = Box::new((
            nic_service::SERVED.lock(),
            service::lock_queue(),
            board::lock(),
            scan::lock_for_fork(),
            members,
            states,
            listener_states,
            hot_lists,
            (sockets, listeners),
            sets,
            table,
            step,
        ));
        rsocket_sys::fault_point!("fork.prepared");
        process::set_role(ThreadRole::Forking);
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
            unsafe { stack::reset_after_fork() };
            tags::fds_with(tags::PRIVATE)
                .filter(|&fd| tags::get(fd) & (tags::KEEPALIVE | tags::CLOSING) != 0)
                .for_each(private::close_orphan);
            tags::fds_with(tags::PRIVATE | tags::CLOSING)
                .for_each(|fd| tags::clear(fd, tags::CLOSING));
        }
        process::set_role(ThreadRole::Owner);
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
            inherited::leave_parent();
            for socket in table::all_sockets() {
                match &*socket {
                    Socket::Tcp(socket) => socket.leave_parent(),
                    Socket::Native(socket) => socket.lock().leave_parent(),
                }
            }
            table::all_listeners()
                .iter()
                .for_each(|listener| listener.lock().stats.leave_parent());
            fork_tree::close_fork_gap();
            drop(birth);
            namespaces::leave_parent();
        }
    });
}
