//! One end of the stream protocol, with a peer that says anything and a program that goes on calling.

mod ledger;

use arbitrary::Arbitrary;
use rsocket_core::protocol::{
    Dialect, Endpoint, GRANT_BYTES, Gather, Hello, Inbound, MAPPING_BYTES, MAX_MESSAGE, Mappings,
    Message, Piece, SLOTS, STAGING_BYTES, STAGING_HEADER, StagingReader, StagingWriter, Violation,
};
use rsocket_verbs::RemoteAddress;

use self::ledger::{Ledger, RING};
use crate::script::{Immediate, Line, Sizes, decode, unroll};
use crate::target::{Target, reach, reach_if};

pub const TARGET: Target = Target {
    name: "protocol",
    goals: &[
        "a greeting is refused",
        "a read spans both lanes",
        "a large block is read",
        "a block is granted again",
        "runs pile up",
        "a message spans windows",
        "a spill",
        "a mapping is found",
        "the staging ring wraps",
        "a staged record is read",
        "an overflow",
        "no credit",
        "too many credits",
        "a bad window",
        "a mark goes back",
    ],
    body: |input| decode(input).into_iter().for_each(play),
};

const MAPPING_SLOTS: u16 = 4;
const MOST_STEPS: usize = 2048;
/// Past 64 runs no credits are granted, and each run costs four.
const RUNS_BEFORE_CREDITS_STOP: usize = 65;
static PAYLOAD: [u8; 1 << 16] = [0; 1 << 16];

#[derive(Arbitrary, Debug)]
pub struct Script {
    pub is_native: bool,
    pub sizes: Sizes,
    pub greeting: Greeting,
    pub lines: Vec<Line<Step>>,
}

#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Greeting {
    pub flags: u8,
    pub credits: u16,
    pub table: u64,
    pub slots: u32,
    pub first_window: Window,
}

#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Window {
    pub address: u64,
    pub len: u32,
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Step {
    /// The peer's write, and what the table then holds.
    Raw(Immediate, u8, [u8; MAPPING_BYTES]),
    /// As much data as the peer's windows hold, up to this.
    Data(u16),
    /// This many credits beyond the messages that we have sent, and perhaps a window.
    Credits(u16, Option<Window>),
    /// The peer spills so many bytes, and returns to the ring.
    Detour(u8),
    Send(u16),
    Stage(u16),
    FindMapping(u64),
    Mark(u64),
    Spill,
    Shutdown,
    End,
    Offer(u8),
    GoBulk,
    Read {
        tcp_queued: u8,
        limit: u16,
    },
    /// How much the send queue can take from now on. With `None` it refuses every write.
    Room(Option<u16>),
}

impl Greeting {
    fn encode(self, dialect: Dialect) -> Vec<u8> {
        let grant = |address: u64, len: u32| {
            [&address.to_be_bytes()[..], &[0; 4], &len.to_be_bytes()].concat()
        };
        [
            &[1, self.flags][..],
            &self.credits.to_be_bytes(),
            &[dialect as u8, 0, 0, 0],
            &grant(self.table, self.slots),
            &grant(self.first_window.address, self.first_window.len),
        ]
        .concat()
    }
}

impl Window {
    fn to_slot(self) -> [u8; MAPPING_BYTES] {
        let mut slot = [0; MAPPING_BYTES];
        slot[..8].copy_from_slice(&self.address.to_ne_bytes());
        slot[12..16].copy_from_slice(&self.len.to_ne_bytes());
        slot
    }
}

struct End {
    endpoint: Endpoint,
    mappings: Mappings,
    reader: StagingReader,
    writer: StagingWriter,
    ledger: Ledger,
    peer_tcp: u64,
    /// The engine then takes no more messages and posts nothing, but its program still reads.
    has_failed: bool,
}

pub fn play(script: Script) {
    let dialect = match script.is_native {
        true => Dialect::Native,
        false => Dialect::BesideTcp,
    };
    let geometry = script.sizes.geometry(script.is_native);
    let (inbound, hello) = Inbound::new(dialect, geometry, RING, RemoteAddress::default());
    let peer = Hello::parse(&script.greeting.encode(dialect)).expect("it has the right length");
    let Ok(endpoint) = Endpoint::new(inbound, &peer) else {
        return reach("a greeting is refused");
    };
    let mut end = End {
        endpoint,
        mappings: Mappings::new(MAPPING_SLOTS, &peer),
        reader: StagingReader::default(),
        writer: StagingWriter::default(),
        ledger: Ledger::new(geometry, &hello, script.greeting),
        peer_tcp: 0,
        has_failed: false,
    };
    for step in unroll(&script.lines, MOST_STEPS) {
        if !end.has_failed || matches!(step, Step::Read { .. }) {
            end.take(step);
        }
        if !end.has_failed {
            end.has_failed = end.endpoint.inbound.grant(&mut end.ledger).is_err();
        }
        end.ledger.audit(&end.endpoint.inbound);
    }
    end.check_runs();
}

impl End {
    fn take(&mut self, step: &Step) {
        let Endpoint {
            inbound, outbound, ..
        } = &mut self.endpoint;
        let ledger = &mut self.ledger;
        let posted = match *step {
            Step::Raw(immediate, bytes, slot) => return self.hear(immediate.bits(), bytes, slot),
            Step::Data(most) => {
                let bytes = ledger.unfilled().min(most.into()) as u32;
                return self.hear_message(Message::Data { bytes });
            }
            Step::Credits(ahead, window) => {
                let limit = outbound.messages().wrapping_add(ahead);
                let slot = window.unwrap_or_default().to_slot();
                let message = Message::Credits { limit };
                return self.hear(message.encode(), window.is_some().into(), slot);
            }
            Step::Detour(tcp_bytes) => return self.hear_detour(tcp_bytes),
            Step::Send(len) => {
                let mut data = Gather::new(&PAYLOAD[..len.into()]);
                outbound.send(&mut data, ledger).map(|sent| {
                    assert_eq!(sent + data.len(), usize::from(len));
                    assert_eq!(outbound.sent(), ledger.sent());
                })
            }
            Step::Stage(len) => {
                let len = usize::from(len).min(MAX_MESSAGE);
                if inbound.dialect() == Dialect::Native
                    && outbound.has_credit()
                    && self.writer.has_room()
                {
                    ledger.stage(self.writer.claim(len, outbound), STAGING_HEADER + len);
                }
                Ok(())
            }
            Step::FindMapping(offset) => {
                if let Some((mapping, position)) = self.mappings.find_target(offset) {
                    assert!(position < mapping.len as usize);
                    assert_eq!(mapping.offset + position as u64, offset);
                    reach("a mapping is found");
                }
                Ok(())
            }
            Step::Mark(tcp_bytes) => outbound.mark(tcp_bytes, ledger),
            Step::Spill => outbound.spill(ledger),
            Step::Shutdown => outbound.shutdown(ledger),
            Step::End => outbound.end(ledger),
            Step::Offer(tcp_read) => return inbound.offer(tcp_read.into()),
            Step::GoBulk => {
                if inbound.wants_large_ring() {
                    inbound.grow_ring(RING.offset(inbound.geometry().small_bytes() as u64));
                }
                Ok(())
            }
            Step::Read { tcp_queued, limit } => return self.read(tcp_queued.into(), limit.into()),
            Step::Room(room) => return ledger.room = room.map(usize::from),
        };
        self.has_failed = posted.is_err();
        assert!(posted.is_ok() || !self.endpoint.outbound.is_open());
    }

    fn hear_detour(&mut self, tcp_bytes: u8) {
        if !self.endpoint.inbound.lanes().expects_tcp() || self.peer_tcp > 0 {
            self.hear_message(Message::Spill);
        }
        self.peer_tcp += u64::from(tcp_bytes);
        self.hear_message(Message::MarkHigh(0));
        self.hear_message(Message::MarkLow(self.peer_tcp as u32));
    }

    fn hear_message(&mut self, message: Message) {
        self.hear(message.encode(), 0, [0; MAPPING_BYTES]);
    }

    fn hear(&mut self, immediate: u32, bytes: u8, slot: [u8; MAPPING_BYTES]) {
        if self.has_failed {
            return;
        }
        let window: [u8; GRANT_BYTES] = *slot.first_chunk().unwrap();
        let read_slot = |index| {
            assert!(index < SLOTS as usize, "slot {index} is outside the table");
            window
        };
        let handled = self.endpoint.handle(immediate, bytes.into(), read_slot);
        match handled.and_then(|message| self.hear_of_mapping(message, slot)) {
            Ok(()) => {
                let message = Message::parse(immediate, self.endpoint.inbound.dialect()).unwrap();
                self.ledger.accept(message, (bytes > 0).then_some(window));
                self.writer.release(&self.endpoint.outbound);
            }
            Err(violation) => {
                self.has_failed = true;
                match violation {
                    Violation::Overflow { .. } => reach("an overflow"),
                    Violation::NoCredit => reach("no credit"),
                    Violation::TooManyCredits { .. } => reach("too many credits"),
                    Violation::BadWindow { .. } => reach("a bad window"),
                    Violation::MarkWentBack { .. } => reach("a mark goes back"),
                    _ => {}
                }
            }
        }
    }

    fn hear_of_mapping(
        &mut self,
        message: Option<Message>,
        contents: [u8; MAPPING_BYTES],
    ) -> Result<(), Violation> {
        match message {
            Some(Message::Mapping { slot, is_staged }) => {
                self.mappings.apply_update(slot, is_staged, |index| {
                    assert!(index < MAPPING_SLOTS.into(), "mapping {index} has no slot");
                    contents
                })
            }
            Some(Message::Staged { bytes }) => self.reader.next(bytes).map(|place| {
                assert!(place + STAGING_HEADER + bytes as usize <= STAGING_BYTES);
                self.reader.take_due();
                reach("a staged record is read");
            }),
            other => {
                assert_eq!(other, None, "only news of mappings is given back");
                Ok(())
            }
        }
    }

    fn read(&mut self, mut tcp_queued: usize, limit: usize) {
        let inbound = &mut self.endpoint.inbound;
        let promised = inbound.lanes().deliverable(tcp_queued);
        let (mut on_ring, mut on_tcp) = (0, 0);
        while let Some(piece) = inbound.lanes().next(tcp_queued)
            && let left @ 1.. = limit - on_ring - on_tcp
        {
            let piece = match piece.at_most(left) {
                Piece::Ring(len) => {
                    let range = inbound.readable(0);
                    let len = len.min(range.len());
                    self.ledger.read(range.start..range.start + len);
                    on_ring += len;
                    Piece::Ring(len)
                }
                Piece::Tcp(len) => {
                    tcp_queued -= len;
                    on_tcp += len;
                    Piece::Tcp(len)
                }
            };
            assert!(piece.bytes() > 0, "a reader would spin on an empty piece");
            inbound.consume(piece);
        }
        assert_eq!(on_ring + on_tcp, promised.min(limit));
        reach_if(on_ring > 0 && on_tcp > 0, "a read spans both lanes");
    }

    /// The runs hold just the unread bytes, and a peer cannot make us keep many.
    fn check_runs(&self) {
        let inbound = &self.endpoint.inbound;
        let (mut lanes, mut runs, mut bytes) = (inbound.lanes().clone(), 0, 0);
        while lanes.deliverable(1 << 60) > 1 << 60 {
            let piece = lanes.next(1 << 60).unwrap();
            if let Piece::Ring(len) = piece {
                (runs, bytes) = (runs + 1, bytes + len);
            }
            lanes.advance(piece);
        }
        assert_eq!(bytes, inbound.unread());
        assert!(runs <= RUNS_BEFORE_CREDITS_STOP + usize::from(inbound.geometry().credits) / 4);
        reach_if(runs >= RUNS_BEFORE_CREDITS_STOP, "runs pile up");
    }
}
