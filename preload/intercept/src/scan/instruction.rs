//! What an instruction does to registers, memory and control flow, in terms that are the same for
//! x86-64 and aarch64.
//!
//! Only the low 32 bits of a value are followed. The kernel reads no more of a call's number, an
//! `ioctl` request or a `prctl` option.

/// A general register, by its number in the machine's encoding. It is below 32.
pub(super) type Register = u8;

/// The roles of a machine's registers. A set of registers has one bit for each.
pub(super) struct Abi {
    pub stack_pointer: Register,
    pub frame_pointer: Register,
    pub result: Register,
    pub parameters: u32,
    pub caller_saved: u32,
    pub syscall_number: Register,
    pub syscall_arguments: [Register; 3],
    pub syscall_clobbers: u32,
}

pub(super) struct Instruction {
    /// The length in bytes, which is never zero.
    pub length: u8,
    /// The effects, in order. The unused ones are `Nop`.
    pub ops: [Op; 3],
    pub rarity: Rarity,
}

/// How often programs have an instruction, compared with data that is decoded as code.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Rarity {
    /// The instruction suggests code.
    Typical,
    #[default]
    Ordinary,
    /// The instruction suggests data.
    Rare,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    Constant(u32),
    Register(Register),
    Unknown,
}

/// Where a jump or call goes, or what an instruction refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Address(u64),
    /// The pointer that is stored at this address.
    Pointer(u64),
    /// One of the pointers in the array at this absolute address.
    Table(u64),
    Register(Register),
    Unknown,
}

/// One effect of an instruction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Op {
    #[default]
    Nop,
    /// Changes these registers in some way that is not followed.
    Clobber(u32),
    Set {
        to: Register,
        value: u32,
    },
    /// Takes an address relative to the instruction, or loads the pointer that is there.
    Refer {
        to: Register,
        target: Target,
    },
    Add {
        to: Register,
        from: Register,
        amount: i32,
    },
    Select {
        to: Register,
        either: [Value; 2],
    },
    Load {
        to: Register,
        base: Register,
        offset: i32,
    },
    Store {
        value: Value,
        base: Register,
        offset: i32,
        size: u16,
    },
    /// Uses an address of `base + offset` or more in some way that is not followed, and may write there.
    Expose {
        base: Register,
        offset: i32,
    },
    Call(Target),
    Jump(Target),
    /// A conditional jump.
    Branch(u64),
    Return,
    /// Control goes no further: a trap, padding, or the end of the decoded code.
    Stop,
    Syscall,
    /// `int 0x80` or `sysenter`, which take the numbers of 32-bit x86.
    LegacySyscall,
    Invalid,
}

impl Op {
    pub fn refer(to: Register, target: Target) -> Self {
        Self::Refer { to, target }
    }

    pub fn select(to: Register, either: [Value; 2]) -> Self {
        Self::Select { to, either }
    }

    pub fn add(to: Register, from: Register, amount: i32) -> Self {
        Self::Add { to, from, amount }
    }

    pub fn store(value: Value, base: Register, offset: i32, size: u16) -> Self {
        Self::Store {
            value,
            base,
            offset,
            size,
        }
    }

    pub fn assign(to: Register, value: Value) -> Self {
        match value {
            Value::Constant(value) => Self::Set { to, value },
            Value::Register(from) => Self::add(to, from, 0),
            Value::Unknown => Self::Clobber(1 << to),
        }
    }

    /// The set of registers that this effect may change.
    pub fn written(self, abi: &Abi) -> u32 {
        match self {
            Self::Set { to, .. }
            | Self::Refer { to, .. }
            | Self::Add { to, .. }
            | Self::Select { to, .. }
            | Self::Load { to, .. } => 1 << to,
            Self::Clobber(registers) => registers,
            Self::Call(_) => abi.caller_saved,
            Self::Syscall | Self::LegacySyscall => abi.syscall_clobbers,
            Self::Invalid => u32::MAX,
            _ => 0,
        }
    }

    pub fn falls_through(self) -> bool {
        !matches!(self, Self::Jump(_) | Self::Return | Self::Stop)
    }

    pub fn is_syscall(self) -> bool {
        matches!(self, Self::Syscall | Self::LegacySyscall)
    }

    /// The target of a direct jump or branch.
    pub fn jump_address(self) -> Option<u64> {
        match self {
            Self::Jump(Target::Address(address)) | Self::Branch(address) => Some(address),
            _ => None,
        }
    }
}

/// The effects of an instruction that has only one.
pub(super) fn only(op: Op) -> [Op; 3] {
    [op, Op::Nop, Op::Nop]
}

/// The effects of an instruction that has two.
pub(super) fn both(first: Op, second: Op) -> [Op; 3] {
    [first, second, Op::Nop]
}
