//! The `shm` provider's sender and receiver, compiled over loom's atomics.

pub mod arena;
#[path = "../../../../providers/src/shm/inbox.rs"]
pub mod inbox;
#[path = "../../../../providers/src/shm/receiver.rs"]
pub mod receiver;
#[path = "../../../../providers/src/shm/sender.rs"]
pub mod sender;

pub mod domain {
    use std::sync::Arc;

    use super::arena::{Arena, Extent};

    pub struct Domain {
        pub arena: Arena,
    }

    impl Domain {
        pub fn next_generation(&self) -> u32 {
            1
        }
    }

    pub struct Block {
        pub domain: Arc<Domain>,
        pub extent: Extent,
    }

    impl Block {
        pub fn new(domain: &Arc<Domain>, _len: usize) -> rsocket_verbs::Result<Self> {
            Ok(Self {
                domain: Arc::clone(domain),
                extent: Extent::default(),
            })
        }
    }
}

pub mod channel {
    use std::cell::Cell;

    thread_local! {
        /// All of a model's threads share one real one.
        pub static RINGS: Cell<u32> = const { Cell::new(0) };
    }

    pub fn ring(_doorbell: &rsocket_verbs::Descriptor) {
        RINGS.set(RINGS.get() + 1);
    }
}

/// No model sends bytes this way: they are words of its own, which loom can see.
mod large_write {
    pub const MIN_BYTES: usize = 1 << 20;

    #[derive(Default)]
    pub struct LargeWriter {}

    impl LargeWriter {
        pub fn write(&mut self, _to: rsocket_verbs::Window<'_>, _bytes: &[u8]) -> Option<()> {
            None
        }
    }
}
