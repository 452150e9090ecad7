//! The control-flow graph of one function of the scanned object, and the passes that build it.

mod decode;
mod entries;
mod frame;
mod graph;

pub(super) use graph::{DECODE_COST, Function, MAX_SIZE, Node, VISIT_COST};
