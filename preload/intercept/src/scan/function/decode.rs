//! Builds a [`Function`] from the object's bytes: its main part, the cold parts that the compiler moved
//! away, and the jumps between them.

use std::ops::Range;
use std::sync::Arc;

use super::graph::{DECODE_COST, Function, MAX_SIZE, Node, VISIT_COST};
use crate::scan::instruction::{Op, Rarity};
use crate::scan::object::ElfImage;
use crate::scan::source::Result;
use crate::scan::unwind;

/// How many other functions are checked for a jump back.
const MAX_NEIGHBOURS: usize = 8;
/// The work of adding a node, which includes the page faults of a growing vector.
const NODE_COST: u64 = 60;

impl Function {
    pub async fn decode(
        object: &mut ElfImage,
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

    fn push(&mut self, address: u64, op: Op, rarity: Rarity) {
        self.nodes.push(Node {
            address,
            op,
            rarity,
            ..Node::default()
        });
    }

    async fn add_part(&mut self, object: &mut ElfImage, bounds: Range<u64>) -> Result<()> {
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
        object: &mut ElfImage,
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
        let added = &self.nodes[first..];
        let mut targets = added.iter().filter_map(|node| node.op.jump_address());
        if !targets.any(|target| middle.contains(&target)) {
            self.nodes.truncate(first);
            self.parts.pop();
        }
        seen.push(bounds);
        Ok(())
    }

    async fn link_jumps(&mut self, object: &mut ElfImage) {
        for index in 0..self.nodes.len() {
            let address = self.nodes[index].op.jump_address();
            let work = address.map_or(VISIT_COST / 3, |_| 6 * VISIT_COST);
            object.channel.spend(work).await;
            let Some(target) = address.and_then(|address| self.instruction_at(address)) else {
                continue;
            };
            self.is_out_of_step |= address != Some(self.nodes[target].address);
            self.nodes[index].target = Some(target as u32);
            self.nodes[index].next_jump = self.nodes[target].first_jump.replace(index as u32);
        }
    }
}
