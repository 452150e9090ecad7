//! Follows a register backwards through a function, to every value that it can have. This finds the
//! number and the arguments of an inline system call.

use std::sync::Arc;

use super::disassembler::Disassembler;
use super::function::{Function, VISIT_COST};
use super::instruction::{Abi, Op, Register, Target, Value};
use super::source::Result;

/// How many calls one trace enters, to see what they return.
const MAX_CALLS: usize = 16;
/// How many times one trace may divide at a join of the control flow.
const MAX_JOINS: usize = 1024;
/// Any indirect jump may lead to any case, so a trace through many would grow as their square.
const MAX_INDIRECT_JUMPS: usize = 8;
const MAX_VISITS: usize = 50_000;
const MAX_CONSTANTS: usize = 32;

/// Every possible source of a value. A value that cannot be bounded has no `Origins`.
#[derive(Default)]
pub(super) struct Origins {
    pub constants: Vec<u32>,
    /// The set of parameter registers from which the value may come.
    pub parameters: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Register(Register),
    /// Four bytes, at this offset from the stack at entry.
    Slot(i32),
}

/// The question "what is in `place` just after `node`?" [`Trace::ask_before`] reads it as "just before".
#[derive(Clone, Copy, PartialEq, Eq)]
struct Query {
    activation: usize,
    node: usize,
    place: Place,
}

impl Query {
    fn at(self, node: usize) -> Self {
        Self { node, ..self }
    }

    fn about(self, place: Place) -> Self {
        Self { place, ..self }
    }
}

/// The function in which the trace began, or a call that it has entered.
struct Activation {
    function: Arc<Function>,
    /// The activation and the node that made the call.
    caller: Option<(usize, usize)>,
}

/// One trace in progress. Its methods return `None` when the value cannot be bounded.
struct Trace {
    abi: &'static Abi,
    activations: Vec<Activation>,
    pending: Vec<Query>,
    /// The queries that were made at joins. Every loop has a join, so this ends them all.
    joins: Vec<Query>,
    origins: Origins,
}

/// What any of these `registers` can hold just before `node`.
pub(super) async fn origins(
    code: &mut Disassembler,
    function: &Arc<Function>,
    node: usize,
    registers: u32,
) -> Result<Option<Origins>> {
    let mut trace = Box::new(Trace {
        abi: code.object.machine.abi(),
        activations: vec![Activation {
            function: function.clone(),
            caller: None,
        }],
        pending: Vec::new(),
        joins: Vec::new(),
        origins: Origins::default(),
    });
    let mut registers = (0..32).filter(|it| registers & 1 << it != 0);
    let mut is_bounded = registers.all(|register| {
        let query = Query {
            activation: 0,
            node,
            place: Place::Register(register),
        };
        trace.ask_before(query).is_some()
    });
    for _ in 0..MAX_VISITS {
        if !is_bounded {
            break;
        }
        let Some(query) = trace.pending.pop() else {
            return Ok(Some(trace.origins));
        };
        let work = 2 * VISIT_COST + trace.joins.len() as u64;
        code.object.channel.spend(work).await;
        is_bounded = match trace.returning_call(query) {
            None => trace.visit(query).is_some(),
            Some(target) => {
                let callee = code.callee(target).await?;
                callee.and_then(|it| trace.enter(query, it)).is_some()
            }
        };
    }
    code.object.channel.check_limit()?;
    Ok(None)
}

impl Trace {
    /// The function whose result `query` asks for, if it does.
    fn returning_call(&self, query: Query) -> Option<Target> {
        let function = &self.activations[query.activation].function;
        match function.nodes[query.node].op {
            Op::Call(_) if query.place == Place::Register(self.abi.result) => {
                Some(function.call_target(query.node))
            }
            _ => None,
        }
    }

    /// Goes on from each return of `callee`. Unoptimised code passes a number through several.
    fn enter(&mut self, query: Query, callee: Arc<Function>) -> Option<()> {
        let activation = self.activations.len();
        if activation > MAX_CALLS {
            return None;
        }
        let mut inside = query;
        inside.activation = activation;
        for node in 0..callee.nodes.len() {
            if callee.jumps_away(node) {
                return None;
            } else if callee.nodes[node].op == Op::Return {
                self.pending.push(inside.at(node));
            }
        }
        // Without a return the callee may run on into the next function.
        if self.pending.last()?.activation != activation {
            return None;
        }
        self.activations.push(Activation {
            function: callee,
            caller: Some((query.activation, query.node)),
        });
        Some(())
    }

    /// Applies one node backwards: answers the query, or turns it into queries about earlier nodes.
    fn visit(&mut self, query: Query) -> Option<()> {
        let function = &self.activations[query.activation].function;
        let op = function.nodes[query.node].op;
        match (query.place, op) {
            (Place::Slot(slot), _) => match stored(function, query.node, slot) {
                Some(value) => self.ask_value(query, value),
                None => self.ask_before(query),
            },
            (Place::Register(it), _) if op.written(self.abi) & 1 << it == 0 => {
                self.ask_before(query)
            }
            (_, Op::Set { value, .. }) => self.origins.add_constant(value),
            (
                _,
                Op::Add {
                    from, amount: 0, ..
                },
            ) => self.ask_value(query, Value::Register(from)),
            (_, Op::Select { either, .. }) => {
                self.ask_value(query, either[0])?;
                if either[1] == either[0] {
                    return Some(());
                }
                self.ask_value(query, either[1])
            }
            (_, Op::Load { base, offset, .. }) => {
                let slot = function.slot(query.node, base, offset)?;
                self.ask_before(query.about(Place::Slot(slot)))
            }
            _ => None,
        }
    }

    fn ask_value(&mut self, query: Query, value: Value) -> Option<()> {
        match value {
            Value::Constant(constant) => self.origins.add_constant(constant),
            Value::Register(it) => self.ask_before(query.about(Place::Register(it))),
            Value::Unknown => None,
        }
    }

    /// Asks about the query's place on each way into its node.
    fn ask_before(&mut self, mut query: Query) -> Option<()> {
        loop {
            let Activation { function, caller } = &self.activations[query.activation];
            let (node, is_table_target) = (query.node, function.nodes[query.node].is_table_target);
            let jumps = match is_table_target {
                true => &function.indirect_jumps[..],
                false => &[],
            };
            let sources = || function.predecessors(node).chain(jumps.iter().copied());
            let ways = sources().take(MAX_JOINS + 1).count() + usize::from(node == 0);
            // A node with no known way in handles an exception, or is reached from elsewhere.
            let has_unknown_way =
                ways == 0 || function.nodes[node].is_side_entry || jumps.len() > MAX_INDIRECT_JUMPS;
            if has_unknown_way || ways > MAX_JOINS || self.joins.len() > MAX_JOINS {
                return None;
            } else if ways > 1 {
                if self.joins.contains(&query) {
                    return Some(());
                }
                self.joins.push(query);
            }
            self.pending.extend(sources().map(|node| query.at(node)));
            if node > 0 {
                return Some(());
            }
            let Place::Register(register) = query.place else {
                return None;
            };
            if !function.is_whole || self.abi.parameters & 1 << register == 0 {
                return None;
            }
            let Some(call) = *caller else {
                self.origins.parameters |= 1 << register;
                return Some(());
            };
            (query.activation, query.node) = call;
        }
    }
}

/// What this node puts in `slot`, if it may change it.
fn stored(function: &Function, node: usize, slot: i32) -> Option<Value> {
    let unknown_if = |may_change: bool| may_change.then_some(Value::Unknown);
    let end = slot.saturating_add(4);
    let is_exposed = end > function.exposed_from;
    match function.nodes[node].op {
        Op::Store {
            value,
            base,
            offset,
            size,
        } => match function.slot(node, base, offset) {
            Some(start) if start == slot && size >= 4 => Some(value),
            Some(start) => unknown_if(start < end && slot < start.saturating_add(size.into())),
            None => unknown_if(is_exposed || function.frame_register(base).is_some()),
        },
        Op::Call(_) | Op::Syscall | Op::LegacySyscall | Op::Expose { .. } => unknown_if(is_exposed),
        Op::Invalid => Some(Value::Unknown),
        _ => None,
    }
}

impl Origins {
    /// Returns `None` if there are too many.
    pub fn add_constant(&mut self, constant: u32) -> Option<()> {
        if !self.constants.contains(&constant) {
            self.constants.push(constant);
        }
        (self.constants.len() <= MAX_CONSTANTS).then_some(())
    }
}
