//! The process's sockets and epoll sets: their types, their locks, and the table that finds them by fd.
//!
//! A tracked fd names one of three kinds of socket, an epoll set or an io_uring. The sockets are:
//!
//! - a [`TcpSocket`], which is a [`Connection`](crate::connection::Connection) on the real operating system;
//! - a [`NativeModeSocket`], which has no TCP under it;
//! - a [`Listener`], which only passes on to its connections any reason for staying on TCP.

mod epoll_set;
pub mod holding;
mod host;
mod listener;
mod locked;
pub mod native;
pub mod nic_service;
mod open_file;
mod os;
pub mod proxy;
mod reconcile;
mod remote_discovery;
mod socket;
pub mod table;
mod tcp_socket;

pub use epoll_set::{EpollSet, Hot, HotList};
pub use listener::{Listener, ListenerState};
pub use locked::Locked;
pub use native::NativeModeSocket;
pub use os::{TcpConnection, registrations};
pub use socket::{LockedSocket, Socket, SocketRef};
pub use tcp_socket::TcpSocket;
