//! Protection domains and memory regions.

use std::sync::Arc;

use crate::{Device, Error, Provider, RemoteAddress, Result, Segment, Window};

bitflags::bitflags! {
    /// What may be done to a region, beside reading it locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 2;
        const REMOTE_READ = 4;
    }
}

/// What a protection domain will be used for. A provider that needs no such hints ignores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DomainOptions {
    /// Room for all its regions and receive queues. Only the pages in use cost memory.
    pub capacity: usize,
    /// Only one endpoint will be taken from it, after which it holds no descriptor.
    pub single_peer: bool,
}

impl Default for DomainOptions {
    fn default() -> Self {
        Self {
            capacity: 256 << 20,
            single_peer: false,
        }
    }
}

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

/// How requests name a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionKeys {
    pub address: u64,
    pub local: u32,
    pub remote: u32,
}

impl RegionKeys {
    pub fn new(address: u64, local: u32, remote: u32) -> Self {
        Self {
            address,
            local,
            remote,
        }
    }

    #[inline]
    fn remote_address(self) -> RemoteAddress {
        RemoteAddress {
            address: self.address,
            key: self.remote,
        }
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

/// The caller's own memory, opened to a device. Dropping it revokes its keys.
pub struct Registration<P: Provider> {
    _raw: P::Registration,
    keys: RegionKeys,
    _domain: Arc<Domain<P>>,
}

impl<P: Provider> Registration<P> {
    /// A synchronous device refuses: its peers could reach those bytes only by sharing their pages.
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
