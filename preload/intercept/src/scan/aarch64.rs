//! Decodes aarch64 instructions into the scanner's machine-neutral [`Op`]s.
//!
//! Instructions have one length and regular fields, so the few that can move a system call's number
//! are picked out by masks. Any other is assumed to change the registers in its destination fields.

use super::instruction::{Abi, Instruction, Op, Rarity, Register, Target, Value, both, only};

/// Register 31 is the stack pointer in an address, and zero almost everywhere else.
const SP: Register = 31;

pub(super) const ABI: Abi = Abi {
    stack_pointer: SP,
    frame_pointer: 29,
    result: 0,
    parameters: 0xff,
    caller_saved: 0x7_ffff | 1 << 30,
    syscall_number: 8,
    syscall_arguments: [0, 1, 2],
    syscall_clobbers: 1,
};

pub(super) const LENGTH: u64 = 4;

/// `svc #0`
pub(super) const SVC: u32 = 0xd400_0001;

/// Whether `word`, at `address`, branches to `target` or may take its address.
pub(super) fn may_refer_to(word: u32, address: u64, target: u64) -> bool {
    let word = Word(word);
    let is_relative = |offset: i32| address.wrapping_add_signed(offset.into()) == target;
    match word.0 >> 24 {
        // `add`, which completes the address of a page from `adrp`.
        0x91 => u64::from(word.bits(10, 13)) == target & 0xfff,
        0x14..=0x17 | 0x94..=0x97 => is_relative(word.signed(0, 26) * 4),
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => is_relative(word.signed(5, 19) * 4),
        0x36 | 0x37 | 0xb6 | 0xb7 => is_relative(word.signed(5, 14) * 4),
        0x10 | 0x30 | 0x50 | 0x70 => is_relative(word.address_offset()),
        _ => false,
    }
}

pub(super) fn decode(bytes: &[u8], address: u64) -> Instruction {
    let bytes = bytes.first_chunk().copied().unwrap_or_default();
    let word = Word(u32::from_le_bytes(bytes));
    let ops = match word.bits(25, 4) {
        0b0000 if word.0 >> 16 == 0 => only(Op::Stop),
        0b0001 | 0b0011 => only(Op::Invalid),
        0b1000 | 0b1001 => only(with_immediate(word, address)),
        0b1010 | 0b1011 => only(control(word, address)),
        0b0101 | 0b1101 => with_registers(word),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => load_or_store(word),
        // Scalable vectors can be stored at, or added to, the stack pointer.
        0b0000 | 0b0010 => word.derive_from_base(i32::MIN),
        _ => only(word.clobber(0)),
    };
    Instruction {
        length: LENGTH as u8,
        ops,
        rarity: match ops[0] {
            Op::Invalid => Rarity::Rare,
            _ => Rarity::Ordinary,
        },
    }
}

/// An instruction. Its methods take the position of a field's lowest bit.
#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn bits(self, low: u32, count: u32) -> u32 {
        self.0 >> low & ((1 << count) - 1)
    }

    fn has(self, bit: u32) -> bool {
        self.bits(bit, 1) == 1
    }

    fn signed(self, low: u32, count: u32) -> i32 {
        (self.0 << (32 - low - count)) as i32 >> (32 - count)
    }

    fn register(self, low: u32) -> Register {
        self.bits(low, 5) as Register
    }

    fn destination(self) -> Register {
        self.register(0)
    }

    fn base(self) -> Register {
        self.register(5)
    }

    fn value(self, low: u32) -> Value {
        match self.register(low) {
            SP => Value::Constant(0),
            register => Value::Register(register),
        }
    }

    fn clobber(self, low: u32) -> Op {
        Op::Clobber(1 << self.register(low) & !(1 << SP))
    }

    /// The effects of computing the destination, in some unknown way, from the base plus `offset` or more.
    fn derive_from_base(self, offset: i32) -> [Op; 3] {
        let (base, to) = (self.base(), self.destination());
        both(Op::Expose { base, offset }, Op::Clobber(1 << to))
    }

    /// The immediate of `adr` and `adrp`.
    fn address_offset(self) -> i32 {
        self.signed(5, 19) << 2 | self.bits(29, 2) as i32
    }
}

fn with_immediate(word: Word, address: u64) -> Op {
    let to = word.destination();
    let refer = |address| Op::refer(to, Target::Address(address));
    let wide = (u64::from(word.bits(5, 16)) << (16 * word.bits(21, 2))) as u32;
    match (word.bits(23, 3), word.bits(29, 2)) {
        // `add` and `sub`, then the logical operations: these can write the stack pointer.
        (0b010, operation @ (0b00 | 0b10)) => {
            let amount = (word.bits(10, 12) << (12 * word.bits(22, 1))) as i32;
            let amount = if operation == 0 { amount } else { -amount };
            Op::add(to, word.base(), amount)
        }
        (0b100, 0b00..=0b10) => Op::Clobber(1 << to),
        _ if to == SP => Op::Clobber(0),
        (0b000 | 0b001, _) if word.has(31) => {
            refer((address & !0xfff).wrapping_add_signed(i64::from(word.address_offset()) << 12))
        }
        (0b000 | 0b001, _) => refer(address.wrapping_add_signed(word.address_offset().into())),
        (0b101, 0b00) => Op::Set { to, value: !wide },
        (0b101, 0b10) => Op::Set { to, value: wide },
        // `sxtw`
        _ if word.0 & 0xffff_fc00 == 0x9340_7c00 => Op::assign(to, word.value(5)),
        _ => word.clobber(0),
    }
}

fn with_registers(word: Word) -> [Op; 3] {
    let to = word.destination();
    only(match word.0 {
        // `add` and `sub` with an extended register, which can read and write the stack pointer.
        bits if bits & 0x3fe0_0000 == 0x0b20_0000 => return word.derive_from_base(0),
        // `ccmp` and `ccmn` have flags where the destination would be.
        bits if to == SP || bits & 0x1fe0_0000 == 0x1a40_0000 => Op::Clobber(0),
        // `mov`
        bits if bits & 0x7fe0_ffe0 == 0x2a00_03e0 => Op::assign(to, word.value(16)),
        // `csel`
        bits if bits & 0x7fe0_0c00 == 0x1a80_0000 => {
            Op::select(to, [word.value(5), word.value(16)])
        }
        _ => word.clobber(0),
    })
}

fn control(word: Word, address: u64) -> Op {
    let relative = |low, count| address.wrapping_add_signed(i64::from(word.signed(low, count)) * 4);
    match word.0 >> 24 {
        0x14..=0x17 => Op::Jump(Target::Address(relative(0, 26))),
        0x94..=0x97 => Op::Call(Target::Address(relative(0, 26))),
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Op::Branch(relative(5, 19)),
        0x36 | 0x37 | 0xb6 | 0xb7 => Op::Branch(relative(5, 14)),
        0xd4 if word.0 == SVC => Op::Syscall,
        0xd4 => Op::Stop,
        0xd5 if word.0 == 0xd503_201f => Op::Nop,
        // Of the system instructions, only those that read have a destination.
        0xd5 if word.has(21) => word.clobber(0),
        0xd5 => Op::Clobber(0),
        0xd6 | 0xd7 => match word.bits(21, 3) {
            0 => Op::Jump(Target::Register(word.base())),
            1 => Op::Call(Target::Register(word.base())),
            _ => Op::Return,
        },
        _ => Op::Invalid,
    }
}

fn load_or_store(word: Word) -> [Op; 3] {
    let (base, is_vector) = (word.base(), word.has(26));
    let transfer = |field, is_load, offset, size: i32| match (is_load, word.value(field)) {
        (false, _) if is_vector => Op::store(Value::Unknown, base, offset, size as u16),
        (false, value) => Op::store(value, base, offset, size as u16),
        (true, _) if is_vector => Op::Clobber(0),
        (true, Value::Register(to)) if size >= 4 => Op::Load { to, base, offset },
        (true, _) => word.clobber(field),
    };
    // The mode is 1 to add the offset to the base afterwards, and 3 to add it first.
    let indexing = |mode, amount| match mode {
        1 => (0, Op::add(base, base, amount)),
        3 => (amount, Op::add(base, base, amount)),
        _ => (amount, Op::Nop),
    };

    let is_pair = word.bits(27, 3) == 0b101 && word.bits(30, 2) != 3;
    if is_pair {
        let size = match is_vector {
            true => 4 << word.bits(30, 2),
            false => 4 << word.bits(31, 1),
        };
        let (offset, update) = indexing(word.bits(23, 2), word.signed(15, 7) * size);
        let first = transfer(0, word.has(22), offset, size);
        let second = transfer(10, word.has(22), offset + size, size);
        // A load into the base must come last, since the other one still needs it.
        return if word.destination() == base && word.has(22) {
            [second, first, update]
        } else {
            [first, second, update]
        };
    }

    let is_single = word.bits(27, 3) == 0b111;
    if is_single && (word.has(24) || !word.has(21)) {
        let is_quad = is_vector && word.has(23);
        let size = if is_quad { 16 } else { 1 << word.bits(30, 2) };
        let (offset, update) = match word.has(24) {
            true => (word.bits(10, 12) as i32 * size, Op::Nop),
            false => indexing(word.bits(10, 2), word.signed(12, 9)),
        };
        let is_load = word.has(22) || (word.has(23) && !is_vector);
        return both(transfer(0, is_load, offset, size), update);
    }

    // What remains has a register as its offset, or is atomic, or moves several vectors.
    let fields: &[u32] = match (is_vector, word.bits(27, 3)) {
        (_, 0b011 | 0b111) => &[0],
        (true, _) => &[],
        (false, _) => &[0, 10, 16],
    };
    let registers = fields.iter().map(|&low| word.register(low));
    let written = registers.fold(0, |set, register| set | 1 << register) & !(1 << SP);
    let moves_base = is_vector && word.bits(27, 3) == 0b001 && word.has(23);
    let clobber = Op::Clobber(written | u32::from(moves_base) << base);
    both(Op::Expose { base, offset: 0 }, clobber)
}
