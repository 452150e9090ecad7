//! The top level of a scan: finds each *site*, or inline system call instruction, and works out the worst
//! call that it can make. A number that is a parameter is followed into the callers of its function.

use super::calls::{Call, Rule, Site, SyscallNumber};
use super::channel::{Channel, boxed};
use super::confirm::Classifier;
use super::disassembler::{Disassembler, Location};
use super::instruction::Op;
use super::machine::Machine;
use super::object::ElfImage;
use super::search::Chunk;
use super::source::Result;
use super::{aarch64, callers, trace, x86};

/// Through how many wrappers a number or an argument is followed.
const MAX_DEPTH: usize = 6;
/// How many callers are examined for one site.
const MAX_QUESTIONS: usize = 2048;

pub(super) fn report_all(
    channel: Channel,
    load_bias: u64,
    reports_harmless: bool,
) -> impl Future<Output = Result<()>> {
    let mut code = Box::new(Disassembler::new(ElfImage::new(channel, load_bias)));
    async move {
        code.object.read_headers().await?;
        let mut wrappers = Wrappers::default();
        let mut classifier = Classifier::default();
        let mut chunk = Chunk::default();
        while chunk.advance(&mut code.object, true).await? {
            code.object.channel.allow_for(chunk.len());
            while let Some((address, end)) = next_candidate(&mut chunk, &mut code.object).await {
                code.object.channel.check_limit()?;
                let location = code.instruction_ending_at(end, Op::is_syscall).await?;
                let machine = code.object.machine;
                let Some(location) = location.filter(|it| classifier.is_site(it, machine)) else {
                    continue;
                };
                let call = match location.op() {
                    Op::Syscall => boxed(|| worst_call(&mut code, &mut wrappers, end)).await?,
                    _ => Call::Unknown,
                };
                let site = Site { address, call };
                if reports_harmless || site.matters() {
                    code.object.channel.report(site).await;
                }
            }
        }
        Ok(())
    }
}

/// The start and end of the next bytes that look like a system call instruction.
async fn next_candidate(chunk: &mut Chunk, object: &mut ElfImage) -> Option<(u64, u64)> {
    if object.machine == Machine::X86_64 {
        let is_candidate = |_, first, second| x86::is_candidate(first, second);
        let (address, _) = chunk.next_match(object, is_candidate).await?;
        return Some((address, address + 2));
    }
    loop {
        // Linux ignores the immediate of `svc`, but programs leave it zero.
        let (address, word) = chunk.next_value(object, aarch64::SVC.into()).await?;
        if word as u32 == aarch64::SVC && address % aarch64::LENGTH == 0 {
            return Some((address, address + aarch64::LENGTH));
        }
    }
}

/// "What can these registers hold at the instruction that ends at `path[depth]`?"
struct Question {
    /// The site, the call to its function, the call to that call's function, and so on.
    path: Vec<u64>,
    depth: usize,
    registers: u32,
    /// The call whose argument is sought. Without one, the number is.
    call: Option<SyscallNumber>,
}

/// The callers of each wrapper that has been searched for, by its entry. A search reads the whole object.
type Wrappers = Vec<(u64, Option<Vec<u64>>)>;

/// The worst call that the site that ends at `end` can make.
async fn worst_call(code: &mut Disassembler, wrappers: &mut Wrappers, end: u64) -> Result<Call> {
    let machine = code.object.machine;
    let registers = 1 << machine.abi().syscall_number;
    let mut questions = vec![Question {
        path: vec![end],
        depth: 0,
        registers,
        call: None,
    }];
    let mut worst = Call::Unused;
    for _ in 0..MAX_QUESTIONS {
        let Some(mut question) = questions.pop() else {
            return Ok(worst);
        };
        let (call, registers) = (question.call, question.registers);
        let unknown = call.map_or(Call::Unknown, Call::Matters);
        code.object.channel.check_limit()?;
        let end = question.path[question.depth];
        let Some(Location { function, node, .. }) =
            code.instruction_ending_at(end, |_| true).await?
        else {
            return Ok(unknown);
        };
        let Some(origins) = trace::origins(code, &function, node, registers).await? else {
            return Ok(unknown);
        };
        for &value in &origins.constants {
            let number = call.unwrap_or(SyscallNumber { machine, value });
            match (number.rule(), call) {
                (Rule::Harmless, _) => worst = Call::Harmless(number),
                (Rule::HarmlessIf(_, test), Some(_)) if test.passes(value) => {
                    worst = Call::Harmless(number)
                }
                // The argument is sought along the same path, to pair it with this number.
                (Rule::HarmlessIf(argument, _), None) => questions.push(Question {
                    path: question.path.clone(),
                    depth: 0,
                    registers: 1 << machine.abi().syscall_arguments[usize::from(argument)],
                    call: Some(number),
                }),
                _ => return Ok(Call::Matters(number)),
            }
        }
        (question.depth, question.registers) = (question.depth + 1, origins.parameters);
        if question.registers == 0 {
            continue;
        } else if question.depth < question.path.len() {
            questions.push(question);
            continue;
        } else if question.depth > MAX_DEPTH {
            return Ok(unknown);
        }
        let entry = function.bounds.start;
        if wrappers.iter().all(|known| known.0 != entry) {
            let found = boxed(|| callers::callers(code, entry)).await?;
            wrappers.push((entry, found));
        }
        let Some((_, Some(callers))) = wrappers.iter().find(|known| known.0 == entry) else {
            return Ok(unknown);
        };
        for &caller in callers {
            code.object.channel.spend(100).await;
            let path = [&question.path[..], &[caller]].concat();
            questions.push(Question { path, ..question });
        }
    }
    Ok(Call::Unknown)
}
