//! The counterparts of `tokio::net`'s TCP types. They need the `tokio` feature.
//!
//! ```
//! use rsocket::tokio::{Listener, Stream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> std::io::Result<()> {
//!     let listener = Listener::bind("127.0.0.1:0").await?;
//!     let mut client = Stream::connect(listener.local_addr()?).await?;
//!     let (mut server, _) = listener.accept().await?;
//!
//!     client.write_u32(7).await?;
//!     assert_eq!(server.read_u32().await?, 7);
//!     Ok(())
//! }
//! ```
//!
//! A task that finds nothing to do yields to the others and polls again, for as long as
//! [`crate::Builder::spin`] says. Then it sleeps, and the stream's completion channel wakes it
//! through the runtime's I/O driver. No call blocks, and no connection has a thread.
//!
//! Every future here is cancel-safe: one that is dropped has read, written or accepted nothing.
//! As in `tokio::net`, making a stream panics outside a runtime that has I/O enabled.

mod async_io;
mod listener;
mod spin;
mod split;
mod stream;
mod waiting;

pub use listener::Listener;
pub use split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
pub use stream::Stream;
