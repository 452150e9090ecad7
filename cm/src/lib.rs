//! The connection manager: it finds a peer by address and takes two queue pairs to ready-to-send.
//!
//! No call blocks except the two `wait`s, and nothing runs in the background: a connection moves on
//! when its owner asks for events. The manager never owns a queue pair and never carries data.
//!
//! | active side | passive side |
//! |---|---|
//! | [`Id::resolve_address`], then [`Event::AddressResolved`] | [`Id::bind`], [`Id::listen`] |
//! | [`Id::resolve_route`], then [`Event::RouteResolved`] | |
//! | [`Id::prepare`], [`Id::connect`] | [`Event::ConnectRequest`] |
//! | [`Event::ConnectResponse`] or [`Event::Rejected`] | [`Id::prepare`], [`Id::accept`]; or [`Id::reject`] |
//! | [`Id::establish`] | [`Event::Established`] |
//! | [`Id::disconnect`] | [`Event::Disconnected`] |

mod address;
mod channel;
mod error;
mod event;
mod id;
mod local;
mod options;

pub use address::Address;
pub use channel::{EventChannel, Key};
pub use error::{Error, Result};
pub use event::{Event, Rejection};
pub use id::Id;
pub use options::Setting;
