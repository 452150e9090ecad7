//! Calls that start another program, which may inherit sockets and epoll sets, and may not be able to
//! load the library.

mod actions;
mod environment;
mod new_program;

pub use actions::FileActions;
pub use environment::{Environment, note_own_name};
pub use new_program::{NewProgram, prepare_sets};
