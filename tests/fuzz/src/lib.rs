//! The bodies of the fuzz targets. They compile on stable, so `cargo test` replays their seeds.

pub mod bench;
pub mod greeting;
pub mod introduction;
pub mod port_names;
pub mod protocol;
pub mod scanner;
mod script;
pub mod settings;
pub mod shared_memory;
mod target;

pub use target::Target;

pub const TARGETS: [Target; 8] = [
    bench::TARGET,
    greeting::TARGET,
    introduction::TARGET,
    port_names::TARGET,
    protocol::TARGET,
    scanner::TARGET,
    settings::TARGET,
    shared_memory::TARGET,
];
