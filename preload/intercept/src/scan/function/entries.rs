//! Finds the ways into a [`Function`]'s middle other than its own direct jumps: jump tables, computed
//! `goto`s, and the code around it. A backward trace that missed one could overlook a system call number.

use super::graph::{DECODE_COST, Function, VISIT_COST};
use crate::scan::aarch64;
use crate::scan::instruction::{Op, Target, Value};
use crate::scan::machine::Machine;
use crate::scan::object::ElfImage;
use crate::scan::source::Result;

/// How many different entries of a table may lead out of the function, to its cold part.
const MAX_STRAYS: usize = 4;
const MAX_CASES: usize = 4096;
/// How many nodes it takes to add a distance to a label and jump there.
const MAX_JUMP_SETUP: usize = 8;
/// How much code on each side of a function is searched for jumps into it.
const NEIGHBOURHOOD: u64 = 1024;

/// Where a function's indirect jumps may land.
#[derive(Default)]
pub(super) struct Cases {
    pub addresses: Vec<u64>,
    /// How many tables the addresses came from.
    tables: usize,
    /// Whether the jumps may land on any instruction.
    is_anywhere: bool,
}

impl Function {
    /// Reads the jump tables that an x86-64 function refers to.
    pub(super) async fn read_cases(&self, object: &mut ElfImage) -> Result<Cases> {
        let mut cases = Cases::default();
        object.channel.spend(2 * self.nodes.len() as u64).await;
        let is_indirect = |op| match op {
            Op::Jump(target) => !matches!(target, Target::Address(_)),
            _ => false,
        };
        if object.machine != Machine::X86_64 || !self.nodes.iter().any(|it| is_indirect(it.op)) {
            return Ok(cases);
        }
        for (index, node) in self.nodes.iter().enumerate() {
            object.channel.spend(VISIT_COST / 3).await;
            let address = match node.op {
                Op::Refer { target, .. } | Op::Jump(target @ Target::Table(_)) => match target {
                    Target::Address(address) | Target::Table(address) => address,
                    _ => continue,
                },
                Op::Set { value, .. }
                | Op::Store {
                    value: Value::Constant(value),
                    ..
                } if object.is_fixed => value.into(),
                Op::Add { amount, .. } if object.is_fixed => amount as u64,
                _ => continue,
            };
            if self.starts_instruction(address) {
                // This is the address of a label, to which a computed `goto` may add a distance. In
                // an excerpt it may be another function's, unless a jump follows closely.
                let mut following = self.nodes[index..].iter().take(MAX_JUMP_SETUP);
                cases.is_anywhere |= self.is_whole || following.any(|it| is_indirect(it.op));
                cases.addresses.push(address);
            } else {
                self.read_table(object, address, 4, &mut cases).await?;
                self.read_table(object, address, 8, &mut cases).await?;
            }
        }
        Ok(cases)
    }

    /// Reads entries of 4 bytes as distances from the table's start, or of 8 as addresses, for
    /// as long as they make sense.
    async fn read_table(
        &self,
        object: &mut ElfImage,
        table: u64,
        size: usize,
        cases: &mut Cases,
    ) -> Result<()> {
        let (mut entry, mut strays, mut is_table) = (table, Vec::new(), false);
        while object.segment_at(entry).is_ok() && strays.len() <= MAX_STRAYS {
            if cases.addresses.len() >= MAX_CASES {
                cases.is_anywhere = true;
                break;
            }
            object.channel.spend(6 * VISIT_COST).await;
            object.channel.check_limit()?;
            let bias = object.load_bias;
            let address = match object.peek(entry).await?.get(..size) {
                Some(&[a, b, c, d]) => {
                    table.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())
                }
                Some(_) => object.word(entry).await?.wrapping_sub(bias),
                None => break,
            };
            if self.starts_instruction(address) {
                cases.addresses.push(address);
                is_table = true;
            } else if address == table || !object.is_code(address) {
                break;
            } else if !strays.contains(&address) {
                strays.push(address);
            }
            entry += size as u64;
        }
        if is_table {
            cases.tables += 1;
            cases.addresses.append(&mut strays);
        }
        Ok(())
    }

    /// Lists the function's indirect jumps, and marks where they may land.
    pub(super) async fn mark_cases(&mut self, object: &mut ElfImage, cases: Cases) {
        for index in 0..self.nodes.len() {
            object.channel.spend(VISIT_COST / 3).await;
            let is_known = |target| matches!(target, Target::Address(_) | Target::Pointer(_));
            if matches!(self.nodes[index].op, Op::Jump(_)) && !is_known(self.call_target(index)) {
                self.indirect_jumps.push(index);
            }
        }
        if self.indirect_jumps.is_empty() {
            return;
        }
        for address in cases.addresses {
            object.channel.spend(6 * VISIT_COST).await;
            if let Some(index) = self.instruction_at(address) {
                self.nodes[index].is_table_target = true;
            }
        }
        // The cases of a table that was not read follow a jump, or are where direct jumps land too.
        let has_unread_table = cases.tables < self.indirect_jumps.len();
        object.channel.spend(2 * self.nodes.len() as u64).await;
        for node in &mut self.nodes {
            node.is_table_target |=
                cases.is_anywhere || has_unread_table && node.first_jump.is_some();
        }
    }

    /// Marks where nearby code calls or jumps into a function that has a site. Hand-written
    /// stubs often set a number and jump to a shared instruction.
    pub(super) async fn mark_side_entries(&mut self, object: &mut ElfImage) -> Result<()> {
        object.channel.spend(self.nodes.len() as u64).await;
        if !self.nodes.iter().any(|node| node.op == Op::Syscall) {
            return Ok(());
        }
        let (machine, segment) = (object.machine, object.segment_at(self.bounds.start)?);
        let first = self.bounds.start.saturating_sub(NEIGHBOURHOOD);
        let mut address = first.max(segment.start).next_multiple_of(aarch64::LENGTH);
        while address < segment.end.min(self.bounds.end + NEIGHBOURHOOD) {
            object.channel.spend(DECODE_COST).await;
            let instruction = machine.decode(object.peek(address).await?, address);
            let (target, is_call) = match instruction.ops[0] {
                Op::Call(Target::Address(target)) => (Some(target), true),
                op => (op.jump_address(), false),
            };
            if let Some(target) = target.filter(|&it| it != self.bounds.start)
                && (is_call || self.node_at(address).is_none())
                && self.starts_instruction(target)
                && let Some(index) = self.instruction_at(target)
            {
                self.nodes[index].is_side_entry = true;
            }
            address += u64::from(instruction.length);
            // The unwind tables have given the bounds of a whole function, so no other is inside.
            if self.is_whole && self.bounds.contains(&address) {
                address = self.bounds.end;
            }
        }
        Ok(())
    }

    pub(super) fn starts_instruction(&self, address: u64) -> bool {
        self.node_at(address)
            .is_some_and(|index| self.nodes[index].address == address)
    }
}
