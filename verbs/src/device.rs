//! An open RDMA device (`ibv_context`): its attributes, its ports and its asynchronous events.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::attributes::{DeviceAttributes, PortAttributes};
use crate::error::{Error, Result};
use crate::events::DeviceEvent;
use crate::provider::Provider;

/// An open device. Clones share it, and so does everything made from it.
pub struct Device<P: Provider>(Arc<Opened<P>>);

/// A reference to a [`Device`] that does not keep it open, for a cache of open devices.
pub struct WeakDevice<P: Provider>(Weak<Opened<P>>);

impl<P: Provider> WeakDevice<P> {
    /// The device, unless everything that shared it has been dropped.
    pub fn upgrade(&self) -> Option<Device<P>> {
        self.0.upgrade().map(Device)
    }
}

struct Opened<P: Provider> {
    raw: P::Device,
    attributes: DeviceAttributes,
    is_lost: AtomicBool,
}

impl<P: Provider> Device<P> {
    /// Wraps a device that its provider has opened.
    pub fn new(raw: P::Device) -> Result<Self> {
        Ok(Self(Arc::new(Opened {
            attributes: P::query_device(&raw)?,
            raw,
            is_lost: AtomicBool::new(false),
        })))
    }

    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    pub fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.check_port(port)?;
        P::query_port(self.raw(), port)
    }

    /// Takes one event without blocking. Events queue up in the kernel until they are taken.
    pub fn next_event(&self) -> Result<Option<DeviceEvent>> {
        let event = P::next_device_event(self.raw())?;
        if event == Some(DeviceEvent::Lost) {
            self.set_lost();
        }
        Ok(event)
    }

    /// Whether any holder has learnt that the device has failed or been removed.
    pub fn is_lost(&self) -> bool {
        self.0.is_lost.load(Relaxed)
    }

    /// Makes [`Self::is_lost`] true for every holder. A connection manager calls this, since it
    /// hears of removals that some drivers do not report.
    pub fn set_lost(&self) {
        self.0.is_lost.store(true, Relaxed);
    }

    /// A reference that does not keep the device open.
    pub fn downgrade(&self) -> WeakDevice<P> {
        WeakDevice(Arc::downgrade(&self.0))
    }

    pub(crate) fn check_port(&self, port: u8) -> Result<()> {
        let ports = self.attributes().ports;
        if !(1..=ports).contains(&port) {
            return Err(Error::NoSuchPort { port, ports });
        }
        Ok(())
    }

    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(Error::Invalid("the objects belong to different devices"));
        }
        Ok(())
    }

    /// The provider's own object, as it was given to [`Self::new`].
    pub fn raw(&self) -> &P::Device {
        &self.0.raw
    }
}

impl<P: Provider> Clone for Device<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Provider> fmt::Debug for Device<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.attributes().name;
        f.debug_tuple("Device").field(name).finish()
    }
}
