//! What every rsocket crate needs from the operating system: descriptors, clocks, threads and the
//! identity of a process across `fork`.
//!
//! It knows nothing of RDMA or sockets. It is internal, and may change in any release.

pub mod clock;
pub mod descriptor;
pub mod disposal;
pub mod fault;
pub mod generation;
pub mod memfd;
pub mod prefetch;
pub mod process_id;
pub mod thread;

pub use descriptor::Descriptor;
