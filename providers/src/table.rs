//! The provider table.

use rsocket_verbs::{Device, Result};

use crate::any::OneOf;
use crate::{Any, Shm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProviderKind {
    /// Shared memory, between processes on one host.
    Shm,
}

impl ProviderKind {
    /// Every provider, in the default order of preference.
    pub const ALL: &[Self] = &[Self::Shm];

    /// The name that settings and reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => Shm::NAME,
        }
    }

    /// Opens each device that this provider finds.
    pub fn devices(self) -> Result<Vec<Device<Any>>> {
        match self {
            Self::Shm => Ok(vec![Device::new(OneOf::Shm(()))?]),
        }
    }
}
