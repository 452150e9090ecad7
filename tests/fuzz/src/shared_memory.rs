//! A whole connection on shared memory: the handshake's message, the peer's arena, and then any
//! word of either arena between the program's calls.

use std::cell::RefCell;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use arbitrary::Arbitrary;
use rsocket_cm::{Event, Id};
use rsocket_core::engine::{Handshake, HandshakeProgress as Progress, Stream, StreamParams};
use rsocket_core::protocol::{Dialect, Gather, Piece};
use rsocket_verbs::Window;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer};

use crate::script::{Immediate, Line, Sizes, decode, unroll};
use crate::target::{Target, reach, reach_if};

pub const TARGET: Target = Target {
    name: "shared_memory",
    goals: &[
        "a caller is turned away",
        "its greeting or its memory is refused",
        "a listener is refused",
        "a listener is accepted",
        "bytes are sent",
        "bytes are read",
        "a mapping is written",
        "a fault",
    ],
    body: |input| decode(input).into_iter().for_each(play),
};

// The peer's arena: its first row, its inbox, and one region for the rest.
const INBOX: u64 = 2112;
const REGION: u64 = 8192;
const ARENA_BYTES: u64 = 16_384;
const KEY: u32 = 256;
const MOST_STEPS: usize = 256;
static PAYLOAD: [u8; 1 << 16] = [0; 1 << 16];

#[derive(Arbitrary, Debug)]
struct Script {
    is_native: bool,
    is_listener: bool,
    sizes: Sizes,
    /// Changes to an honest request or reply, and its arena.
    request: Vec<(u8, u8)>,
    cut: Option<u8>,
    arena: Vec<(u16, u64)>,
    lines: Vec<Line<HandshakeProgress>>,
}

#[derive(Arbitrary, Debug)]
enum HandshakeProgress {
    WriteOurs {
        word: u16,
        value: u64,
    },
    WriteTheirs {
        word: u16,
        value: u64,
    },
    /// Fills our next slot, and the entry of our table that it may refer to.
    Post {
        kind: u8,
        bytes: u8,
        immediate: Immediate,
    },
    Window {
        slot: u8,
        address: u16,
        len: u16,
    },
    Mapping {
        offset: u8,
        address: u16,
        len: u16,
    },
    Poll,
    Arm,
    Offer,
    Mark,
    Spill,
    GoBulk,
    Send(u16),
    Read(u16),
    Cursor,
    MapMemory(u8),
    WriteMapped(u8, u16),
    Shutdown,
    Stop,
}

thread_local! {
    static LISTENER: RefCell<Id> = RefCell::new({
        let mut id = Id::new();
        id.bind(SocketAddr::from(([127, 0, 0, 1], 0))).expect("a port");
        id.listen(1).expect("a listener");
        id
    });
    /// The peer's listener, on a port that an id keeps for it.
    static THEIR_LISTENER: (Id, UnixListener) = {
        let mut id = Id::new();
        id.bind(SocketAddr::from(([127, 0, 0, 1], 0))).expect("a port");
        let name = name_of(id.local_address().expect("its address"));
        (id, UnixListener::bind_addr(&name).expect("a listener"))
    };
}

fn name_of(listener: SocketAddr) -> unix::SocketAddr {
    unix::SocketAddr::from_abstract_name(format!("rsocket/listen/{listener}")).expect("a name")
}

fn put(file: &File, offset: u64, value: u64) {
    // A write fails beyond the end, since the file is sealed.
    let _ = file.write_all_at(&value.to_ne_bytes(), offset);
}

fn arena(changes: &[(u16, u64)]) -> File {
    let file = File::from(memfd_create("peer", MemfdFlags::ALLOW_SEALING).expect("a memfd"));
    file.set_len(ARENA_BYTES).expect("its size");
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).expect("its seals");
    let honest = [
        (0, u64::from_be_bytes(*b"rshm\0\0\0\x02")),
        (64, 7 << 32 | u64::from(KEY)),
        (72, REGION << 32 | (ARENA_BYTES - REGION)),
        (INBOX, 1 << 32 | 1 << 30 | 7),
        (INBOX + 8, 9 << 32),
        (INBOX + 64, u64::MAX),
    ];
    let changes = changes
        .iter()
        .map(|&(word, value)| (u64::from(word % 512) * 8, value));
    honest
        .into_iter()
        .chain(changes)
        .for_each(|(offset, value)| put(&file, offset, value));
    file
}

fn request(script: &Script, to: SocketAddr) -> Vec<u8> {
    let address = [
        &[0; 10][..],
        &[255, 255, 127, 0, 0, 1],
        &to.port().to_le_bytes(),
    ]
    .concat();
    let grant = |offset: u64, len: u32| {
        [
            &(REGION + offset).to_be_bytes()[..],
            &KEY.to_be_bytes(),
            &len.to_be_bytes(),
        ]
        .concat()
    };
    let mut request = [
        &b"rscm\x01\0"[..],
        &[if script.is_listener { 2 } else { 1 }, 40],
        &[(INBOX / 64) as u8, 0, 0, 0, 1, 0, 0, 0],
        &address,
        &address,
        &[1, 6, 1, 0, (!script.is_native).into(), 0, 0, 4],
        &grant(0, 16),
        &grant(1024, if script.is_native { 4096 } else { 0 }),
    ]
    .concat();
    request.resize(256, 0);
    script
        .request
        .iter()
        .for_each(|&(offset, byte)| request[usize::from(offset)] = byte);
    request.truncate(script.cut.map_or(248, |cut| usize::from(cut).max(1)));
    request
}

/// The peer's view of our arena.
struct Ours {
    file: File,
    inbox: u64,
    depth_log: u32,
    table: u64,
    posted: u64,
}

impl Ours {
    fn from_message(socket: &UnixStream) -> Self {
        let (mut reply, mut space) = (
            [0; 248],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut reply)],
            &mut control,
            net::RecvFlags::DONTWAIT,
        )
        .expect("a reply");
        let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() else {
            panic!("the reply has no memory");
        };
        let file = File::from(passed.next().expect("a descriptor"));
        let (inbox, mut shape) = (
            u64::from(u16::from_le_bytes([reply[8], reply[9]])) * 64,
            [0; 8],
        );
        file.read_exact_at(&mut shape, inbox + 8)
            .expect("its inbox");
        Self {
            depth_log: (u64::from_ne_bytes(shape) >> 32) as u32,
            table: u64::from_be_bytes(*reply[60..].first_chunk().expect("a table")),
            posted: 0,
            inbox,
            file,
        }
    }

    fn post(&mut self, kind: u8, bytes: u8, immediate: u32) {
        let (lap, index) = (
            (self.posted >> self.depth_log) + 1,
            self.posted % (1 << self.depth_log),
        );
        let entry =
            lap << 61 | u64::from(kind % 8) << 58 | u64::from(bytes) << 32 | u64::from(immediate);
        put(&self.file, self.inbox + 128 + index * 8, entry);
        self.posted += 1;
    }

    fn grant(&self, offset: u64, address: u16, len: u16) {
        put(&self.file, self.table + offset, address.into());
        put(
            &self.file,
            self.table + offset + 8,
            u64::from(len) << 32 | u64::from(KEY),
        );
    }
}

type Connected = (UnixStream, Ours, Box<Stream>);

impl Script {
    fn terms(&self) -> (Dialect, StreamParams) {
        let mut plan = StreamParams::from(self.sizes.geometry(self.is_native));
        if self.is_native {
            plan.mapping_slots = 4;
            (Dialect::Native, plan)
        } else {
            (Dialect::BesideTcp, plan)
        }
    }

    fn speak(&self, socket: &UnixStream, address: SocketAddr, arena: &File) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, memory) = (SendAncillaryBuffer::new(&mut space), [arena.as_fd()]);
        control.push(net::SendAncillaryMessage::ScmRights(&memory));
        let message = request(self, address);
        let flags = net::SendFlags::empty();
        net::sendmsg(socket, &[IoSlice::new(&message)], &mut control, flags).expect("room");
    }
}

fn call(script: &Script, theirs: &File) -> Option<Connected> {
    let (to, (dialect, plan)) = (
        THEIR_LISTENER.with(|(id, _)| id.local_address())?,
        script.terms(),
    );
    let calling = Handshake::connect(Id::new(), to.into(), dialect, plan).ok()?;
    let waiting = calling.advance();
    let (socket, _) = THEIR_LISTENER
        .with(|(_, listener)| listener.accept())
        .expect("our call");
    let Ok(Progress::Waiting(handshake)) = waiting else {
        return None;
    };
    let ours = Ours::from_message(&socket);
    script.speak(&socket, to, theirs);
    let Ok(Progress::Done(stream)) = handshake.advance() else {
        reach("a listener is refused");
        return None;
    };
    reach("a listener is accepted");
    Some((socket, ours, stream))
}

fn answer(script: &Script, theirs: &File) -> Option<Connected> {
    let (to, (dialect, plan)) = (LISTENER.with_borrow(Id::local_address)?, script.terms());
    let mut socket = UnixStream::connect_addr(&name_of(to)).expect("our listener");
    script.speak(&socket, to, theirs);
    let Some(Event::ConnectRequest {
        id, private_data, ..
    }) = LISTENER.with_borrow_mut(Id::next_event)
    else {
        reach("a caller is turned away");
        return None;
    };
    let Ok(handshake) = Handshake::accept(*id, &private_data, dialect, plan) else {
        reach("its greeting or its memory is refused");
        return None;
    };
    let ours = Ours::from_message(&socket);
    socket
        .write_all(&[&b"rscm\x01\0\x04"[..], &[0; 241]].concat())
        .expect("room");
    match handshake.advance() {
        Ok(Progress::Done(stream)) => Some((socket, ours, stream)),
        _ => None,
    }
}

fn play(script: Script) {
    // On the heap, where the sanitizer sees a write beyond it. It outlives the stream.
    let mapped: Vec<_> = (0..32).map(|_| AtomicU64::new(0)).collect();
    // SAFETY: it is made of atomics, and the window goes nowhere but to the stream.
    #[allow(unsafe_code)]
    let window =
        unsafe { Window::new(NonNull::from(&mapped[..]).cast(), size_of_val(&mapped[..])) };
    let theirs = arena(&script.arena);
    let connect = if script.is_listener { call } else { answer };
    let Some((_socket, mut ours, mut stream)) = connect(&script, &theirs) else {
        return;
    };
    for step in unroll(&script.lines, MOST_STEPS) {
        match *step {
            HandshakeProgress::WriteOurs { word, value } => {
                put(&ours.file, u64::from(word) * 8, value)
            }
            HandshakeProgress::WriteTheirs { word, value } => {
                put(&theirs, u64::from(word) * 8, value)
            }
            HandshakeProgress::Post {
                kind,
                bytes,
                immediate,
            } => ours.post(kind, bytes, immediate.bits()),
            HandshakeProgress::Window { slot, address, len } => {
                ours.grant(u64::from(slot % 16) * 16, address, len)
            }
            HandshakeProgress::Mapping {
                offset,
                address,
                len,
            } => {
                put(&ours.file, ours.table + 256, offset.into());
                ours.grant(256 + 8, address, len);
            }
            HandshakeProgress::Poll => stream.process_events(),
            HandshakeProgress::Arm => stream.arm(),
            HandshakeProgress::Offer => stream.offer(0),
            HandshakeProgress::Mark => stream.mark(0),
            HandshakeProgress::Spill => stream.spill(),
            HandshakeProgress::GoBulk if stream.inbound().wants_large_ring() => {
                _ = stream.grow_ring()
            }
            HandshakeProgress::GoBulk => {}
            HandshakeProgress::Send(len) => {
                let sent = stream.send(&mut Gather::new(&PAYLOAD[..len.into()]));
                reach_if(sent > 0, "bytes are sent");
            }
            HandshakeProgress::Read(limit) => read(&mut stream, limit.into()),
            HandshakeProgress::Cursor => _ = stream.fetch_peer_cursor(),
            HandshakeProgress::MapMemory(offset) => _ = stream.map_memory(offset.into(), window),
            HandshakeProgress::WriteMapped(offset, len) => {
                let written = stream.write_mapped(offset.into(), &PAYLOAD[..len.into()]);
                reach_if(written > Some(0), "a mapping is written");
            }
            HandshakeProgress::Shutdown => stream.shutdown(),
            HandshakeProgress::Stop => _ = stream.stop(),
        }
    }
    let _ = stream.stop();
    reach_if(stream.fault().is_some(), "a fault");
    read(&mut stream, usize::MAX);
}

/// Whatever the lanes offer must be there to copy, or a reader would spin.
fn read(stream: &mut Stream, limit: usize) {
    if let Some(Piece::Ring(len @ 1..)) = stream
        .inbound()
        .lanes()
        .next(0)
        .map(|piece| piece.at_most(limit))
    {
        assert_eq!(stream.peek(0, &mut vec![0; len]), len);
        stream.consume(Piece::Ring(len));
        reach("bytes are read");
    }
}
