//! A crate that takes this one as `std` gets loom's atomics, with no change to its source.

pub use std::*;

pub mod hint {
    pub use loom::hint::spin_loop;
}

pub mod sync {
    pub use std::sync::*;

    pub mod atomic {
        pub use loom::sync::atomic::*;

        pub use crate::pointer::AtomicPtr;
    }
}

mod pointer {
    use std::ops::Deref;
    use std::sync::OnceLock;

    use loom::sync::atomic;

    /// loom's own has no `const` constructor. Use each of these once before any thread is started.
    pub struct AtomicPtr<T>(OnceLock<atomic::AtomicPtr<T>>);

    impl<T> AtomicPtr<T> {
        pub const fn new(initial: *mut T) -> Self {
            assert!(initial.is_null());
            Self(OnceLock::new())
        }
    }

    impl<T> Default for AtomicPtr<T> {
        fn default() -> Self {
            Self(atomic::AtomicPtr::default().into())
        }
    }

    impl<T> Deref for AtomicPtr<T> {
        type Target = atomic::AtomicPtr<T>;

        fn deref(&self) -> &Self::Target {
            self.0.get_or_init(atomic::AtomicPtr::default)
        }
    }
}
