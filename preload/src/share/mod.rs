//! Sockets that several processes have open. `holders` finds out whether any other does, and `relay` gives
//! unread ring bytes to a reader that the hooks cannot follow.

pub mod holders;
pub mod relay;
pub mod withhold;
