//! What the providers of the kernel's RDMA devices (`ibverbs` and `rxe`) share: discovery,
//! registered memory, queue pair state, the encoding of requests, and safety across `fork`.
//!
//! A [`driver::Driver`] only carries commands to a device and requests to its queues.

pub mod abi;
mod device;
pub mod driver;
#[cfg(test)]
mod fake_nic;
mod pair;
pub mod provider;
pub mod sys;
pub mod sysfs;
pub mod transition;
pub mod work;
