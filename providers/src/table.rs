//! The provider table.

use rsocket_verbs::{Device, Result};

use crate::any::OneOf;
use crate::{Any, Shm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProviderKind {
    /// Shared memory, between processes on one host.
    Shm,
    /// Any card, through libibverbs and its vendor's driver.
    Ibverbs,
    /// Soft-RoCE, through the kernel's own interface.
    Rxe,
}

impl ProviderKind {
    /// Every provider, in the default order of preference.
    pub const ALL: &[Self] = &[Self::Shm, Self::Ibverbs, Self::Rxe];

    /// The name that settings and reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => Shm::NAME,
            Self::Ibverbs => "ibverbs",
            Self::Rxe => "rxe",
        }
    }

    /// Opens each device that this provider finds.
    pub fn devices(self) -> Result<Vec<Device<Any>>> {
        match self {
            Self::Shm => Ok(vec![Device::new(OneOf::Shm(()))?]),
            Self::Ibverbs | Self::Rxe => Ok(Vec::new()),
        }
    }
}
