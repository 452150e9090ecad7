//! A decoded function: its effects, the jumps between them, and its stack frame.

mod entries;
mod frame;

use std::ops::Range;
use std::sync::Arc;

use super::instruction::{Abi, Op, Rarity, Register, Target, Value};
use super::object::Object;
use super::{Result, unwind};
use frame::Frame;

/// Of a function larger than this, only the code around a site is decoded.
pub(super) const MAX_SIZE: u64 = 32 * 1024;
/// How many other functions are checked for a jump back.
const MAX_NEIGHBOURS: usize = 8;
/// How many nodes may lie between the load of a function's address and the call through it.
const MAX_CALL_SETUP: usize = 24;
pub(super) const DECODE_COST: u64 = 60;
/// It includes the page faults of a growing vector.
const NODE_COST: u64 = 60;
pub(super) const VISIT_COST: u64 = 15;

/// One effect of an instruction.
pub(super) struct Node {
    pub address: u64,
    pub op: Op,
    pub rarity: Rarity,
    /// Whether an indirect jump may land here.
    pub is_table_target: bool,
    /// Whether code outside the function calls or jumps here.
    pub is_side_entry: bool,
    /// The frame before it, or `None` until that is worked out.
    frame: Option<Frame>,
    /// The node that it jumps to.
    target: Option<u32>,
    /// The first node that jumps here. The others follow by `next_jump`.
    first_jump: Option<u32>,
    next_jump: Option<u32>,
}

impl Node {
    pub fn is_rare(&self) -> bool {
        self.rarity == Rarity::Rare
    }
}

pub(super) struct Function {
    pub nodes: Vec<Node>,
    /// The addresses of its main part.
    pub bounds: Range<u64>,
    /// Whether its first node is the function's entry, and not just the start of an excerpt.
    pub is_whole: bool,
    /// The lowest stack slot that a pointer may reach. Objects extend upwards from their address.
    pub exposed_from: i32,
    /// The lowest address in its main part that did not decode.
    pub first_invalid: u64,
    /// Whether a jump lands inside an instruction, as when it skips data that was taken for code.
    pub is_out_of_step: bool,
    /// The nodes that jump to a computed address.
    pub indirect_jumps: Vec<usize>,
    abi: &'static Abi,
    /// The nodes of each run of code: the main part, and those that the compiler moved away as cold.
    parts: Vec<Range<usize>>,
}

impl Function {
    pub async fn decode(
        object: &mut Object,
        bounds: Range<u64>,
        is_whole: bool,
    ) -> Result<Arc<Self>> {
        let mut function = Self {
            nodes: Vec::new(),
            bounds: bounds.clone(),
            is_whole,
            exposed_from: i32::MAX,
            first_invalid: u64::MAX,
            is_out_of_step: false,
            indirect_jumps: Vec::new(),
            abi: object.machine.abi(),
            parts: Vec::new(),
        };
        function.add_part(object, bounds).await?;
        let mut seen = vec![function.bounds.clone()];
        if is_whole {
            for index in 0..function.nodes.len() {
                object.channel.spend(VISIT_COST).await;
                if let Some(target) = function.nodes[index].op.jump_address() {
                    function.add_cold_part(object, target, &mut seen).await?;
                }
            }
        }
        let cases = function.read_cases(object).await?;
        for &target in cases.addresses.iter().filter(|_| is_whole) {
            object.channel.spend(VISIT_COST).await;
            function.add_cold_part(object, target, &mut seen).await?;
        }
        function.link_jumps(object).await;
        function.mark_cases(object, cases).await;
        function.mark_side_entries(object).await?;
        function.follow_frame(object).await;
        Ok(Arc::new(function))
    }

    /// The last node of the instruction that holds `address`, if any.
    pub fn node_at(&self, address: u64) -> Option<usize> {
        self.parts.iter().find_map(|part| {
            let count = self.nodes[part.clone()].partition_point(|node| node.address <= address);
            // A part ends with a node that only marks its end.
            (0 < count && count < part.len()).then(|| part.start + count - 1)
        })
    }

    /// The first node of the instruction that holds `address`, if any.
    fn instruction_at(&self, address: u64) -> Option<usize> {
        let last = self.node_at(address)?;
        let earlier = self.nodes[..last].iter().rev();
        let same = earlier
            .take_while(|node| node.address == self.nodes[last].address && node.op != Op::Stop);
        Some(last - same.count())
    }

    /// The nodes that are known to lead to this one.
    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let previous = index
            .checked_sub(1)
            .filter(|&it| self.nodes[it].op.falls_through());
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
        let mut following = self
            .nodes
            .iter()
            .enumerate()
            .skip(index + 1)
            .take(MAX_CALL_SETUP);
        let (call, node) = following.find(|(_, node)| match node.op {
            Op::Set { to, .. } | Op::Refer { to, .. } | Op::Load { to, .. } => to == register,
            Op::Add { to, from, .. } => to == register || from == register,
            Op::Store { value, .. } => value == Value::Register(register),
            _ => true,
        })?;
        (is_scratch && node.op == Op::Call(Target::Register(register))).then_some(call)
    }

    fn push(&mut self, address: u64, op: Op, rarity: Rarity) {
        self.nodes.push(Node {
            address,
            op,
            rarity,
            is_table_target: false,
            is_side_entry: false,
            frame: None,
            target: None,
            first_jump: None,
            next_jump: None,
        });
    }

    async fn add_part(&mut self, object: &mut Object, bounds: Range<u64>) -> Result<()> {
        let (first, machine) = (self.nodes.len(), object.machine);
        // Enough for nearly any code, so that no step has to copy a long vector.
        self.nodes.reserve((bounds.end - bounds.start) as usize / 2);
        let mut address = bounds.start;
        while address < bounds.end {
            object.channel.spend(DECODE_COST + NODE_COST).await;
            let instruction = machine.decode(object.peek(address).await?, address);
            if first == 0 && instruction.ops[0] == Op::Invalid {
                self.first_invalid = self.first_invalid.min(address);
            }
            for (position, op) in instruction.ops.into_iter().enumerate() {
                if position == 0 || op != Op::Nop {
                    self.push(address, op, instruction.rarity);
                }
            }
            address += u64::from(instruction.length);
        }
        self.push(address, Op::Stop, Rarity::Ordinary);
        self.parts.push(first..self.nodes.len());
        Ok(())
    }

    /// Adds the code at `target` if it jumps back into this function's middle. `seen` has the
    /// bounds of the code that has been tried.
    async fn add_cold_part(
        &mut self,
        object: &mut Object,
        target: u64,
        seen: &mut Vec<Range<u64>>,
    ) -> Result<()> {
        if seen.len() > MAX_NEIGHBOURS || seen.iter().any(|part| part.contains(&target)) {
            return Ok(());
        }
        let bounds = unwind::function_at(object, target).await?;
        let Some(bounds) = bounds.filter(|it| it.end - it.start <= MAX_SIZE) else {
            return Ok(());
        };
        let (first, middle) = (self.nodes.len(), self.bounds.start + 1..self.bounds.end);
        self.add_part(object, bounds.clone()).await?;
        let mut targets = self.nodes[first..]
            .iter()
            .filter_map(|node| node.op.jump_address());
        if !targets.any(|target| middle.contains(&target)) {
            self.nodes.truncate(first);
            self.parts.pop();
        }
        seen.push(bounds);
        Ok(())
    }

    async fn link_jumps(&mut self, object: &mut Object) {
        for index in 0..self.nodes.len() {
            let address = self.nodes[index].op.jump_address();
            object
                .channel
                .spend(if address.is_some() {
                    6 * VISIT_COST
                } else {
                    VISIT_COST / 3
                })
                .await;
            let Some(target) = address.and_then(|address| self.instruction_at(address)) else {
                continue;
            };
            self.is_out_of_step |= address != Some(self.nodes[target].address);
            self.nodes[index].target = Some(target as u32);
            self.nodes[index].next_jump = self.nodes[target].first_jump.replace(index as u32);
        }
    }
}
