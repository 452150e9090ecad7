//! The providers that implement `rsocket_verbs`, and the choice among them.
//!
//! `shm` joins processes on one host and is always there. `ibverbs` reaches any NIC through
//! libibverbs, and `rxe` reaches Soft-RoCE with no C library. [`Any`] is whichever provider a device
//! came from, for code that chooses at run time. Nothing here knows of addresses or connections.

#[cfg(test)]
mod abi_tests;
mod any;
mod ibverbs;
mod kernel;
mod rxe;
mod selection;
mod shm;
mod table;

pub use any::Any;
pub use selection::{Selection, Unusable};
pub use shm::Shm;
pub use shm::arena::discard_pages;
pub use table::ProviderKind;
