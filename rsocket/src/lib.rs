//! Byte streams over RDMA, in the manner of [`std::net`].
//!
//! ```
//! use std::io::{Read, Write};
//!
//! use rsocket::{Listener, Stream};
//!
//! fn main() -> std::io::Result<()> {
//!     let listener = Listener::bind("127.0.0.1:0")?;
//!     let mut client = Stream::connect(listener.local_addr()?)?;
//!     let (mut server, _) = listener.accept()?;
//!
//!     client.write_all(b"hello")?;
//!     drop(client);
//!     let mut greeting = String::new();
//!     server.read_to_string(&mut greeting)?;
//!     assert_eq!(greeting, "hello");
//!     println!("{greeting} over {}", server.provider());
//!     Ok(())
//! }
//! ```
//!
//! Two ends on one host meet through shared memory, which needs no device or set-up. Two on
//! different hosts meet through an InfiniBand or RoCE device, with no change to the program. The
//! other end may be this crate, the C library, a preloaded program in native mode, or librdmacm.
//! It is never plain TCP: these ports are RDMA's own.
//!
//! | for | use |
//! |---|---|
//! | a port from `std::net` | `use rsocket::{Listener as TcpListener, Stream as TcpStream};` |
//! | providers, ring sizes, spinning | [`Builder`] |
//! | many streams in one thread | [`Poller`], or the `tokio` feature and its module |
//! | fewer copies | [`Stream::reserve`], [`Stream::borrow_received`] and [`Stream::map`] |
//!
//! Linking this crate hooks nothing. While a process has sockets it has one more thread, named
//! `rsocket`, which makes handshakes and notices dead peers.
//!
//! # Where it differs from TCP
//!
//! - A writer can be at most one receive ring ahead of its reader, and then waits.
//! - Between hosts, a peer that is killed gives [`ConnectionReset`](std::io::ErrorKind::ConnectionReset),
//!   never the end of the stream.
//! - A socket has no descriptor, and cannot be used in a forked child.
//! - An error with a cause that TCP does not have, such as a missing device, names that cause and
//!   has no [`raw_os_error`](std::io::Error::raw_os_error).
#![warn(missing_docs)]

mod builder;
mod in_place;
mod listener;
mod poller;
mod region;
mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;
mod view;

pub use builder::Builder;
pub use in_place::{Received, Reservation};
pub use listener::{Incoming, Listener};
pub use poller::{Event, Interest, Pollable, Poller};
pub use region::Region;
#[doc(inline)]
pub use rsocket_core::engine::native::Counters;
pub use stream::Stream;
pub use view::View;
