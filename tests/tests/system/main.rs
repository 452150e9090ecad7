//! The library and the command as a whole: faults, limits, settings, status and installation.

mod deaths;
mod firewall;
mod installed;
mod sequences;
mod settings;
mod soak;
mod stack;
mod status;
