//! Uses `librsocket.so` as its users do: linked into C programs, and preloaded over librdmacm's.

mod c_programs;
mod librdmacm_programs;
mod packaging;
mod support;
