//! The kernel back end: ids in the kernel's own connection manager, which reach other hosts and
//! other RDMA programs. It speaks to `/dev/infiniband/rdma_cm`, and uses no library.

mod abi;
mod attributes;
mod connection;
mod handle;
#[cfg(test)]
mod layouts;
mod port;
mod records;
mod sys;

pub(crate) use connection::Connection;
pub(crate) use port::Port;
