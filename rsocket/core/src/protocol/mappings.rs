//! The tables of *mappings*: regions that a peer writes directly, as with librdmacm's `riomap` and
//! `riowrite`.
//!
//! A region's owner chooses a range of offsets for it, and announces that by writing into a slot of
//! the writer's table.

use std::collections::{BTreeMap, VecDeque};

use rsocket_verbs::RemoteAddress;

use super::hello::{Grant, Hello, MAPPING_BYTES};
use super::message::{Message, Violation};

/// One mapped region. A length of zero stands for an empty slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub offset: u64,
    pub len: u32,
    pub start: RemoteAddress,
    /// Whether `start` is the owner's staging ring, from which the owner copies each write into the region.
    pub is_staged: bool,
}

impl Mapping {
    /// How far into the region `offset` lies.
    #[inline]
    pub fn position_of(&self, offset: u64) -> Option<usize> {
        let position = offset.checked_sub(self.offset)?;
        (position < self.len.into()).then_some(position as usize)
    }

    /// Encodes a slot in the byte order of the table's owner.
    fn to_slot(self, big_endian: bool) -> [u8; MAPPING_BYTES] {
        let (start, len) = (self.start, self.len);
        let mut slot = [0; MAPPING_BYTES];
        slot[..8].copy_from_slice(&match big_endian {
            true => self.offset.to_be_bytes(),
            false => self.offset.to_le_bytes(),
        });
        slot[8..].copy_from_slice(&Grant { start, len }.to_slot(big_endian));
        slot
    }

    fn from_slot(slot: [u8; MAPPING_BYTES], is_staged: bool) -> Self {
        let offset = u64::from_ne_bytes(std::array::from_fn(|at| slot[at]));
        let Grant { start, len } = Grant::from_slot(std::array::from_fn(|at| slot[8 + at]));
        Self {
            offset,
            len,
            start,
            is_staged,
        }
    }
}

/// Both ends' mappings, as one end knows them.
#[derive(Debug)]
pub struct Mappings {
    peer: Hello,
    /// Our mappings, by their slot in the peer's table. Empty slots at the end are left out.
    own: Vec<Mapping>,
    /// Slots of `own` that the peer has not been told of, each at most once.
    changed: VecDeque<u16>,
    slots: u16,
    /// The peer's mappings, by their slot in our table. librdmacm never empties a slot, and the
    /// lowest that matches counts.
    targets: BTreeMap<u16, Mapping>,
}

impl Mappings {
    /// `slots` is the size of our table, which the peer fills.
    pub fn new(slots: u16, peer: &Hello) -> Self {
        Self {
            peer: *peer,
            own: Vec::new(),
            changed: VecDeque::new(),
            slots,
            targets: BTreeMap::new(),
        }
    }

    /// How many mappings of ours the peer has room for.
    pub fn capacity(&self) -> u16 {
        self.peer.mapping_slots
    }

    /// Whether the peer can write through a staging ring, which librdmacm cannot.
    pub fn peer_stages(&self) -> bool {
        self.peer.stages
    }

    pub fn vacant_slot(&self) -> Option<u16> {
        let slot = self.own.iter().take_while(|own| own.len > 0).count() as u16;
        (slot < self.capacity()).then_some(slot)
    }

    /// Whether one of our mappings has any of these offsets, which must not wrap.
    pub fn overlaps(&self, offset: u64, len: u32) -> bool {
        let end = offset + u64::from(len);
        (self.own.iter())
            .any(|own| own.len > 0 && own.offset < end && offset < own.offset + u64::from(own.len))
    }

    /// The slot of our mapping that has `offset`, and how far into the region that lies.
    pub fn find_own(&self, offset: u64) -> Option<(u16, usize)> {
        (self.own.iter().zip(0..)).find_map(|(own, slot)| Some((slot, own.position_of(offset)?)))
    }

    /// Fills a vacant slot, or empties one.
    pub fn set(&mut self, slot: u16, mapping: Mapping) {
        let index = usize::from(slot);
        let len = self.own.len().max(index + 1);
        self.own.resize(len, Mapping::default());
        self.own[index] = mapping;
        if !self.changed.contains(&slot) {
            self.changed.push_back(slot);
        }
    }

    /// The next write that tells the peer of a change: its address, bytes and message. librdmacm is
    /// sent no message, since it reads its table on demand and would never return the credit.
    pub fn take_update(&mut self) -> Option<(RemoteAddress, [u8; MAPPING_BYTES], Option<Message>)> {
        let slot = self.changed.pop_front()?;
        let mapping = self.own[usize::from(slot)];
        let to = (self.peer.after_table()).offset(u64::from(slot) * MAPPING_BYTES as u64);
        let is_staged = mapping.is_staged;
        let message = (self.peer.stages).then_some(Message::Mapping { slot, is_staged });
        Some((to, mapping.to_slot(self.peer.big_endian), message))
    }

    /// Records a change that the peer has written into our table, which `read_slot` reads.
    pub fn apply_update(
        &mut self,
        slot: u16,
        is_staged: bool,
        read_slot: impl FnOnce(usize) -> [u8; MAPPING_BYTES],
    ) -> Result<(), Violation> {
        if slot >= self.slots {
            return Err(Violation::OutOfTurn(Message::Mapping { slot, is_staged }));
        }
        match Mapping::from_slot(read_slot(slot.into()), is_staged) {
            Mapping { len: 0, .. } => self.targets.remove(&slot),
            mapping => self.targets.insert(slot, mapping),
        };
        Ok(())
    }

    /// The peer's mapping that has `offset`, and how far into it that lies.
    #[inline]
    pub fn find_target(&self, offset: u64) -> Option<(Mapping, usize)> {
        (self.targets.values()).find_map(|target| Some((*target, target.position_of(offset)?)))
    }
}
