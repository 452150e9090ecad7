//! What every rsocket crate needs from the operating system: descriptors, clocks, threads, mappings
//! and the identity of a process across `fork`.
//!
//! The crate knows nothing of RDMA or sockets. It is internal, and may change in any release.

pub mod clock;
pub mod deferred_close;
pub mod descriptor;
pub mod fault;
pub mod generation;
pub mod layout;
pub mod mapping;
pub mod memfd;
pub mod per_process;
pub mod prefetch;
pub mod process_id;
pub mod thread;

pub use descriptor::Descriptor;
