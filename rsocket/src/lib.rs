//! Byte streams over RDMA.
