//! Real programs and their own test suites work under the library, as `docs/compatibility.md` says.

mod cpython;
mod everyday_programs;
mod network_programs;
mod programs;
mod servers;
