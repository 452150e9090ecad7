//! The rsocket command.
