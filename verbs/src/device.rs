//! An open device.

use std::fmt;
use std::sync::Arc;

use crate::{DeviceAttributes, Error, PortAttributes, Provider, Result};

/// An open device. Clones share it, and so does everything made from it.
pub struct Device<P: Provider>(Arc<Opened<P>>);

struct Opened<P: Provider> {
    raw: P::Device,
    attributes: DeviceAttributes,
}

impl<P: Provider> Device<P> {
    /// Wraps a device that its provider has opened.
    pub fn new(raw: P::Device) -> Result<Self> {
        let attributes = P::query_device(&raw)?;
        Ok(Self(Arc::new(Opened { raw, attributes })))
    }

    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    pub fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.check_port(port)?;
        P::query_port(self.raw(), port)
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

    pub(crate) fn raw(&self) -> &P::Device {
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
        f.debug_tuple("Device")
            .field(&self.attributes().name)
            .finish()
    }
}
