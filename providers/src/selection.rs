//! Which providers a process may use, and the device that one of them has for a route.

use rsocket_verbs::Device;

use crate::{Any, ProviderKind};

/// Providers in order of preference. The default is `shm` and `ibverbs`, without software devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    kinds: [Option<ProviderKind>; ProviderKind::ALL.len()],
    allows_software: bool,
}

/// Why the device that a route leads to cannot carry a stream.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unusable {
    #[error("{0} is an iWARP device, which has no write with immediate data")]
    NoImmediateData(String),
    #[error("{0} is a software device, and those are used only when RSOCKET_PROVIDERS is set")]
    Software(String),
    #[error("no chosen provider drives the device {0:016x}")]
    NoProvider(u64),
    #[error(transparent)]
    Verbs(#[from] rsocket_verbs::Error),
}

impl Default for Selection {
    fn default() -> Self {
        let kinds = Self::named([ProviderKind::Shm, ProviderKind::Ibverbs]).kinds;
        Self {
            kinds,
            allows_software: false,
        }
    }
}

impl Selection {
    /// The providers that a user has asked for by name, which may drive software devices too.
    pub fn named(wanted: impl IntoIterator<Item = ProviderKind>) -> Self {
        let mut kinds = [None; ProviderKind::ALL.len()];
        for kind in wanted.into_iter().map(Some) {
            let mut places = kinds.iter_mut();
            if let Some(place) = places.find(|place| place.is_none() || **place == kind) {
                *place = kind;
            }
        }
        Self {
            kinds,
            allows_software: true,
        }
    }

    pub fn kinds(self) -> impl Iterator<Item = ProviderKind> {
        self.kinds.into_iter().flatten()
    }

    pub fn has_shm(self) -> bool {
        self.kinds().any(|kind| kind == ProviderKind::Shm)
    }

    /// Whether any of them drives the kernel's RDMA devices.
    pub fn has_devices(self) -> bool {
        self.kinds().any(|kind| kind != ProviderKind::Shm)
    }

    /// Whether shared memory comes before every provider of devices.
    pub fn prefers_shm(self) -> bool {
        self.kinds[0] == Some(ProviderKind::Shm)
    }

    #[must_use]
    pub fn without_shm(self) -> Self {
        let kinds = Self::named(self.kinds().filter(|&kind| kind != ProviderKind::Shm)).kinds;
        Self { kinds, ..self }
    }

    /// Opens the kernel's device `guid` with the first provider that drives it.
    pub fn device(self, guid: u64) -> Result<Device<Any>, Unusable> {
        for kind in self.without_shm().kinds() {
            let mut devices = kind.devices()?.into_iter();
            if let Some(device) = devices.find(|device| device.attributes().guid == guid) {
                let attributes = device.attributes();
                if !attributes.writes_with_immediate {
                    return Err(Unusable::NoImmediateData(attributes.name.clone()));
                }
                if attributes.is_software && !self.allows_software {
                    return Err(Unusable::Software(attributes.name.clone()));
                }
                return Ok(device);
            }
        }
        Err(Unusable::NoProvider(guid))
    }
}
