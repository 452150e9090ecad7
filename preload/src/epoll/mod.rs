//! `epoll_ctl` and `epoll_wait` on sets whose sockets may be read from shared rings, which the kernel
//! cannot see. [`registration`](crate::registration) describes what the kernel's set holds for those.

mod control;
mod event_buffer;
pub mod sets;
mod wait;

pub use control::{control, prepare_kernel_to_refuse};
pub use wait::wait;
