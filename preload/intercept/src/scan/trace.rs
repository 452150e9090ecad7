//! Follows a register backwards through a function, to every value that it can have.

use std::sync::Arc;

use super::Result;
use super::function::{Function, Node, VISIT_COST};
use super::instruction::{Abi, Op, Register, Target, Value};
use super::program::Program;

/// How many calls one trace enters, to see what they return.
const MAX_CALLS: usize = 16;
/// How many times one trace may divide at a join of the control flow.
const MAX_JOINS: usize = 1024;
/// Any indirect jump may lead to any case, so a trace through many would grow as their square.
const MAX_INDIRECT_JUMPS: usize = 8;
const MAX_VISITS: usize = 50_000;
const MAX_CONSTANTS: usize = 32;

/// All that a value can be. A value that cannot be bounded has no `Origins`.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Origins {
    pub constants: Vec<u32>,
    /// The set of registers whose value at the function's entry it can be.
    pub parameters: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Register(Register),
    /// Four bytes, at this offset from the stack at entry.
    Slot(i32),
}

/// The question "what is in `place` just after `node`?"
#[derive(Clone, Copy, PartialEq, Eq)]
struct Query {
    activation: usize,
    node: usize,
    place: Place,
}

/// The function in which the trace began, or a call that it has entered.
struct Activation {
    function: Arc<Function>,
    /// The activation and the node that made the call.
    caller: Option<(usize, usize)>,
}

/// Its methods return `None` when the value cannot be bounded.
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
    program: &mut Program,
    function: &Arc<Function>,
    node: usize,
    registers: u32,
) -> Result<Option<Origins>> {
    let mut trace = Box::new(Trace {
        abi: program.object.machine.abi(),
        activations: vec![Activation {
            function: function.clone(),
            caller: None,
        }],
        pending: Vec::new(),
        joins: Vec::new(),
        origins: Origins::default(),
    });
    let mut places = (0..32)
        .filter(|it| registers & 1 << it != 0)
        .map(Place::Register);
    let mut is_bounded = places.all(|place| trace.ask_before(0, node, place).is_some());
    for _ in 0..MAX_VISITS {
        if !is_bounded {
            break;
        }
        let Some(query) = trace.pending.pop() else {
            return Ok(Some(trace.origins));
        };
        program
            .object
            .channel
            .spend(2 * VISIT_COST + trace.joins.len() as u64)
            .await;
        is_bounded = match trace.returning_call(query) {
            None => trace.visit(query),
            Some(target) => program
                .callee(target)
                .await?
                .and_then(|callee| trace.enter(query, callee)),
        }
        .is_some();
    }
    program.object.channel.check_limit()?;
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
        for node in 0..callee.nodes.len() {
            if callee.jumps_away(node) {
                return None;
            } else if callee.nodes[node].op == Op::Return {
                self.pending.push(Query {
                    activation,
                    node,
                    place: query.place,
                });
            }
        }
        // Without a return it may run on into the next function.
        self.pending
            .last()
            .filter(|it| it.activation == activation)?;
        self.activations.push(Activation {
            function: callee,
            caller: Some((query.activation, query.node)),
        });
        Some(())
    }

    fn visit(
        &mut self,
        Query {
            activation,
            node,
            place,
        }: Query,
    ) -> Option<()> {
        let function = &self.activations[activation].function;
        let op = function.nodes[node].op;
        let values = match place {
            Place::Register(register) if op.written(self.abi) & 1 << register == 0 => None,
            Place::Register(_) => match op {
                Op::Set { value, .. } => Some([Value::Constant(value); 2]),
                Op::Add {
                    from, amount: 0, ..
                } => Some([Value::Register(from); 2]),
                Op::Select { either, .. } => Some(either),
                Op::Load { base, offset, .. } => {
                    let slot = function.slot(node, base, offset)?;
                    return self.ask_before(activation, node, Place::Slot(slot));
                }
                _ => return None,
            },
            Place::Slot(slot) => stored(function, node, slot).map(|value| [value; 2]),
        };
        match values {
            None => self.ask_before(activation, node, place),
            Some([one, other]) if one == other => self.ask_value(activation, node, one),
            Some([one, other]) => self
                .ask_value(activation, node, one)
                .and(self.ask_value(activation, node, other)),
        }
    }

    fn ask_value(&mut self, activation: usize, node: usize, value: Value) -> Option<()> {
        match value {
            Value::Constant(constant) => self.origins.add_constant(constant),
            Value::Register(register) => {
                self.ask_before(activation, node, Place::Register(register))
            }
            Value::Unknown => None,
        }
    }

    /// Asks what is in `place` on each way into `node`.
    fn ask_before(&mut self, mut activation: usize, mut node: usize, place: Place) -> Option<()> {
        loop {
            let Activation { function, caller } = &self.activations[activation];
            let Node {
                is_table_target,
                is_side_entry,
                ..
            } = function.nodes[node];
            let sources = || {
                let jumps = function
                    .indirect_jumps
                    .iter()
                    .take_while(move |_| is_table_target);
                function.predecessors(node).chain(jumps.copied())
            };
            let ways = sources().take(MAX_JOINS + 1).count() + usize::from(node == 0);
            // With no known way in, it handles an exception or is reached from elsewhere.
            let has_unknown_way = ways == 0
                || is_side_entry
                || is_table_target && function.indirect_jumps.len() > MAX_INDIRECT_JUMPS;
            if has_unknown_way || ways > MAX_JOINS || self.joins.len() > MAX_JOINS {
                return None;
            } else if ways > 1 {
                let join = Query {
                    activation,
                    node,
                    place,
                };
                if self.joins.contains(&join) {
                    return Some(());
                }
                self.joins.push(join);
            }
            self.pending.extend(sources().map(|node| Query {
                activation,
                node,
                place,
            }));
            if node > 0 {
                return Some(());
            }
            let Place::Register(register) = place else {
                return None;
            };
            if !function.is_whole || self.abi.parameters & 1 << register == 0 {
                return None;
            }
            let Some(call) = *caller else {
                self.origins.parameters |= 1 << register;
                return Some(());
            };
            (activation, node) = call;
        }
    }
}

/// What this node puts in `slot`, if it may change it.
fn stored(function: &Function, node: usize, slot: i32) -> Option<Value> {
    let is_exposed = slot.saturating_add(4) > function.exposed_from;
    match function.nodes[node].op {
        Op::Store {
            value,
            base,
            offset,
            size,
        } => match function.slot(node, base, offset) {
            Some(start) if start == slot && size >= 4 => Some(value),
            Some(start) => (start < slot.saturating_add(4)
                && slot < start.saturating_add(size.into()))
            .then_some(Value::Unknown),
            None => {
                (is_exposed || function.frame_register(base).is_some()).then_some(Value::Unknown)
            }
        },
        Op::Call(_) | Op::Syscall | Op::LegacySyscall | Op::Expose { .. } => {
            is_exposed.then_some(Value::Unknown)
        }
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
