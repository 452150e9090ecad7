//! A fuzz target, and the deep states that an input has taken it to.

use std::cell::RefCell;

pub struct Target {
    pub name: &'static str,
    /// States that its seeds must reach between them, so that a target cannot go shallow unnoticed.
    pub goals: &'static [&'static str],
    pub(crate) body: fn(&[u8]),
}

thread_local! {
    static REACHED: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
}

impl Target {
    /// Panics if an invariant is broken, and otherwise returns the goals that `input` reached.
    pub fn run(&self, input: &[u8]) -> Vec<&'static str> {
        REACHED.take();
        (self.body)(input);
        REACHED.take()
    }
}

pub(crate) fn reach(goal: &'static str) {
    REACHED.with_borrow_mut(|reached| {
        // Comparing the text would fill the fuzzer's dictionary with it.
        if !reached.iter().any(|&known| std::ptr::eq(known, goal)) {
            reached.push(goal);
        }
    });
}

pub(crate) fn reach_if(condition: bool, goal: &'static str) {
    if condition {
        reach(goal);
    }
}
