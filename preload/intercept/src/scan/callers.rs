//! Accounts for every use of a function.
//!
//! A function is reached from code that holds its address or its distance, or through a word of
//! data. Such a word is in a table of pointers, a relocation or an exported symbol, so one search
//! of the bytes finds them all, with no need to parse any.

use elf::abi::R_X86_64_RELATIVE;

use super::function::Function;
use super::instruction::{Machine, Op, Target};
use super::object::Object;
use super::program::{EXCERPT, Program};
use super::search::Chunk;
use super::{Result, aarch64, unwind};

const MAX_REFERENCES: usize = 1024;
const MAX_SLOTS: usize = 2;
/// How far beyond the start of `.got` a linker may put `_GLOBAL_OFFSET_TABLE_`.
const GOT_REACH: u64 = 1024 * 1024;

/// Bytes that refer to the function, if they are the end of an instruction.
struct Reference {
    end: u64,
    /// Whether the match is too short to mean anything, unless the instruction agrees.
    is_weak: bool,
}

/// The end of every instruction that calls or jumps to the function at `entry`. It is `None` if
/// the function has any other use: it is exported, or its address is taken.
pub(super) async fn callers(program: &mut Program, entry: u64) -> Result<Option<Vec<u64>>> {
    if is_fallen_into(&mut program.object, entry).await? {
        return Ok(None);
    }
    let Some(slots) = got_slots(&mut program.object, entry).await? else {
        return Ok(None);
    };
    let Some(references) = references(&mut program.object, entry, &slots).await? else {
        return Ok(None);
    };
    let is_ours = |target| match target {
        Target::Address(address) => address == entry,
        Target::Pointer(slot) => slots.contains(&slot),
        _ => false,
    };
    let mut callers = Vec::new();
    for Reference { end, is_weak } in references {
        let is_wanted: fn(Op) -> bool = if is_weak {
            |op| op.jump_address().is_some()
        } else {
            |_| true
        };
        let Some(location) = program.instruction_ending_at(end, is_wanted).await? else {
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
            Op::Add { .. } if program.object.machine == Machine::Aarch64 => {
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
async fn is_fallen_into(object: &mut Object, entry: u64) -> Result<bool> {
    let before = unwind::entry_before(object, entry.saturating_sub(1)).await?;
    let start = entry
        .saturating_sub(EXCERPT)
        .max(object.segment_at(entry)?.start)
        .max(before.map_or(0, |it| it.start))
        .min(entry);
    let code = Function::decode(object, start..entry, false).await?;
    // The last node only marks the end.
    let mut nodes = code.nodes.iter().rev().skip(1);
    // A compiler ends a function with a call only if the call never returns.
    Ok(nodes.find(|node| node.op != Op::Nop).is_some_and(|node| {
        node.op.falls_through() && !node.is_rare() && !matches!(node.op, Op::Call(_))
    }))
}

/// The GOT slots that point to `entry`, or `None` if any other word holds that address.
async fn got_slots(object: &mut Object, entry: u64) -> Result<Option<Vec<u64>>> {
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
                let slot = if is_addend {
                    object.word(address.wrapping_sub(16)).await.unwrap_or(0)
                } else {
                    address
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

/// Everything in the code that may refer to `entry` or its `slots`, unless there is too much.
async fn references(
    object: &mut Object,
    entry: u64,
    slots: &[u64],
) -> Result<Option<Vec<Reference>>> {
    let mut found = Vec::new();
    let mut chunk = Chunk::default();
    while found.len() <= MAX_REFERENCES && chunk.advance(object, true).await? {
        if object.machine == Machine::Aarch64 {
            for (address, word) in chunk.words() {
                if aarch64::may_refer_to(word, address, entry) {
                    found.push(Reference {
                        end: address + aarch64::LENGTH,
                        is_weak: false,
                    });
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
                    found.push(Reference {
                        end: address + 4,
                        is_weak: false,
                    });
                }
            }
        }
        // With `-mcmodel=large`, `movabs` loads the function's distance from the GOT.
        let is_movabs = |_, rex: u8, opcode: u8| (rex & 0xfe == 0x48) & (opcode & 0xf8 == 0xb8);
        while let Some((address, word)) = chunk.next_match(object, is_movabs).await {
            let base = entry.wrapping_add_signed(-(word as i64 >> 16));
            if base.is_multiple_of(8) && base.wrapping_sub(object.got.start) < GOT_REACH {
                found.push(Reference {
                    end: address + 10,
                    is_weak: false,
                });
            }
        }
        while object.is_fixed
            && let Some((address, word)) = chunk.next_value(object, entry).await
        {
            if word as u32 == entry as u32 {
                found.push(Reference {
                    end: address + 4,
                    is_weak: false,
                });
            }
        }
    }
    // A short jump on x86-64 has one byte of distance.
    for distance in i8::MIN..=i8::MAX {
        let end = entry.wrapping_add_signed(-i64::from(distance));
        let last = end.wrapping_sub(1);
        if object.machine == Machine::X86_64
            && object.is_code(last)
            && object.peek(last).await?[0] == distance as u8
        {
            found.push(Reference { end, is_weak: true });
        }
    }
    Ok((found.len() <= MAX_REFERENCES).then_some(found))
}
