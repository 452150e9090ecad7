//! Providers of the rsocket verbs.
