//! Tells code from data where the unwind tables are silent.
//!
//! Assembly files put tables among their code, and some linkers put all constant data in the
//! executable segment. Such data often decodes, but seldom as a compiler would write.

use super::calls::Number;
use super::function::Node;
use super::instruction::{Machine, Op, Register, Target};
use super::program::Location;

/// How many nodes before a site are searched for the setting of its registers.
const NEARBY: usize = 24;
/// How many ordinary nodes on each side of a site, and moves among them, show that it is code.
const RUN: usize = 10;
const MOVES: usize = 5;

/// Whether this is a system call instruction, and not data that looks like one.
pub(super) fn is_site(location: &Location, machine: Machine) -> bool {
    if !location.op().is_syscall() || location.is_certain {
        return location.op().is_syscall();
    }
    let (before, after) = location.function.nodes.split_at(location.node);
    let abi = machine.abi();
    let last_write = |register: Register| {
        let lead_in = before
            .iter()
            .rev()
            .take(NEARBY)
            .take_while(|node| !node.is_rare);
        lead_in
            .map(|node| node.op)
            .find(|op| op.written(abi) & 1 << register != 0)
    };
    let is_moved_to = |register| match last_write(register) {
        Some(Op::Add { amount: 0, .. } | Op::Load { .. } | Op::Select { .. }) => true,
        Some(Op::Refer { target, .. }) => matches!(target, Target::Pointer(_)),
        _ => false,
    };
    let mut following = after
        .iter()
        .take(3)
        .take_while(|node| node.op.falls_through());
    let goes_on = following.all(|node| !node.is_rare);
    match (last_write(abi.syscall_number), location.op()) {
        (Some(Op::Set { value, .. }), _) if Number::is_plausible(value) => goes_on,
        (_, Op::LegacySyscall) => false,
        _ if is_moved_to(abi.syscall_number) => goes_on,
        // The caller of a stub may set the number, as in Go.
        _ if abi.syscall_arguments.into_iter().all(is_moved_to) => goes_on,
        _ => is_stub(before, after) || is_amid_code(before, after),
    }
}

/// Whether it is followed by a return, and starts a function or follows ordinary code.
fn is_stub(before: &[Node], after: &[Node]) -> bool {
    let is_first = before
        .last()
        .is_none_or(|node| node.op == Op::Nop || !node.op.falls_through());
    let follows_code = before.iter().rev().take(RUN).all(|node| !node.is_rare);
    matches!(after, [site, next, ..] if next.op == Op::Return && (follows_code || is_first && site.address % 16 == 0))
}

/// Whether it is in a long run of ordinary code. Its number may be set beyond a jump.
fn is_amid_code(before: &[Node], after: &[Node]) -> bool {
    let around = || before.iter().rev().take(RUN).chain(after.iter().take(RUN));
    let moves = around().filter(|node| match node.op {
        Op::Set { value, .. } => Number::is_plausible(value),
        Op::Add { amount, .. } => amount == 0,
        Op::Call(Target::Address(target)) => target.abs_diff(node.address) < 1 << 24,
        op => matches!(op, Op::Branch(_) | Op::Return),
    });
    around().all(|node| !node.is_rare) && moves.count() >= MOVES
}
