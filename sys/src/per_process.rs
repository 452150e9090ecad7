//! A global that each forked child creates afresh.

use once_cell::race::OnceBox;

use crate::generation::ForkGeneration;

/// A list with one value for each fork generation. A child appends its own, and never touches an
/// ancestor's, whose locks may be held.
pub struct PerProcess<T>(OnceBox<Node<T>>);

struct Node<T> {
    generation: ForkGeneration,
    value: T,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is for statics alone")]
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn get(&self) -> &T {
        let (generation, mut place) = (ForkGeneration::current(), self);
        loop {
            let new_node = || Node {
                generation,
                value: T::default(),
                next: Self::new(),
            };
            let node = place.0.get_or_init(|| Box::new(new_node()));
            if node.generation.is_current() {
                return &node.value;
            }
            place = &node.next;
        }
    }
}
