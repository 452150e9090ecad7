//! The lines that a test exchanges with `supervisor`, which runs one program for it on any host.
//!
//! The first line in is the program's `NAME=VALUE` settings and then its words, between tabs.
//! Lines out are the program's own output and errors, unless they start as stated here.

/// In: the rest is a line for the program.
pub const INPUT: &str = "input ";

/// In: the rest is the number of a signal for the program and its children.
pub const SIGNAL: &str = "signal ";

/// Out: the signal has been sent.
pub const SIGNALLED: &str = "[signalled]";

/// Out: the program has ended, and the rest is its status as `wait` gives it.
pub const ENDED: &str = "[ended] ";
