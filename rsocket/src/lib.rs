//! Byte streams over RDMA.

#[doc(hidden)]
pub mod settings;
