//! The connection manager's tests. Those named `on_device` need an RDMA device.

#[macro_use]
mod support;

mod connections;
mod devices;
mod local;
mod ports;
mod rping;
