//! The connection manager for the rsocket verbs.
