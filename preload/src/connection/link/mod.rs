//! The state of an upgraded connection: its rings, and the policies that decide when to use them.

mod activity;
mod backpressure;
mod deferred_shutdown;
mod growth;
mod overrides;
mod rings;
mod room_wait;
mod spill_policy;

pub use backpressure::{is_backlogged, is_near_spill, is_short_of_room, would_spill_wait};
pub use growth::Growth;
pub use overrides::Overrides;
pub use rings::{Link, is_next_message_readable};
pub use room_wait::{NIC_RECHECK, RoomWait, is_worth_waiting_for};
