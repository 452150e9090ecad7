//! The connection manager: it finds a peer by address and takes two queue pairs to ready-to-send.
//!
//! No call blocks except the two `wait`s, and nothing runs in the background: a connection moves on
//! when its owner asks for events. Only a socket in which a peer has left descriptors is closed by a
//! short-lived thread. The manager never owns a queue pair and never carries data.
//!
//! | active side | passive side |
//! |---|---|
//! | [`Id::resolve_address`], then [`Event::AddressResolved`] | [`Id::bind`], [`Id::listen`] |
//! | [`Id::resolve_route`], then [`Event::RouteResolved`] | |
//! | [`Id::prepare`], [`Id::connect`] | [`Event::ConnectRequest`] |
//! | [`Event::ConnectResponse`] or [`Event::Rejected`] | [`Id::prepare`], [`Id::accept`]; or [`Id::reject`] |
//! | [`Id::establish`] | [`Event::Established`] |
//! | [`Id::disconnect`] | [`Event::Disconnected`] |
//!
//! There are two back ends. The local one joins processes on one host through shared memory. The
//! kernel's reaches other hosts, and other RDMA programs, through a device. A listener takes requests
//! from both, and [`Id::resolve_address`] chooses between them. On a device:
//!
//! - Private data arrives padded with zeros to its limit. A rejection's is empty if it is all zeros.
//! - A lost message is sent again after about 4 s, which a [`Setting::Timeout`] should allow for.
//! - The kernel serves an id only under the credentials that made it. In a forked child, or after
//!   a change of user, the id gives [`Error::Disowned`] once and is closed.

mod address;
mod backend;
mod binding;
mod channel;
mod error;
mod event;
mod host;
mod id;
mod kernel;
mod local;
mod options;
mod path;

pub use address::Address;
pub use backend::HandshakeNumbers;
pub use channel::{EventChannel, Key};
pub use error::{Error, Rejection, Result};
pub use event::Event;
pub use id::Id;
pub use local::permit::Permit;
pub use options::Setting;
pub use path::PathRecord;
