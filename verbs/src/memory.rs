//! Protection domains (`ibv_pd`) and the memory regions (`ibv_mr`) that are registered in them.

use std::sync::Arc;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::parameters::{Access, DomainOptions, RegionKeys};
use crate::provider::Provider;
use crate::window::Window;
use crate::work::{RemoteAddress, Segment};

/// The boundary of trust: a queue pair reaches only the regions of its own domain.
pub struct ProtectionDomain<P: Provider>(pub(crate) Arc<Domain<P>>);

// Here and in the other handles, fields drop in order: the object first, then its parents.
pub(crate) struct Domain<P: Provider> {
    pub raw: P::Domain,
    pub device: Device<P>,
}

impl<P: Provider> ProtectionDomain<P> {
    pub fn new(device: &Device<P>, options: DomainOptions) -> Result<Self> {
        Ok(Self(Arc::new(Domain {
            raw: P::create_domain(device.raw(), options)?,
            device: device.clone(),
        })))
    }

    pub fn device(&self) -> &Device<P> {
        &self.0.device
    }
}

/// Registered memory that the provider allocated. Dropping it revokes its keys.
pub struct MemoryRegion<P: Provider> {
    raw: P::Region,
    keys: RegionKeys,
    _domain: Arc<Domain<P>>,
}

impl<P: Provider> MemoryRegion<P> {
    /// Allocates `len` zeroed bytes, aligned to a cache line, and registers them.
    pub fn allocate(domain: &ProtectionDomain<P>, len: usize, access: Access) -> Result<Self> {
        check_region(len, access)?;
        let (raw, keys) = P::create_region(&domain.0.raw, len, access)?;
        Ok(Self {
            raw,
            keys,
            _domain: Arc::clone(&domain.0),
        })
    }

    #[inline]
    pub fn memory(&self) -> Window<'_> {
        P::region_memory(&self.raw)
    }

    /// Names a range for a local request, which fails if the range is outside the region.
    #[inline]
    pub fn segment(&self, offset: usize, len: u32) -> Segment {
        Segment {
            address: self.keys.address.wrapping_add(offset as u64),
            len,
            key: self.keys.local,
        }
    }

    /// Names the region's start for a peer's requests.
    #[inline]
    pub fn remote_address(&self) -> RemoteAddress {
        self.keys.remote_address()
    }
}

/// The caller's own memory, registered with a device. Dropping it revokes its keys.
pub struct Registration<P: Provider> {
    _raw: P::Registration,
    keys: RegionKeys,
    _domain: Arc<Domain<P>>,
}

impl<P: Provider> Registration<P> {
    /// Registers `memory`. The shared-memory device refuses, since a peer could reach those bytes
    /// only by sharing their whole pages.
    pub fn new(
        domain: &ProtectionDomain<P>,
        memory: Window<'static>,
        access: Access,
    ) -> Result<Self> {
        check_region(memory.len(), access)?;
        let (raw, keys) = P::register(&domain.0.raw, memory, access)?;
        Ok(Self {
            _raw: raw,
            keys,
            _domain: Arc::clone(&domain.0),
        })
    }

    /// Names the memory's start for a peer's requests.
    pub fn remote_address(&self) -> RemoteAddress {
        self.keys.remote_address()
    }
}

fn check_region(len: usize, access: Access) -> Result<()> {
    if len == 0 {
        return Err(Error::Invalid("a region cannot be empty"));
    }
    if access.contains(Access::REMOTE_WRITE) && !access.contains(Access::LOCAL_WRITE) {
        return Err(Error::Invalid("remote write needs local write as well"));
    }
    Ok(())
}
