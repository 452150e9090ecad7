//! Two endpoints joined by a model of a NIC: writes and TCP bytes arrive late, and no word is shared.

use std::collections::VecDeque;
use std::io::IoSlice;

use rsocket_core::protocol::{
    CONTROL_RECEIVES, Dialect, Endpoint, GRANT_BYTES, Gather, Geometry, Hello, Inbound, Message,
    Piece, Refused, SLOTS, Transport, Violation,
};
use rsocket_verbs::RemoteAddress;

const RING: RemoteAddress = RemoteAddress {
    address: 0x7000_0000,
    key: 1,
};
const TABLE: RemoteAddress = RemoteAddress {
    address: 0x100,
    key: 2,
};

/// Writes on their way to the other side.
#[derive(Default)]
pub struct Wire(VecDeque<(RemoteAddress, Vec<u8>, Option<Message>)>);

/// Writes in flight at which the model's send queue counts as full.
const SEND_QUEUE: usize = 12;
const SEND_BUFFER: usize = 20_000;

impl Transport for Wire {
    fn is_ready(&self) -> bool {
        self.0.len() < SEND_QUEUE
    }

    fn room(&self) -> usize {
        if self.is_ready() { SEND_BUFFER } else { 0 }
    }

    fn write(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), Refused> {
        self.0.push_back((to, bytes.to_vec(), message));
        Ok(())
    }
}

pub struct Side {
    pub endpoint: Endpoint,
    pub wire: Wire,
    ring: Vec<u8>,
    table: Vec<u8>,
    completions: VecDeque<(u32, u32)>,
    receives: u32,
    tcp_in_flight: VecDeque<u8>,
    tcp_queued: VecDeque<u8>,
    /// Counts on TCP start far from zero, where a mark needs both its parts.
    tcp_written: u64,
    tcp_read: u64,
    pub written: Vec<u8>,
    pub read: Vec<u8>,
    pub shut: bool,
}

pub struct Pair {
    pub sides: [Side; 2],
    dialect: Dialect,
}

impl Pair {
    pub fn new(dialect: Dialect, geometry: Geometry, tcp_start: u64) -> Self {
        let side = || {
            let (inbound, hello) = Inbound::new(dialect, geometry, RING, TABLE);
            // Both ends are alike, so each one's greeting is also its peer's.
            let peer = Hello::parse(&hello.encode()).unwrap();
            Side {
                endpoint: Endpoint::new(inbound, &peer).unwrap(),
                wire: Wire::default(),
                ring: vec![0; geometry.bytes()],
                table: vec![0; SLOTS as usize * GRANT_BYTES],
                completions: VecDeque::new(),
                receives: u32::from(geometry.credits) + CONTROL_RECEIVES,
                tcp_in_flight: VecDeque::new(),
                tcp_queued: VecDeque::new(),
                tcp_written: tcp_start,
                tcp_read: tcp_start,
                written: Vec::new(),
                read: Vec::new(),
                shut: false,
            }
        };
        Self {
            sides: [side(), side()],
            dialect,
        }
    }

    fn ends(&mut self, from: usize) -> [&mut Side; 2] {
        self.sides.get_disjoint_mut([from, 1 - from]).unwrap()
    }

    /// Lands some of the writes that `from` has posted.
    pub fn deliver(&mut self, from: usize, count: usize) {
        let [near, far] = self.ends(from);
        let count = count.min(near.wire.0.len());
        for (to, bytes, message) in near.wire.0.drain(..count) {
            if !bytes.is_empty() {
                let (start, memory) = if to.key == RING.key {
                    (RING, &mut far.ring)
                } else {
                    (TABLE, &mut far.table)
                };
                let offset = (to.address - start.address) as usize;
                memory[offset..offset + bytes.len()].copy_from_slice(&bytes);
            }
            if let Some(message) = message {
                far.receives = far.receives.checked_sub(1).expect("no receive was posted");
                far.completions
                    .push_back((message.encode(), bytes.len() as u32));
            }
        }
    }

    pub fn deliver_tcp(&mut self, from: usize, count: usize) {
        let [near, far] = self.ends(from);
        let count = count.min(near.tcp_in_flight.len());
        far.tcp_queued.extend(near.tcp_in_flight.drain(..count));
    }

    /// Writes in two parts. Beside TCP, what the ring does not take is spilled.
    pub fn write(&mut self, from: usize, len: usize, split: usize) {
        let side = &mut self.sides[from];
        if side.shut {
            return;
        }
        let start = side.written.len();
        let bytes: Vec<u8> = (start..start + len)
            .map(|at| (at * 7 + at / 256 + from) as u8)
            .collect();
        let (head, tail) = bytes.split_at(split.min(len));
        let parts = [IoSlice::new(head), IoSlice::new(&[]), IoSlice::new(tail)];
        let mut data = Gather::vectored(&parts);
        let outbound = &mut side.endpoint.outbound;
        outbound.mark(side.tcp_written, &mut side.wire).unwrap();
        while outbound.send(&mut data, &mut side.wire).unwrap() > 0 {}
        let (on_ring, rest) = bytes.split_at(len - data.len());
        side.written.extend(on_ring);
        if self.dialect == Dialect::BesideTcp && !rest.is_empty() {
            // Ring writes complete first; the spill message itself may lag behind TCP.
            self.deliver(from, usize::MAX);
            let side = &mut self.sides[from];
            side.endpoint.outbound.spill(&mut side.wire).unwrap();
            side.tcp_in_flight.extend(rest);
            side.tcp_written += rest.len() as u64;
            side.written.extend(rest);
        }
    }

    /// Lets everything arrive and be read.
    pub fn settle(&mut self) {
        let progress = |pair: &Self| pair.sides.iter().map(|side| side.read.len()).sum::<usize>();
        let mut quiet_rounds = 0;
        while quiet_rounds < 3 {
            let before = progress(self);
            for from in 0..2 {
                self.deliver(from, usize::MAX);
                self.deliver_tcp(from, usize::MAX);
                self.sides[1 - from].read(usize::MAX);
            }
            quiet_rounds = if progress(self) == before {
                quiet_rounds + 1
            } else {
                0
            };
        }
    }
}

impl Side {
    pub fn handle(&mut self, immediate: u32, bytes: u32) -> Result<(), Violation> {
        let slot = |index: usize| {
            self.table[index * GRANT_BYTES..][..GRANT_BYTES]
                .try_into()
                .unwrap()
        };
        self.endpoint.handle(immediate, bytes, slot).map(drop)
    }

    pub fn poll(&mut self) {
        while let Some((immediate, bytes)) = self.completions.pop_front() {
            self.handle(immediate, bytes).unwrap();
            self.receives += 1;
        }
        if self.endpoint.inbound.is_ended() {
            self.endpoint.outbound.end(&mut self.wire).unwrap();
        }
        self.endpoint.inbound.grant(&mut self.wire).unwrap();
    }

    pub fn grow_ring(&mut self) {
        let inbound = &mut self.endpoint.inbound;
        inbound.grow_ring(RING.offset(inbound.geometry().small_bytes() as u64));
    }

    pub fn offer(&mut self) {
        self.endpoint.inbound.offer(self.tcp_read);
        self.poll();
    }

    /// As a real reader does, it asks TCP only when the lanes say to.
    pub fn read(&mut self, limit: usize) {
        let asks_tcp = self.endpoint.inbound.lanes().expects_tcp();
        let mut queued = if asks_tcp { self.tcp_queued.len() } else { 0 };
        self.poll();
        let inbound = &mut self.endpoint.inbound;
        let (start, promised) = (self.read.len(), inbound.lanes().deliverable(queued));
        while let (Some(piece), left @ 1..) = (
            inbound.lanes().next(queued),
            limit - (self.read.len() - start),
        ) {
            match piece {
                Piece::Ring(len) => {
                    let range = inbound.readable(0);
                    let len = len.min(left).min(range.len());
                    self.read.extend(&self.ring[range][..len]);
                    inbound.consume(Piece::Ring(len));
                }
                Piece::Tcp(len) => {
                    let len = len.min(left);
                    self.read.extend(self.tcp_queued.drain(..len));
                    self.tcp_read += len as u64;
                    queued -= len;
                    if inbound.is_offering() {
                        inbound.consume(Piece::Tcp(len));
                    }
                }
            }
        }
        assert_eq!(self.read.len() - start, promised.min(limit));
        self.poll();
    }
}
