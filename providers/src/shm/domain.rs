//! Protection domains and memory regions on shared memory. A domain is one [`Arena`], from which
//! regions and inboxes are allocated.

use std::sync::Arc;

use parking_lot::Mutex;
use rsocket_sys::Descriptor;
use rsocket_sys::process_id::ProcessId;
use rsocket_verbs::{Access, DomainOptions, Error, RegionKeys, Result, Window};
use slab::Slab;

use super::allocator::Allocator;
use super::arena::{Arena, Extent, MAX_REGIONS, make_key, row_of};

pub struct Domain {
    pub arena: Arena,
    single_peer: bool,
    creator: ProcessId,
    /// Locked on set-up paths only.
    allocations: Mutex<Allocations>,
}

struct Allocations {
    memfd: Option<Descriptor>,
    allocator: Allocator,
    rows: Slab<()>,
    generation: u32,
}

impl Allocations {
    /// The next value that tells a key or an inbox from earlier ones: 24 bits, and never zero.
    fn next_generation(&mut self) -> u32 {
        self.generation = self.generation % 0xff_ffff + 1;
        self.generation
    }
}

impl Domain {
    pub fn new(options: DomainOptions) -> Result<Self> {
        let (arena, memfd, space) = Arena::create(options.capacity)?;
        let allocations = Mutex::new(Allocations {
            memfd: Some(memfd),
            allocator: Allocator::new(space),
            rows: Slab::new(),
            generation: 0,
        });
        Ok(Self {
            arena,
            single_peer: options.single_peer,
            creator: ProcessId::current(),
            allocations,
        })
    }

    /// Whether this is a forked child. A child shares the arena, and must not change it when it
    /// drops its objects. Nor may it lock `allocations`, which another of its parent's threads may
    /// have held.
    pub fn is_inherited(&self) -> bool {
        !self.creator.is_current()
    }

    /// A descriptor of the arena, for a peer.
    pub fn export(&self) -> Result<Descriptor> {
        let memfd = &mut self.allocations.lock().memfd;
        match memfd {
            Some(memfd) if !self.single_peer => rustix::io::fcntl_dupfd_cloexec(memfd, 0)
                .map(Descriptor::transient)
                .map_err(Error::from_call("dup")),
            _ => (memfd.take()).ok_or(Error::Invalid("the domain already has its one peer")),
        }
    }

    pub fn next_generation(&self) -> u32 {
        self.allocations.lock().next_generation()
    }
}

/// Zeroed memory in an arena, returned when dropped.
pub struct Block {
    pub domain: Arc<Domain>,
    pub extent: Extent,
}

impl Block {
    pub fn new(domain: &Arc<Domain>, len: usize) -> Result<Self> {
        let allocator = &mut domain.allocations.lock().allocator;
        let allocation = allocator.allocate(len).ok_or_else(|| Error::Limit {
            what: "the memory asked of the domain",
            requested: len as u64,
            limit: allocator.largest_free().into(),
        })?;
        let block = Self {
            domain: Arc::clone(domain),
            extent: allocation.extent,
        };
        if allocation.reused {
            block.window(block.extent).clear();
        }
        Ok(block)
    }

    #[inline]
    fn window(&self, part: Extent) -> Window<'_> {
        let window = self.domain.arena.window(part);
        window.expect("a block lies inside its arena")
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.domain.is_inherited() {
            self.domain.allocations.lock().allocator.free(self.extent);
        }
    }
}

pub struct Region {
    block: Block,
    /// The block without its padding.
    extent: Extent,
    key: u32,
}

impl Region {
    pub fn new(domain: &Arc<Domain>, len: usize, access: Access) -> Result<(Self, RegionKeys)> {
        let block = Block::new(domain, len)?;
        let key = {
            let mut allocations = domain.allocations.lock();
            let count = allocations.rows.len() as u64 + 1;
            Error::check_limit("the number of regions", count, MAX_REGIONS as u64)?;
            make_key(allocations.rows.insert(()), allocations.next_generation())
        };
        let (offset, len) = (block.extent.offset, len as u32);
        let extent = Extent { offset, len };
        domain.arena.publish(key, access, extent);
        // Addresses are offsets, so that no pointer of ours reaches a peer.
        let keys = RegionKeys::new(extent.offset.into(), key, key);
        Ok((Self { block, extent, key }, keys))
    }

    #[inline]
    pub fn memory(&self) -> Window<'_> {
        self.block.window(self.extent)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let domain = &self.block.domain;
        if !domain.is_inherited() {
            domain.arena.revoke(self.key);
            domain.allocations.lock().rows.remove(row_of(self.key));
        }
    }
}
