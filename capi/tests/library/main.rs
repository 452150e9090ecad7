//! Uses `librsocket.so` as its users do: linked into C programs, and preloaded over librdmacm's.

mod librdmacm_programs;
mod support;
