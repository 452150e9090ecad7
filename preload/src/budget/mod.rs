//! How much memory all of a process's upgrades may use, and when that is checked again.

mod reservation;
pub mod sweep_timer;

pub use reservation::{
    Cost, LARGEST_PEER_RING, Reservation, excess, expire, has_connections, has_large_rings,
    has_memory_for_socket, measure_if_stale,
};
