//! A decoded function as a control-flow graph, whose nodes are the effects of its instructions.

use std::ops::Range;

use crate::scan::instruction::{Abi, Op, Rarity, Register, Target, Value};

/// Of a function larger than this, only the code around a site is decoded.
pub(in crate::scan) const MAX_SIZE: u64 = 32 * 1024;
/// How many nodes may lie between the load of a function's address and the call through it.
const MAX_CALL_SETUP: usize = 24;
/// The work of decoding one instruction, in the units of `Channel::spend`.
pub(in crate::scan) const DECODE_COST: u64 = 60;
pub(in crate::scan) const VISIT_COST: u64 = 15;

/// Where the stack pointer and the frame pointer point, relative to the stack at entry.
pub(super) type Frame = [Option<i32>; 2];

/// One effect of an instruction.
#[derive(Default)]
pub(in crate::scan) struct Node {
    pub address: u64,
    pub op: Op,
    pub rarity: Rarity,
    /// Whether an indirect jump may land here.
    pub is_table_target: bool,
    /// Whether code outside the function calls or jumps here.
    pub is_side_entry: bool,
    /// The frame before this node, or `None` until that is worked out.
    pub(super) frame: Option<Frame>,
    /// The node that this one jumps to.
    pub(super) target: Option<u32>,
    /// The first node that jumps here. The others follow by `next_jump`.
    pub(super) first_jump: Option<u32>,
    pub(super) next_jump: Option<u32>,
}

impl Node {
    pub fn is_rare(&self) -> bool {
        self.rarity == Rarity::Rare
    }
}

pub(in crate::scan) struct Function {
    pub nodes: Vec<Node>,
    /// The addresses of the function's main part.
    pub bounds: Range<u64>,
    /// Whether the first node is the function's entry. If not, this is an *excerpt*: some code around
    /// an address.
    pub is_whole: bool,
    /// The lowest stack slot that a pointer may reach. Objects extend upwards from their address.
    pub exposed_from: i32,
    /// The lowest address in the main part that did not decode.
    pub first_invalid: u64,
    /// Whether a jump lands inside an instruction, as when it skips data that was taken for code.
    pub is_out_of_step: bool,
    /// The nodes that jump to a computed address.
    pub indirect_jumps: Vec<usize>,
    pub(super) abi: &'static Abi,
    /// The nodes of each run of code: the main part, and those that the compiler moved away as cold.
    pub(super) parts: Vec<Range<usize>>,
}

impl Function {
    /// The last node of the instruction that holds `address`, if any.
    pub fn node_at(&self, address: u64) -> Option<usize> {
        self.parts.iter().find_map(|part| {
            let count = self.nodes[part.clone()].partition_point(|node| node.address <= address);
            // A part ends with a node that only marks its end.
            (0 < count && count < part.len()).then(|| part.start + count - 1)
        })
    }

    /// The first node of the instruction that holds `address`, if any.
    pub(super) fn instruction_at(&self, address: u64) -> Option<usize> {
        let last = self.node_at(address)?;
        let earlier = self.nodes[..last].iter().rev();
        let same = earlier
            .take_while(|node| node.address == self.nodes[last].address && node.op != Op::Stop);
        Some(last - same.count())
    }

    /// The nodes that are known to lead to this one.
    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let falls_through = |&it: &usize| self.nodes[it].op.falls_through();
        let previous = index.checked_sub(1).filter(falls_through);
        let jumps = std::iter::successors(self.nodes[index].first_jump, |&it| {
            self.nodes[it as usize].next_jump
        });
        previous.into_iter().chain(jumps.map(|it| it as usize))
    }

    /// Whether this node jumps out of the function, or to somewhere unknown.
    pub fn jumps_away(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        matches!(node.op, Op::Jump(_) | Op::Branch(_)) && node.target.is_none()
    }

    /// What this node calls or jumps to, looking through a register that was loaded just before.
    pub fn call_target(&self, index: usize) -> Target {
        let register = match self.nodes[index].op {
            Op::Call(Target::Register(register)) | Op::Jump(Target::Register(register)) => register,
            Op::Call(target) | Op::Jump(target) => return target,
            Op::Branch(address) => return Target::Address(address),
            _ => return Target::Unknown,
        };
        for index in (index.saturating_sub(MAX_CALL_SETUP)..index).rev() {
            match self.nodes[index].op {
                _ if !self.predecessors(index + 1).eq([index]) => break,
                Op::Refer { to, target } if to == register => return target,
                op if op.written(self.abi) & 1 << register != 0 => break,
                _ => {}
            }
        }
        Target::Unknown
    }

    /// The call that is the only use of the address that this node puts in `register`.
    pub fn sole_call_through(&self, index: usize, register: Register) -> Option<usize> {
        let is_scratch = self.abi.caller_saved & 1 << register != 0;
        let following = self.nodes.iter().enumerate().skip(index + 1);
        let mut following = following.take(MAX_CALL_SETUP);
        let (call, node) = following.find(|(_, node)| match node.op {
            Op::Set { to, .. } | Op::Refer { to, .. } | Op::Load { to, .. } => to == register,
            Op::Add { to, from, .. } => to == register || from == register,
            Op::Store { value, .. } => value == Value::Register(register),
            _ => true,
        })?;
        (is_scratch && node.op == Op::Call(Target::Register(register))).then_some(call)
    }
}
