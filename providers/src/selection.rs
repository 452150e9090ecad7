//! Which providers a process may use, and opening a NIC with the first of them that can drive it.

use std::sync::{Mutex, PoisonError};

use rsocket_sys::per_process::PerProcess;
use rsocket_verbs::{Device, DeviceAttributes, WeakDevice};

use crate::any::{Any, OneOf};
use crate::kernel::sysfs;
use crate::table::ProviderKind;

/// The devices that this process has open, so that its connections share them. A device may be here
/// more than once, since threads can differ in their credentials.
static OPEN_DEVICES: PerProcess<Mutex<Vec<OpenDevice>>> = PerProcess::new();

type OpenDevice = (ProviderKind, WeakDevice<Any>);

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
    #[error("{0} and {1} have the same node GUID, so the route does not tell them apart")]
    SameGuid(String, String),
    #[error(transparent)]
    Verbs(#[from] rsocket_verbs::Error),
}

impl Default for Selection {
    fn default() -> Self {
        let mut selection = Self::named([ProviderKind::Shm, ProviderKind::Ibverbs]);
        selection.allows_software = false;
        selection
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

    /// Whether shared memory is among the providers.
    pub fn has_shm(self) -> bool {
        self.kinds().any(|kind| kind == ProviderKind::Shm)
    }

    /// Whether any of the providers drives the kernel's RDMA devices: NICs, and Soft-RoCE.
    pub fn has_nics(self) -> bool {
        self.kinds().any(|kind| kind != ProviderKind::Shm)
    }

    /// Whether shared memory is the first choice.
    pub fn prefers_shm(self) -> bool {
        self.kinds[0] == Some(ProviderKind::Shm)
    }

    /// The same providers in the same order, except shared memory.
    #[must_use]
    pub fn without_shm(self) -> Self {
        let kinds = Self::named(self.kinds().filter(|&kind| kind != ProviderKind::Shm)).kinds;
        Self { kinds, ..self }
    }

    /// The kernel's device `guid`, from the first provider that can open it.
    ///
    /// Callers share one open device, which closes when the last of them drops it. It is opened
    /// afresh after a fork, after a change of credentials, and once it is lost.
    pub fn device(self, guid: u64) -> Result<Device<Any>, Unusable> {
        let kinds = self.without_shm();
        let mut open = (OPEN_DEVICES.get().lock()).unwrap_or_else(PoisonError::into_inner);
        let find_open = |kind| {
            let entries = open.iter().filter(|entry| entry.0 == kind);
            let mut devices = entries.filter_map(|(_, device)| device.upgrade());
            devices.find(|device| device.attributes().guid == guid && is_usable(device))
        };
        if let Some(device) = kinds.kinds().find_map(find_open) {
            self.check(device.attributes())?;
            return Ok(device);
        }

        let all = sysfs::list()?.into_iter();
        let mut listings = all.filter(|listing| listing.guid == guid);
        let listing = listings.next().ok_or(Unusable::NoProvider(guid))?;
        if let Some(twin) = listings.next() {
            return Err(Unusable::SameGuid(listing.name, twin.name));
        }
        // Checked before the device is opened, so that one which will not be used loads no library.
        self.check(&listing.attributes())?;
        let mut first_error = None;
        for kind in kinds.kinds().filter(|kind| kind.drives(&listing)) {
            match kind.open_listed(&listing) {
                Ok(device) => {
                    open.retain(|(_, device)| device.upgrade().is_some());
                    open.push((kind, device.downgrade()));
                    return Ok(device);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.map_or(Unusable::NoProvider(guid), Unusable::Verbs))
    }

    /// Whether a stream may use such a device, given that its provider is chosen.
    pub fn check(self, device: &DeviceAttributes) -> Result<(), Unusable> {
        if !device.writes_with_immediate {
            return Err(Unusable::NoImmediateData(device.name.clone()));
        }
        if device.is_software && !self.allows_software {
            return Err(Unusable::Software(device.name.clone()));
        }
        Ok(())
    }
}

/// Whether this thread can make new objects on an open device.
fn is_usable(device: &Device<Any>) -> bool {
    !device.is_lost()
        && match device.raw() {
            OneOf::Shm(()) => true,
            OneOf::Ibverbs(device) => device.is_usable(),
            OneOf::Rxe(device) => device.is_usable(),
        }
}

#[test]
fn a_device_without_immediate_data_is_refused() {
    let refusal = Selection::default().check(&DeviceAttributes::default());
    assert!(matches!(refusal, Err(Unusable::NoImmediateData(_))));
}
