//! A decoded function: its effects, the jumps between them, and its stack frame.

use std::ops::Range;
use std::sync::Arc;

use super::instruction::{Abi, Op, Register, Target, Value};
use super::object::Object;
use super::{Result, unwind};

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

/// Where the stack pointer and the frame pointer point, relative to the stack at entry.
type Frame = [Option<i32>; 2];

/// One effect of an instruction.
pub(super) struct Node {
    pub address: u64,
    pub op: Op,
    pub is_rare: bool,
    /// The frame before it, or `None` until that is worked out.
    frame: Option<Frame>,
    /// The node that it jumps to.
    target: Option<u32>,
    /// The first node that jumps here. The others follow by `next_jump`.
    first_jump: Option<u32>,
    next_jump: Option<u32>,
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
            abi: object.machine.abi(),
            parts: Vec::new(),
        };
        function.add_part(object, bounds).await?;
        if is_whole {
            function.add_cold_parts(object).await?;
        }
        function.link_jumps(object).await;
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

    /// The stack slot that `base + offset` is, before this node.
    pub fn slot(&self, index: usize, base: Register, offset: i32) -> Option<i32> {
        let which = self.frame_register(base)?;
        self.nodes[index].frame?[which]?.checked_add(offset)
    }

    /// Which part of a `Frame` this register is.
    pub fn frame_register(&self, register: Register) -> Option<usize> {
        [self.abi.stack_pointer, self.abi.frame_pointer]
            .iter()
            .position(|&it| it == register)
    }

    fn push(&mut self, address: u64, op: Op, is_rare: bool) {
        self.nodes.push(Node {
            address,
            op,
            is_rare,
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
                    self.push(address, op, instruction.is_rare);
                }
            }
            address += u64::from(instruction.length);
        }
        self.push(address, Op::Stop, false);
        self.parts.push(first..self.nodes.len());
        Ok(())
    }

    /// Adds the code that this function jumps to and that jumps back into its middle.
    async fn add_cold_parts(&mut self, object: &mut Object) -> Result<()> {
        let middle = self.bounds.start + 1..self.bounds.end;
        let mut seen = vec![self.bounds.clone()];
        for index in 0..self.nodes.len() {
            object.channel.spend(VISIT_COST).await;
            let target = self.nodes[index].op.jump_address();
            let Some(target) = target.filter(|it| !seen.iter().any(|part| part.contains(it)))
            else {
                continue;
            };
            let bounds = unwind::function_at(object, target).await?;
            let Some(bounds) = bounds.filter(|it| it.end - it.start <= MAX_SIZE) else {
                continue;
            };
            let first = self.nodes.len();
            self.add_part(object, bounds.clone()).await?;
            let mut targets = self.nodes[first..]
                .iter()
                .filter_map(|node| node.op.jump_address());
            if !targets.any(|target| middle.contains(&target)) {
                self.nodes.truncate(first);
                self.parts.pop();
            }
            seen.push(bounds);
            if seen.len() > MAX_NEIGHBOURS {
                break;
            }
        }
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
            let Some(mut target) = address.and_then(|address| self.node_at(address)) else {
                continue;
            };
            while target > 0 && self.nodes[target - 1].address == self.nodes[target].address {
                target -= 1;
            }
            self.nodes[index].target = Some(target as u32);
            self.nodes[index].next_jump = self.nodes[target].first_jump.replace(index as u32);
        }
    }

    /// Works out the frame at each node, and which slots are exposed.
    async fn follow_frame(&mut self, object: &mut Object) {
        let mut pending = Vec::new();
        // Code that no known jump leads to is a case of a jump table, or handles an exception.
        // It has the frame of an indirect jump, or of a call.
        let mut inherited = [self.is_whole.then_some(0), None];
        for start in 0..self.nodes.len() {
            object.channel.spend(VISIT_COST).await;
            if start > 0
                && self.nodes[start].op == Op::Nop
                && self.predecessors(start).next().is_none()
            {
                // Padding must not look like a way into the code that follows it.
                self.nodes[start].op = Op::Stop;
            }
            if self.nodes[start].frame.is_none() {
                pending.push((start, inherited));
            }
            while let Some((index, incoming)) = pending.pop() {
                object.channel.spend(2 * VISIT_COST).await;
                let node = &mut self.nodes[index];
                let known = node.frame.unwrap_or(incoming);
                let frame = [0, 1].map(|it| known[it].filter(|_| known[it] == incoming[it]));
                if node.frame.replace(frame) == Some(frame) {
                    continue;
                }
                let after = self.frame_after(index, frame);
                let node = &self.nodes[index];
                pending.extend(node.target.map(|target| (target as usize, after)));
                if node.op.falls_through() {
                    pending.push((index + 1, after));
                }
            }
            if let Node {
                op: Op::Call(_) | Op::Jump(_),
                target: None,
                frame: Some(frame),
                ..
            } = self.nodes[start]
                && frame[0] != Some(0)
            {
                inherited = frame;
            }
        }
    }

    /// Applies a node to the frame, and notes any slot whose address it lets out.
    fn frame_after(&mut self, index: usize, mut frame: Frame) -> Frame {
        let op = self.nodes[index].op;
        let written = op.written(self.abi);
        for (which, register) in [self.abi.stack_pointer, self.abi.frame_pointer]
            .into_iter()
            .enumerate()
        {
            if written & 1 << register != 0 {
                frame[which] = None;
            }
        }
        match op {
            Op::Add { to, from, amount } => {
                if let Some(which) = self.frame_register(to) {
                    frame[which] = self.slot(index, from, amount);
                } else {
                    self.expose(index, from, amount);
                }
            }
            Op::Expose { base, offset } => self.expose(index, base, offset),
            Op::Store {
                value: Value::Register(base),
                ..
            }
            | Op::Select {
                either: [_, Value::Register(base)],
                ..
            } => {
                self.expose(index, base, 0);
            }
            _ => {}
        }
        frame
    }

    fn expose(&mut self, index: usize, base: Register, offset: i32) {
        // A frame pointer that is not known to point into the frame is an ordinary register.
        let is_stack = base == self.abi.stack_pointer || self.slot(index, base, 0).is_some();
        if is_stack {
            self.exposed_from = self
                .exposed_from
                .min(self.slot(index, base, offset).unwrap_or(i32::MIN));
        }
    }
}
