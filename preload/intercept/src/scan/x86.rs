//! Decodes x86-64 instructions, with the `yaxpeax-x86` crate, into the scanner's machine-neutral [`Op`]s.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{self as yaxpeax, InstDecoder, Opcode, Operand, register_class};

use super::instruction::{Abi, Instruction, Op, Rarity, Register, Target, Value, both, only};

const RAX: Register = 0;
const RCX: Register = 1;
const RDX: Register = 2;
const RBX: Register = 3;
const RSP: Register = 4;
const RBP: Register = 5;
const RSI: Register = 6;
const RDI: Register = 7;
const PARAMETERS: u32 = 1 << RDI | 1 << RSI | 1 << RDX | 1 << RCX | 1 << 8 | 1 << 9;
/// The registers that an instruction can change without naming them, but for the stack's.
const IMPLICIT: u32 = 1 << RAX | 1 << RCX | 1 << RDX | 1 << RBX | 1 << RSI | 1 << RDI;

pub(super) const ABI: Abi = Abi {
    stack_pointer: RSP,
    frame_pointer: RBP,
    result: RAX,
    parameters: PARAMETERS,
    caller_saved: PARAMETERS | 1 << RAX | 1 << 10 | 1 << 11,
    syscall_number: RAX,
    syscall_arguments: [RDI, RSI, RDX],
    syscall_clobbers: 1 << RAX | 1 << RCX | 1 << 11,
};

pub(super) const MAX_LENGTH: u64 = 15;

/// Whether two bytes are `syscall`, `sysenter` or `int 0x80`.
pub(super) fn is_candidate(first: u8, second: u8) -> bool {
    (first == 0x0f) & ((second == 0x05) | (second == 0x34)) | (first == 0xcd) & (second == 0x80)
}

pub(super) fn decode(bytes: &[u8], address: u64) -> Instruction {
    let (length, ops, rarity) = if let Ok(decoded) = InstDecoder::default().decode_slice(bytes) {
        let length = (decoded.len().to_const() as u8).max(1);
        let ops = effects(&decoded, address + u64::from(length));
        (length, ops, rarity(&decoded))
    } else if let Some(length) = vector_length(bytes) {
        let clobber = Op::Clobber(!(1 << RSP | 1 << RBP));
        (length, only(clobber), Rarity::Rare)
    } else {
        (1, only(Op::Invalid), Rarity::Rare)
    };
    Instruction {
        length,
        ops,
        rarity,
    }
}

/// The length of a VEX or EVEX instruction in the opcode maps where extensions that the decoder
/// does not know are put, such as AMX and AVX512-FP16. All of these have the same layout.
fn vector_length(bytes: &[u8]) -> Option<u8> {
    let (prefix, map) = match *bytes {
        [0xc4, map, ..] => (3, map & 0x1f),
        [0x62, map, ..] => (4, map & 0x07),
        _ => return None,
    };
    let immediate = match map {
        2 | 5 | 6 => 0,
        3 => 1,
        _ => return None,
    };
    let modrm = *bytes.get(prefix + 1)?;
    let has_sib = modrm >> 6 != 3 && modrm & 7 == 4;
    let base = bytes.get(prefix + 1 + usize::from(has_sib))? & 7;
    let displacement = match (modrm >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    let length = prefix + 2 + usize::from(has_sib) + displacement + immediate;
    (length <= bytes.len()).then_some(length as u8)
}

/// An operand, as far as it is followed.
#[derive(Clone, Copy)]
enum Place {
    Immediate(i64),
    /// A register of 32 or 64 bits.
    Register(Register),
    PartOf(Register),
    Memory(Register, i32),
    Indexed(Register, i32),
    /// Memory that is addressed relative to the instruction.
    Global(u64),
    /// An element of the array at this absolute address.
    Table(u64),
    Other,
}

impl Place {
    fn of(decoded: &yaxpeax::Instruction, index: u8, next: u64) -> Self {
        if index >= decoded.operand_count() {
            return Self::Other;
        }
        let memory = |base: yaxpeax::RegSpec, offset: i32, is_plain: bool| match base.class() {
            register_class::RIP => Self::Global(next.wrapping_add_signed(offset.into())),
            _ if decoded.prefixes.fs() || decoded.prefixes.gs() => Self::Other,
            register_class::Q if is_plain => Self::Memory(base.num() & 15, offset),
            register_class::Q => Self::Indexed(base.num() & 15, offset),
            _ => Self::Other,
        };
        match decoded.operand(index) {
            Operand::ImmediateI8 { imm } => Self::Immediate(imm.into()),
            Operand::ImmediateU8 { imm } => Self::Immediate(imm.into()),
            Operand::ImmediateI32 { imm } => Self::Immediate(imm.into()),
            Operand::ImmediateU32 { imm } => Self::Immediate(imm.into()),
            Operand::ImmediateI64 { imm } => Self::Immediate(imm),
            Operand::ImmediateU64 { imm } => Self::Immediate(imm as i64),
            Operand::Register { reg } => match reg.class() {
                register_class::Q | register_class::D => Self::Register(reg.num() & 15),
                register_class::W | register_class::RB => Self::PartOf(reg.num() & 15),
                // `ah` to `bh` are numbered from 4.
                register_class::B => Self::PartOf(reg.num() & 3),
                _ => Self::Other,
            },
            Operand::MemDeref { base } | Operand::MemDerefMasked { base, .. } => {
                memory(base, 0, true)
            }
            Operand::Disp { base, disp } | Operand::DispMasked { base, disp, .. } => {
                memory(base, disp, true)
            }
            Operand::MemIndexScaleDisp { disp, .. } => Self::Table(disp as u64),
            Operand::MemBaseIndexScale { base, .. }
            | Operand::MemBaseIndexScaleMasked { base, .. } => memory(base, 0, false),
            Operand::MemBaseIndexScaleDisp { base, disp, .. }
            | Operand::MemBaseIndexScaleDispMasked { base, disp, .. } => memory(base, disp, false),
            _ => Self::Other,
        }
    }

    fn value(self) -> Value {
        match self {
            Self::Immediate(value) => Value::Constant(value as u32),
            Self::Register(register) => Value::Register(register),
            _ => Value::Unknown,
        }
    }

    fn target(self, next: u64) -> Target {
        match self {
            Self::Immediate(offset) => Target::Address(next.wrapping_add_signed(offset)),
            Self::Global(address) => Target::Pointer(address),
            Self::Table(address) => Target::Table(address),
            Self::Register(register) => Target::Register(register),
            _ => Target::Unknown,
        }
    }

    fn write(self, value: Value, decoded: &yaxpeax::Instruction) -> Op {
        let size = decoded.mem_size().and_then(|size| size.bytes_size());
        match (self, size) {
            (Self::Register(to), _) => Op::assign(to, value),
            (Self::PartOf(to), _) => Op::Clobber(1 << to),
            (Self::Memory(base, offset), Some(size)) => Op::store(value, base, offset, size.into()),
            (Self::Memory(base, offset) | Self::Indexed(base, offset), _) => {
                Op::Expose { base, offset }
            }
            _ => Op::Clobber(0),
        }
    }
}

/// The effects of an instruction that ends at `next`.
fn effects(decoded: &yaxpeax::Instruction, next: u64) -> [Op; 3] {
    use Opcode::*;
    use Place::{Global, Immediate, Indexed, Memory, Register};

    let (first, second) = (Place::of(decoded, 0, next), Place::of(decoded, 1, next));
    let push = |value| both(Op::store(value, RSP, -8, 8), Op::add(RSP, RSP, -8));
    let clobber = |place: Place| place.write(Value::Unknown, decoded);
    let also = |registers| both(clobber(first), Op::Clobber(registers));
    let opcode = decoded.opcode();
    only(match (opcode, first, second) {
        (SYSCALL, ..) => Op::Syscall,
        (SYSENTER, ..) | (INT, Immediate(0x80), _) => Op::LegacySyscall,
        (NOP, ..) => Op::Nop,
        (RETURN, ..) => Op::Return,
        (UD2 | HLT, ..) | (INT, Immediate(3), _) => Op::Stop,
        (CALL, ..) => Op::Call(first.target(next)),
        (JMP, ..) => Op::Jump(first.target(next)),
        (_, Immediate(offset), _) if opcode.is_jcc() || matches!(opcode, JRCXZ | JECXZ) => {
            Op::Branch(next.wrapping_add_signed(offset))
        }
        (LOOP | LOOPZ | LOOPNZ | XBEGIN, Immediate(offset), _) => {
            let branch = Op::Branch(next.wrapping_add_signed(offset));
            return both(Op::Clobber(1 << RAX | 1 << RCX), branch);
        }

        (MOV | MOVSXD, Register(to), Memory(base, offset)) => Op::Load { to, base, offset },
        (MOV, Register(to), Global(_) | Place::Table(_)) => Op::refer(to, second.target(next)),
        (MOV | MOVSXD, ..) => first.write(second.value(), decoded),
        (LEA, Register(to), Global(address)) => Op::refer(to, Target::Address(address)),
        (LEA, Register(to), Memory(from, amount)) => Op::add(to, from, amount),
        (LEA, _, Indexed(base, offset)) => {
            return both(Op::Expose { base, offset }, clobber(first));
        }
        (ADD, Register(to), Immediate(amount)) => Op::add(to, to, amount as i32),
        (SUB, Register(to), Immediate(amount)) => Op::add(to, to, (amount as i32).wrapping_neg()),
        (ADD, Register(to), Register(base)) => {
            return both(Op::Expose { base, offset: 0 }, Op::Clobber(1 << to));
        }
        (XOR | SUB, Register(to), Register(from)) if to == from => Op::Set { to, value: 0 },
        (_, Register(to), _) if opcode.is_cmovcc() => {
            Op::select(to, [first.value(), second.value()])
        }

        (PUSH | PUSHF, ..) => return push(first.value()),
        (POP, Register(to), _) if to != RSP => {
            let (base, offset) = (RSP, 0);
            return both(Op::Load { to, base, offset }, Op::add(RSP, RSP, 8));
        }
        (POP | POPF, ..) => return also(1 << RSP),
        (LEAVE | ENTER, ..) => Op::Clobber(1 << RSP | 1 << RBP),

        // None of these changes the low half of a general register.
        (CMP | TEST | BT | CDQE | ENDBR64 | LFENCE | MFENCE | SFENCE | VZEROUPPER, ..) => {
            Op::Clobber(0)
        }
        (XCHG | XADD | MULX, ..) => return both(clobber(first), clobber(second)),
        (CMPXCHG, ..) => return also(1 << RAX),
        (CDQ | CQO | CWD, ..) => Op::Clobber(1 << RDX | 1 << RAX),
        (IMUL, ..) if decoded.operand_count() > 1 => clobber(first),
        (MUL | IMUL | DIV | IDIV | CMPXCHG8B | CMPXCHG16B | FNSTSW, ..) => {
            return also(1 << RAX | 1 << RDX);
        }
        (PCMPESTRI | PCMPISTRI | VPCMPESTRI | VPCMPISTRI, ..) => Op::Clobber(1 << RCX),
        (MOVS | STOS | LODS | SCAS | CMPS | INS | OUTS | XLAT | INT, ..) => {
            return also(IMPLICIT & !(1 << RBX));
        }
        _ if decoded.operand_count() == 0 => Op::Clobber(IMPLICIT),
        _ => clobber(first),
    })
}

/// Tells the instructions that only programs often have from those that only random bytes do.
fn rarity(decoded: &yaxpeax::Instruction) -> Rarity {
    use Opcode::*;

    let is_wide = decoded.prefixes.rex().is_some_and(|rex| rex.w());
    match decoded.opcode() {
        _ if is_rare(decoded) => Rarity::Rare,
        MOV | MOVSXD | LEA | ADD | SUB | CMP | TEST | NEG | XCHG if is_wide => Rarity::Typical,
        MOVZX | ENDBR64 => Rarity::Typical,
        _ => Rarity::Ordinary,
    }
}

/// Picks out the one-byte opcodes that random bytes often give, and programs seldom use.
fn is_rare(decoded: &yaxpeax::Instruction) -> bool {
    use Opcode::*;

    let is_absolute = |index| {
        index < decoded.operand_count()
            && matches!(decoded.operand(index), Operand::AbsoluteU64 { .. })
    };
    match decoded.opcode() {
        IN | OUT | INS | OUTS | CLI | STI | CLC | STC | CMC | STD | LAHF | SAHF | PUSHF | POPF
        | XLAT | WAIT | ENTER | RETF | IRET | IRETD | IRETQ | CALLF | JMPF | LOOP | LOOPZ
        | LOOPNZ | JRCXZ | LODS | SCAS | CMPS | RCL | RCR | JO | JNO | JP | JNP => true,
        // Zero bytes are `add [rax], al`.
        ADD | OR | ADC | SBB => decoded.mem_size().and_then(|size| size.bytes_size()) == Some(1),
        _ => is_absolute(0) || is_absolute(1),
    }
}
