//! Tests of the scanner, on objects that they compile or assemble.

mod aarch64;
mod compiled;
mod objdump;
mod robustness;
mod support;
mod x86_64;
