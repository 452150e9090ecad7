//! What the Rust, tokio and C APIs add to a [native socket](super::native): a lock, waiting, and a thread.
//!
//! Each call is made of *attempts*, which hold the socket's lock and never wait. Between attempts a
//! caller spins, or *parks*: it leaves a waker with the socket and sleeps on the socket's doorbell. One
//! *service thread* in the process does what cannot wait for the program's next call.

mod blocking;
mod members;
mod poll;
mod poll_set;
mod process;
mod service;
mod socket;
mod waiters;

pub use blocking::{ReceiveOptions, WaitLimit};
pub use members::Registration;
pub use poll::{KernelPoll, PollEntry, PollSource, poll_entries, set_sleep_function};
pub use poll_set::PollSet;
pub use socket::{SharedSocket, SocketGuard, SocketHandle, SocketState};
pub use waiters::WaiterId;
