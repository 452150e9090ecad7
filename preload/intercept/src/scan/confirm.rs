//! Decides whether bytes that look like a system call instruction are code or data, where no unwind
//! table says.
//!
//! Assembly files put tables among their code, and some linkers put all constant data in the
//! executable segment. Such data often decodes, but seldom as a compiler would write. A *node* is one
//! effect of a decoded instruction, and a *rare* one suggests data.

use super::calls::SyscallNumber;
use super::disassembler::Location;
use super::function::Node;
use super::instruction::{Op, Rarity, Register, Target};
use super::machine::Machine;

/// How many nodes before a site are searched for the setting of its registers.
const NEARBY: usize = 24;
/// How many ordinary nodes on each side of a site, and moves among them, show that it is code.
const RUN: usize = 10;
const MOVES: usize = 5;
/// Random bytes seldom give a call that goes less far than this.
const NEAR_CALL: u64 = 1 << 24;
/// How many typical instructions around a site show that it is code, until data has been met.
const TYPICAL: usize = 3;
/// How many candidates must have been data before the weakest evidence is no longer enough.
const MAX_REJECTED: usize = 2;

/// Classifies the candidates of one object, in order.
#[derive(Default)]
pub(super) struct Classifier {
    rejected: usize,
}

impl Classifier {
    /// Whether this is a system call instruction, and not data that looks like one.
    pub fn is_site(&mut self, location: &Location, machine: Machine) -> bool {
        if !location.op().is_syscall() {
            return false;
        }
        // Most objects have no data among their code, so weak evidence will do. An object that
        // has some may have thousands of candidates, and one of them would pass by chance.
        let is_site = location.is_certain
            || is_clearly_code(location, machine)
            || self.rejected < MAX_REJECTED && is_likely_code(location, machine);
        self.rejected += usize::from(!is_site);
        is_site
    }
}

/// The nodes just before a candidate, nearest first, as far back as they look like code.
fn lead_in(before: &[Node]) -> impl Iterator<Item = &Node> {
    let nearby = before.iter().rev().take(NEARBY);
    nearby.take_while(|node| !node.is_rare())
}

/// Whether a site is among instructions that programs often have. It takes twice as many if
/// none of them computes its number.
fn is_likely_code(location: &Location, machine: Machine) -> bool {
    let (before, after) = location.function.nodes.split_at(location.node);
    let abi = machine.abi();
    let following = after.iter().take(RUN).take_while(|it| !it.is_rare());
    let around = lead_in(before).chain(following);
    let typical = around.filter(|node| match node.op {
        Op::Set { value, .. } => SyscallNumber::is_plausible(value),
        Op::Add { amount: 0, .. } | Op::Refer { .. } | Op::Return => true,
        Op::Call(Target::Address(target)) => target.abs_diff(node.address) < NEAR_CALL,
        _ => node.rarity == Rarity::Typical,
    });
    let sets_number =
        lead_in(before).any(|node| node.op.written(abi) & 1 << abi.syscall_number != 0);
    location.op() == Op::Syscall
        && typical.count() >= if sets_number { TYPICAL } else { 2 * TYPICAL }
}

/// Whether a candidate is set up, or surrounded, in a way that data hardly ever imitates.
fn is_clearly_code(location: &Location, machine: Machine) -> bool {
    let (before, after) = location.function.nodes.split_at(location.node);
    let abi = machine.abi();
    let last_write = |register: Register| {
        let mut ops = lead_in(before).map(|node| node.op);
        ops.find(|op| op.written(abi) & 1 << register != 0)
    };
    let is_moved_to = |register| match last_write(register) {
        Some(Op::Add { amount: 0, .. } | Op::Load { .. } | Op::Select { .. }) => true,
        Some(Op::Refer { target, .. }) => matches!(target, Target::Pointer(_)),
        _ => false,
    };
    let following = after.iter().take(3);
    let mut following = following.take_while(|node| node.op.falls_through());
    let goes_on = following.all(|node| !node.is_rare());
    match (last_write(abi.syscall_number), location.op()) {
        (Some(Op::Set { value, .. }), _) if SyscallNumber::is_plausible(value) => goes_on,
        (_, Op::LegacySyscall) => false,
        _ if is_moved_to(abi.syscall_number) => goes_on,
        // The caller of a stub may set the number, as in Go.
        _ if abi.syscall_arguments.into_iter().all(is_moved_to) => goes_on,
        _ => is_stub(before, after) || is_amid_code(before, after),
    }
}

/// Whether a candidate is followed by a return, and starts a function or follows ordinary code.
fn is_stub(before: &[Node], after: &[Node]) -> bool {
    let ends_code = |node: &Node| node.op == Op::Nop || !node.op.falls_through();
    let is_first = before.last().is_none_or(ends_code);
    let follows_code = before.iter().rev().take(RUN).all(|node| !node.is_rare());
    let [site, next, ..] = after else {
        return false;
    };
    next.op == Op::Return && (follows_code || is_first && site.address % 16 == 0)
}

/// Whether a candidate is in a long run of ordinary code. Its number may be set beyond a jump.
fn is_amid_code(before: &[Node], after: &[Node]) -> bool {
    let around = || before.iter().rev().take(RUN).chain(after.iter().take(RUN));
    let moves = around().filter(|node| match node.op {
        Op::Set { value, .. } => SyscallNumber::is_plausible(value),
        Op::Add { amount, .. } => amount == 0,
        Op::Call(Target::Address(target)) => target.abs_diff(node.address) < NEAR_CALL,
        op => matches!(op, Op::Branch(_) | Op::Return),
    });
    around().all(|node| !node.is_rare()) && moves.count() >= MOVES
}
