//! The list of providers: their names, and how each finds and opens its devices.

use rsocket_verbs::{Device, Error, Result};

use crate::any::{Any, OneOf};
use crate::ibverbs::Ibverbs;
use crate::kernel::sysfs::{self, Listing};
use crate::rxe::Rxe;
use crate::shm::Shm;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProviderKind {
    /// Shared memory, between processes on one host.
    Shm,
    /// Any NIC, through libibverbs and its vendor's driver.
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
            Self::Ibverbs => Ibverbs::NAME,
            Self::Rxe => Rxe::NAME,
        }
    }

    /// The devices that this provider would drive. Nothing is opened or loaded to find them.
    pub fn device_names(self) -> Result<Vec<String>> {
        if self == Self::Shm {
            return Ok(vec![Shm::DEVICE.to_owned()]);
        }
        let listings = sysfs::list()?.into_iter();
        let driven = listings.filter(|listing| self.drives(listing));
        Ok(driven.map(|listing| listing.name).collect())
    }

    /// Opens a device for the caller alone, whereas [`crate::Selection::device`] shares it.
    pub fn open(self, name: &str) -> Result<Device<Any>> {
        if self == Self::Shm && name == Shm::DEVICE {
            return Device::new(OneOf::Shm(()));
        }
        let mut listings = sysfs::list()?.into_iter();
        match listings.find(|listing| listing.name == name && self.drives(listing)) {
            Some(listing) => self.open_listed(&listing),
            None => Err(self.no_such_device(name)),
        }
    }

    /// Opens each device that this provider finds.
    pub fn devices(self) -> Result<Vec<Device<Any>>> {
        let names = self.device_names()?;
        names.iter().map(|name| self.open(name)).collect()
    }

    pub(crate) fn drives(self, listing: &Listing) -> bool {
        match self {
            Self::Shm => false,
            Self::Ibverbs => true,
            Self::Rxe => listing.is_rxe,
        }
    }

    pub(crate) fn open_listed(self, listing: &Listing) -> Result<Device<Any>> {
        Device::new(match self {
            Self::Shm => return Err(self.no_such_device(&listing.name)),
            Self::Ibverbs => OneOf::Ibverbs(Ibverbs::open(listing)?),
            Self::Rxe => OneOf::Rxe(Rxe::open(listing)?),
        })
    }

    fn no_such_device(self, name: &str) -> Error {
        Error::Driver(format!("{} has no device named {name}", self.name()))
    }
}
