//! `fork`. A ring has one reader and one writer, so every connection falls back to TCP first.

pub mod call;
pub mod handlers;
