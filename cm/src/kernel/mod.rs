//! The kernel back end: ids in the kernel's own connection manager, which reach other hosts and
//! other RDMA programs. It speaks to `/dev/infiniband/rdma_cm`, and uses no library.

mod abi;
mod attributes;
mod connection;
mod id;
pub mod port;
mod sys;
