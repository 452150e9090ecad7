//! Finds every caller of a function, for a system call wrapper whose number is a parameter. The
//! answer counts only if every reference to the function is accounted for.
//!
//! A function is reached from code that holds its address or its distance, or through a word of
//! data. Such a word is in a table of pointers, a relocation or an exported symbol, so one search
//! of the bytes finds them all, with no need to parse any.

use elf::abi::R_X86_64_RELATIVE;

use super::disassembler::{Disassembler, EXCERPT};
use super::function::Function;
use super::instruction::{Op, Target};
use super::machine::Machine;
use super::object::ElfImage;
use super::search::Chunk;
use super::source::Result;
use super::{aarch64, unwind};

const MAX_REFERENCES: usize = 1024;
const MAX_SLOTS: usize = 2;
/// How far beyond the start of `.got` a linker may put `_GLOBAL_OFFSET_TABLE_`.
const GOT_REACH: u64 = 1024 * 1024;

/// The end of every instruction that calls or jumps to the function at `entry`. `None` if the
/// function has any other use: it is exported, or its address is taken.
pub(super) async fn callers(code: &mut Disassembler, entry: u64) -> Result<Option<Vec<u64>>> {
    if is_fallen_into(&mut code.object, entry).await? {
        return Ok(None);
    }
    let Some(slots) = got_slots(&mut code.object, entry).await? else {
        return Ok(None);
    };
    let references = references(&mut code.object, entry, &slots).await?;
    let is_ours = |target| match target {
        Target::Address(address) => address == entry,
        Target::Pointer(slot) => slots.contains(&slot),
        _ => false,
    };
    let mut callers = Vec::new();
    let short_jumps = short_references(&mut code.object, entry).await?;
    if references.len() + short_jumps.len() > MAX_REFERENCES {
        return Ok(None);
    }
    for (index, &end) in references.iter().chain(&short_jumps).enumerate() {
        // One byte of distance is too short to mean anything, unless the instruction agrees.
        let is_weak = index >= references.len();
        let is_wanted: fn(Op) -> bool = match is_weak {
            true => |op| op.jump_address().is_some(),
            false => |_| true,
        };
        let Some(location) = code.instruction_ending_at(end, is_wanted).await? else {
            continue;
        };
        let (function, node) = (&location.function, location.node);
        match location.op() {
            // A jump back to its own start is a loop, which a trace follows by itself.
            Op::Jump(_) | Op::Branch(_) if function.is_whole && function.bounds.start == entry => {}
            _ if is_ours(function.call_target(node)) => callers.push(end),
            Op::Refer { to, target } if is_ours(target) => {
                match function.sole_call_through(node, to) {
                    Some(call) => callers.push(function.nodes[call + 1].address),
                    None => return Ok(None),
                }
            }
            Op::Add { .. } if code.object.machine == Machine::Aarch64 => {
                let page = Target::Address(entry & !0xfff);
                let mut ops = function.nodes.iter().map(|node| node.op);
                if !function.is_whole
                    || ops.any(|op| matches!(op, Op::Refer { target, .. } if target == page))
                {
                    return Ok(None);
                }
            }
            // The zeros of padding just before the entry look like a distance.
            Op::Nop | Op::Stop => {}
            _ if is_weak => {}
            _ => return Ok(None),
        }
    }
    // A slot that no code calls through is something else, such as a list of constructors.
    Ok((slots.is_empty() || !callers.is_empty()).then_some(callers))
}

/// Whether the code before `entry` runs on into it, as hand-written code may.
async fn is_fallen_into(object: &mut ElfImage, entry: u64) -> Result<bool> {
    let before = unwind::entry_before(object, entry.saturating_sub(1)).await?;
    let start = entry
        .saturating_sub(EXCERPT)
        .max(object.segment_at(entry)?.start)
        .max(before.map_or(0, |it| it.start))
        .min(entry);
    let before = Function::decode(object, start..entry, false).await?;
    // The last node only marks the end.
    let mut nodes = before.nodes.iter().rev().skip(1);
    // A compiler ends a function with a call only if the call never returns.
    Ok(nodes.find(|node| node.op != Op::Nop).is_some_and(|node| {
        node.op.falls_through() && !node.is_rare() && !matches!(node.op, Op::Call(_))
    }))
}

/// The GOT slots that point to `entry`, or `None` if any other word holds that address.
async fn got_slots(object: &mut ElfImage, entry: u64) -> Result<Option<Vec<u64>>> {
    let mut slots = Vec::new();
    let mut chunk = Chunk::default();
    let values = [entry, entry.wrapping_add(object.load_bias)];
    while chunk.advance(object, false).await? {
        for &value in &values[..1 + usize::from(object.load_bias != 0)] {
            while let Some((address, word)) = chunk.next_value(object, value).await {
                // A pointer that needs no relocation may be unaligned, in a packed structure.
                if word != value || (address % 8 != 0 && !object.is_fixed) {
                    continue;
                }
                let is_addend =
                    object.word(address.wrapping_sub(8)).await == Ok(R_X86_64_RELATIVE.into());
                let slot = match is_addend {
                    true => object.word(address.wrapping_sub(16)).await.unwrap_or(0),
                    false => address,
                };
                // On aarch64 a slot is reached in two instructions, which are not followed.
                if !object.got.contains(&slot)
                    || object.machine != Machine::X86_64
                    || slots.len() > MAX_SLOTS
                {
                    return Ok(None);
                } else if !slots.contains(&slot) {
                    slots.push(slot);
                }
            }
        }
    }
    Ok(Some(slots))
}

/// The end of each place in the code that may refer to `entry` or its `slots`. The search stops once it has
/// more than [`MAX_REFERENCES`].
async fn references(object: &mut ElfImage, entry: u64, slots: &[u64]) -> Result<Vec<u64>> {
    let mut found = Vec::new();
    let mut chunk = Chunk::default();
    while found.len() <= MAX_REFERENCES && chunk.advance(object, true).await? {
        if object.machine == Machine::Aarch64 {
            for (address, word) in chunk.words() {
                if aarch64::may_refer_to(word, address, entry) {
                    found.push(address + aarch64::LENGTH);
                }
            }
            object.channel.spend(chunk.len() as u64).await;
            continue;
        }
        for index in 0..=slots.len() {
            // A distance is counted from the end of its four bytes.
            let origin = slots.get(index).unwrap_or(&entry).wrapping_sub(4);
            let test = move |address: u16, low, high| {
                address.wrapping_add(u16::from_le_bytes([low, high])) == origin as u16
            };
            while let Some((address, word)) = chunk.next_match(object, test).await {
                if word as u32 == origin.wrapping_sub(address) as u32 {
                    found.push(address + 4);
                }
            }
        }
        // With `-mcmodel=large`, `movabs` loads the function's distance from the GOT.
        let is_movabs = |_, rex: u8, opcode: u8| (rex & 0xfe == 0x48) & (opcode & 0xf8 == 0xb8);
        while let Some((address, word)) = chunk.next_match(object, is_movabs).await {
            let base = entry.wrapping_add_signed(-(word as i64 >> 16));
            if base.is_multiple_of(8) && base.wrapping_sub(object.got.start) < GOT_REACH {
                found.push(address + 10);
            }
        }
        while object.is_fixed
            && let Some((address, word)) = chunk.next_value(object, entry).await
        {
            if word as u32 == entry as u32 {
                found.push(address + 4);
            }
        }
    }
    Ok(found)
}

/// The end of each byte of x86-64 code that may be the distance of a short jump to `entry`.
async fn short_references(object: &mut ElfImage, entry: u64) -> Result<Vec<u64>> {
    let mut found = Vec::new();
    for distance in i8::MIN..=i8::MAX {
        let end = entry.wrapping_add_signed(-i64::from(distance));
        let last = end.wrapping_sub(1);
        if object.machine == Machine::X86_64
            && object.is_code(last)
            && object.peek(last).await?[0] == distance as u8
        {
            found.push(end);
        }
    }
    Ok(found)
}
