//! The parameters that tell two cases of one workload apart, and their description in words.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Parameters {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_bytes: Option<usize>,
    pub connections: usize,
    /// Both ends run on the server's core.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub one_core: bool,
}

impl Parameters {
    pub const ONE_CONNECTION: Self = Self {
        message_bytes: None,
        connections: 1,
        one_core: false,
    };

    pub const fn of_size(bytes: usize) -> Self {
        Self::ONE_CONNECTION.with_size(bytes)
    }

    pub const fn with_size(mut self, bytes: usize) -> Self {
        self.message_bytes = Some(bytes);
        self
    }

    pub const fn times(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    pub const fn on_one_core(mut self) -> Self {
        self.one_core = true;
        self
    }

    /// Such as " (64 B)", to end a sentence with. Empty if there is nothing to say.
    pub fn in_brackets(self) -> String {
        match self.to_string() {
            words if words.is_empty() => words,
            words => format!(" ({words})"),
        }
    }

    /// The size of a message, or 1 for a workload that has none.
    pub fn size(self) -> usize {
        self.message_bytes.unwrap_or(1)
    }
}

/// Such as "128 KiB, 4 connections". Empty if there is nothing to say.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.message_bytes.map(size_in_words),
            (self.connections > 1).then(|| format!("{} connections", self.connections)),
            self.one_core.then(|| "one core".to_owned()),
        ];
        f.write_str(&parts.into_iter().flatten().join(", "))
    }
}

pub fn size_in_words(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_named_where_they_say_something() {
        let crowded = Parameters::of_size(1536).times(4).on_one_core();
        assert_eq!(crowded.to_string(), "1536 B, 4 connections, one core");
        assert_eq!(Parameters::of_size(128 << 10).to_string(), "128 KiB");
        assert_eq!(Parameters::ONE_CONNECTION.to_string(), "");
    }
}
