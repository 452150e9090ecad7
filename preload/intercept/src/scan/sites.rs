//! Finds each system call instruction, and works out which calls it can make.

use super::calls::{Number, Rule};
use super::confirm::Judge;
use super::instruction::{Machine, Op};
use super::object::Object;
use super::program::{Location, Program};
use super::search::Chunk;
use super::task::{Channel, boxed};
use super::{Call, Result, Site, aarch64, callers, trace, x86};

/// Through how many wrappers a number or an argument is followed.
const MAX_DEPTH: usize = 6;
/// How many callers are examined for one site.
const MAX_QUESTIONS: usize = 2048;

pub(super) fn report_all(
    channel: Channel,
    load_bias: u64,
    reports_harmless: bool,
) -> impl Future<Output = Result<()>> {
    let mut program = Box::new(Program::new(Object::new(channel, load_bias)));
    async move {
        program.object.read_headers().await?;
        let mut wrappers = Wrappers::default();
        let mut judge = Judge::default();
        let mut chunk = Chunk::default();
        while chunk.advance(&mut program.object, true).await? {
            program.object.channel.allow_for(chunk.len());
            while let Some((address, end)) = next_candidate(&mut chunk, &mut program.object).await {
                program.object.channel.check_limit()?;
                let location = program.instruction_ending_at(end, Op::is_syscall).await?;
                let Some(location) =
                    location.filter(|it| judge.is_site(it, program.object.machine))
                else {
                    continue;
                };
                let call = match location.op() {
                    Op::Syscall => boxed(|| worst_call(&mut program, &mut wrappers, end)).await?,
                    _ => Call::Unknown,
                };
                let site = Site { address, call };
                if reports_harmless || site.matters() {
                    program.object.channel.report(site).await;
                }
            }
        }
        Ok(())
    }
}

/// The start and end of the next bytes that look like a system call instruction.
async fn next_candidate(chunk: &mut Chunk, object: &mut Object) -> Option<(u64, u64)> {
    if object.machine == Machine::X86_64 {
        let (address, _) = chunk
            .next_match(object, |_, first, second| x86::is_candidate(first, second))
            .await?;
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
    call: Option<Number>,
}

/// The callers of each wrapper that has been searched for, since a search reads the whole object.
#[derive(Default)]
struct Wrappers(Vec<(u64, Option<Vec<u64>>)>);

impl Wrappers {
    async fn callers(&mut self, program: &mut Program, entry: u64) -> Result<Option<&[u64]>> {
        let index = self
            .0
            .iter()
            .position(|known| known.0 == entry)
            .unwrap_or(self.0.len());
        if index == self.0.len() {
            let found = boxed(|| callers::callers(program, entry)).await?;
            self.0.push((entry, found));
        }
        Ok(self.0[index].1.as_deref())
    }
}

/// The worst call that the site that ends at `end` can make.
async fn worst_call(program: &mut Program, wrappers: &mut Wrappers, end: u64) -> Result<Call> {
    let machine = program.object.machine;
    let registers = 1 << machine.abi().syscall_number;
    let mut questions = vec![Question {
        path: vec![end],
        depth: 0,
        registers,
        call: None,
    }];
    let mut worst = Call::Unused;
    for _ in 0..MAX_QUESTIONS {
        let Some(Question {
            path,
            depth,
            registers,
            call,
        }) = questions.pop()
        else {
            return Ok(worst);
        };
        let unknown = call.map_or(Call::Unknown, Call::Matters);
        program.object.channel.check_limit()?;
        let Some(Location { function, node, .. }) =
            program.instruction_ending_at(path[depth], |_| true).await?
        else {
            return Ok(unknown);
        };
        let Some(origins) = trace::origins(program, &function, node, registers).await? else {
            return Ok(unknown);
        };
        for &constant in &origins.constants {
            let number = call.unwrap_or(Number::new(machine, constant));
            match (number.rule(), call) {
                (Rule::Harmless, _) => worst = Call::Harmless(number),
                (Rule::HarmlessIf(_, test), Some(_)) if test.passes(constant) => {
                    worst = Call::Harmless(number)
                }
                // The argument is sought along the same path, to pair it with this number.
                (Rule::HarmlessIf(argument, _), None) => questions.push(Question {
                    path: path.clone(),
                    depth: 0,
                    registers: 1 << machine.abi().syscall_arguments[usize::from(argument)],
                    call: Some(number),
                }),
                _ => return Ok(Call::Matters(number)),
            }
        }
        let (depth, registers) = (depth + 1, origins.parameters);
        if registers == 0 {
            continue;
        } else if depth < path.len() {
            questions.push(Question {
                path,
                depth,
                registers,
                call,
            });
            continue;
        } else if depth > MAX_DEPTH {
            return Ok(unknown);
        }
        let Some(callers) = wrappers.callers(program, function.bounds.start).await? else {
            return Ok(unknown);
        };
        for &caller in callers {
            program.object.channel.spend(100).await;
            questions.push(Question {
                path: [&path[..], &[caller]].concat(),
                depth,
                registers,
                call,
            });
        }
    }
    Ok(Call::Unknown)
}
