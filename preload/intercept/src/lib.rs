//! Finds a program's ways to the kernel, and redirects them. It has no socket logic.

pub mod program;
