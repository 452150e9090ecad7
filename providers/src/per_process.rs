//! A global that a forked child makes afresh.

use once_cell::race::OnceBox;
use rsocket_verbs::Result;

use crate::Process;

/// A child adds a link of its own. It never touches an ancestor's value, whose locks may be held.
pub struct PerProcess<T>(OnceBox<Link<T>>);

struct Link<T> {
    process: Process,
    value: T,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is for statics alone")]
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn get(&self) -> Result<&T> {
        let (process, mut place) = (Process::current()?, self);
        loop {
            let link = place.0.get_or_init(|| {
                Box::new(Link {
                    process,
                    value: T::default(),
                    next: Self::new(),
                })
            });
            if link.process.is_current() {
                return Ok(&link.value);
            }
            place = &link.next;
        }
    }
}
