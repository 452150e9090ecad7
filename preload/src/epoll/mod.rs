//! epoll.
//!
//! The program's own kernel set stays the thing that threads sleep on. While a socket is on TCP
//! its registration is the program's, and we only record it. Once it is read from a ring we *adopt*
//! the registration: the kernel's entry becomes an edge-triggered one that carries a [`token`],
//! the doorbell joins the set too, and `epoll_ctl` changes our record with no system call.
//!
//! An adopted socket is *hot* or *cold*. Each wait polls the rings of the hot ones. One that stays
//! idle is armed and goes cold until the kernel reports it, so a wait costs only what is active.

mod control;
mod listing;
mod membership;
mod nesting;
mod publish;
mod release;
mod reports;
mod scan;
mod set;
mod sharing;
mod timers;
mod token;
mod wait;
mod watch;

pub use control::{control, forget_deleted, prepare_kernel_to_refuse};
pub use nesting::{control_inner, nest};
pub use publish::readiness;
pub use set::Set;
use sharing::SHARED_SET;
pub use sharing::{before_close, delete_stale_entries, reconcile_after_fork};
pub use wait::{Asleep, wait};
pub use watch::{Watch, note_events, notify_all};
