//! Follows the stack and frame pointers through a [`Function`], so that each stack slot has one name:
//! its offset from the stack pointer at entry. A slot is *exposed* if a pointer to it may exist, so
//! that any call or store may change it.

use super::graph::{Frame, Function, VISIT_COST};
use crate::scan::instruction::{Op, Register, Value};
use crate::scan::object::ElfImage;

impl Function {
    /// The stack slot that `base + offset` is, before this node.
    pub fn slot(&self, index: usize, base: Register, offset: i32) -> Option<i32> {
        let which = self.frame_register(base)?;
        self.nodes[index].frame?[which]?.checked_add(offset)
    }

    /// The index of this register in a [`Frame`], if it is the stack or frame pointer.
    pub fn frame_register(&self, register: Register) -> Option<usize> {
        self.frame_registers().iter().position(|&it| it == register)
    }

    fn frame_registers(&self) -> [Register; 2] {
        [self.abi.stack_pointer, self.abi.frame_pointer]
    }

    /// Works out the frame at each node, and which slots are exposed.
    pub(super) async fn follow_frame(&mut self, object: &mut ElfImage) {
        let mut pending = Vec::new();
        // Code that no known jump leads to is a case of a jump table, or handles an exception.
        // Such code has the frame of an indirect jump, or of a call.
        let mut inherited = [self.is_whole.then_some(0), None];
        for start in 0..self.nodes.len() {
            object.channel.spend(VISIT_COST).await;
            if start > 0
                && self.nodes[start].op == Op::Nop
                && !self.nodes[start].is_table_target
                && !self.nodes[start].is_side_entry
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
            let node = &self.nodes[start];
            if matches!(node.op, Op::Call(_) | Op::Jump(_))
                && node.target.is_none()
                && let Some(frame) = node.frame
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
        for (which, register) in self.frame_registers().into_iter().enumerate() {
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
            Op::Store { value, .. }
            | Op::Select {
                either: [_, value], ..
            } => {
                if let Value::Register(base) = value {
                    self.expose(index, base, 0);
                }
            }
            _ => {}
        }
        frame
    }

    fn expose(&mut self, index: usize, base: Register, offset: i32) {
        // A frame pointer that is not known to point into the frame is an ordinary register.
        let is_stack = base == self.abi.stack_pointer || self.slot(index, base, 0).is_some();
        if is_stack {
            let slot = self.slot(index, base, offset).unwrap_or(i32::MIN);
            self.exposed_from = self.exposed_from.min(slot);
        }
    }
}
