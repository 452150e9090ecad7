//! Output for people: results, error messages, sizes, and safe display of untrusted text.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

/// Writes to standard output. A closed pipe ends the command with SIGPIPE.
/// If that signal is ignored, it is an error.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout();
    let written = stdout.write_all(text.as_ref());
    (written.and_then(|()| stdout.flush())).context("cannot write the results")
}

/// Writes a line to standard error. Unlike `eprintln!`, does not panic when nobody reads it.
pub fn print_error(message: impl Display) {
    let line = format!("rsocket: {message}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Escapes text so that it cannot move a terminal's cursor, start a line or change its direction.
pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '\'' | '"' => text.push(letter),
                _ => text.extend(letter.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Such as `512 B` or `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    let (mut amount, mut unit) = (bytes as f64, "B");
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] {
        if amount >= 1023.95 {
            (amount, unit) = (amount / 1024.0, larger);
        }
    }
    format!("{amount:.*} {unit}", usize::from(unit != "B"))
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_change_unit_before_they_would_round_to_1024() {
        let sizes = [0, 1023, 1024, (1 << 20) - 1, 3 << 29, u64::MAX].map(size);
        let expected = ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "1.5 GiB", "16.0 EiB"];
        assert_eq!(sizes, expected);
    }

    #[test]
    fn only_what_prints_is_left_as_it_is() {
        assert_eq!(escape("it's né"), "it's né");
        let controls = "\x1b[2J\n\u{9b}\u{202e}\\";
        assert_eq!(escape(controls), r"\u{1b}[2J\n\u{9b}\u{202e}\\");
        assert_eq!(escape(b"a\xff"), r"a\xff");
    }
}
