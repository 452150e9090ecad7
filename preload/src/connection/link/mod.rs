//! The state of a connection that has left TCP for shared rings, and the policies for when to use them.
//!
//! A *ring* is a receive buffer that the peer writes with RDMA or through shared memory. Each end has one.

mod activity;
mod backpressure;
mod growth;
mod overrides;
mod rings;
mod spill_policy;

pub use backpressure::{
    NIC_RECHECK, RoomWait, is_backlogged, is_near_spill, is_short_of_room, is_worth_waiting_for,
    would_spill_wait,
};
pub use growth::Growth;
pub use overrides::Overrides;
pub use rings::{Link, is_next_message_readable};
