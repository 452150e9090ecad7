//! Uses `librsocket.so` as its users do: linked into C programs, and preloaded over librdmacm's.

mod c_programs;
mod librdmacm_programs;
mod packaging;
mod panics;
mod support;

/// Stands in for the library's, which the boundary in `panics` calls.
mod settings {
    pub fn log(_: rsocket_core::config::settings::Level, _: std::fmt::Arguments<'_>) {}
}
