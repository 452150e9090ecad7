//! The `pthread_atfork` handlers, which hold every lock of ours across the fork so that the child finds
//! nothing half-changed.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;

use crate::eligibility::scan;
use crate::epoll::sets;
use crate::fd::{ObjectRef, private, tags};
use crate::lifecycle::{inherited, namespaces};
use crate::registry::{EpollSet, Socket, nic_service, table};
use crate::runtime::heap::{HEAP, Heap};
use crate::runtime::lock::LockGuard;
use crate::runtime::process::ThreadRole;
use crate::runtime::{process, service, signals, stack};
use crate::share::holders::fork_tree;
use crate::share::holders::fork_tree::GapEventfd;
use crate::stats::board;

/// What a fork holds: the heap's guard, all the other guards with the objects that they borrow, and the
/// eventfd that keeps shared sockets from upgrading until the child has taken its own locks on them.
struct ForkGuards(UnsafeCell<Option<Guards>>);
type Guards = (LockGuard<'static, Heap>, Box<dyn Any>, Option<GapEventfd>);

// SAFETY: only the thread that holds the table's lock touches it.
unsafe impl Sync for ForkGuards {}

static GUARDS: ForkGuards = ForkGuards(UnsafeCell::new(None));

/// Puts every connection on TCP, and takes every lock.
///
/// # Safety
/// The same thread must call [`after_fork`] next, in the parent and in the child.
pub unsafe extern "C" fn before_fork() {
    fn extend<T>(object: &ObjectRef<T>) -> &'static T {
        // SAFETY: `others` below drops each object after the guards that borrow from it.
        unsafe { &*std::ptr::from_ref(&**object) }
    }
    stack::run(|| {
        let (step, table) = (service::STEP.lock(), table::TABLE.lock());
        let (sets, sockets) = (table::all_sets(), table::all_sockets());
        let listeners = table::all_listeners();
        let hot_lists: Vec<_> = sets.iter().map(|set| extend(set).hot.lock()).collect();
        let lock_socket = |socket| Socket::lock_and_take_proxy(extend(socket));
        let mut states: Vec<_> = sockets.iter().map(lock_socket).collect();
        let listener_states: Vec<_> = listeners.iter().map(|one| extend(one).lock()).collect();

        let mut is_shared = false;
        for state in &mut states {
            is_shared |= state.prepare_to_fork();
        }
        let gap = is_shared.then(fork_tree::open_fork_gap).flatten();
        let lock_members = |set| sets::prepare_to_fork(&extend::<EpollSet>(set).kernel);
        let members: Vec<_> = sets.iter().map(lock_members).collect();
        let others = Box::new((
            nic_service::SERVED.lock(),
            service::QUEUE.lock(),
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
        unsafe { *GUARDS.0.get() = Some((HEAP.lock(), others, gap)) };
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
        let mut held = unsafe { (*GUARDS.0.get()).take() };
        // The parent closes the eventfd before it unlocks, or another thread's child could inherit it.
        let gap = held.as_mut().and_then(|(.., gap)| gap.take());
        let gap = gap.filter(|_| is_child);
        drop(held);
        // The child takes its share of the sockets before any other handler can close one, which would end
        // the parent's connection.
        if is_child {
            rsocket_sys::fault_point!("fork.child_started");
            board::leave_parent();
            inherited::leave_parent();
            for socket in table::all_sockets() {
                socket.leave_parent();
            }
            table::each_listener(|listener| listener.stats.leave_parent());
            fork_tree::close_fork_gap();
            drop(gap);
            namespaces::leave_parent();
        }
    });
}
