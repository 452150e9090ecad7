//! The integration tests of `rsocket-core`, in one binary.

mod engine;
mod key_dump;
mod key_file;
mod protocol;
mod settings;
