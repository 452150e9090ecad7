//! The results of the doctor's checks. Each is printed at once, since a test transfer takes time.

use std::fmt::Display;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::output;

const PROBLEM: &str = "problem";

#[derive(Default)]
pub struct Findings {
    all: Vec<Value>,
    pub is_json: bool,
    print_error: Option<anyhow::Error>,
}

impl Findings {
    pub fn ok(&mut self, check: &str, text: impl Display) {
        self.add("ok", check, text, None);
    }

    /// Records something that limits acceleration, and may well be as the user wants it.
    pub fn note(&mut self, check: &str, text: impl Display, fix: impl Display) {
        self.add("note", check, text, Some(fix.to_string()));
    }

    pub fn problem(&mut self, check: &str, text: impl Display, fix: impl Display) {
        self.add(PROBLEM, check, text, Some(fix.to_string()));
    }

    fn add(&mut self, verdict: &str, check: &str, text: impl Display, fix: Option<String>) {
        if !self.is_json && self.print_error.is_none() {
            let mut lines = format!("{verdict:8} {check:12} {text}\n");
            for (number, line) in fix.iter().flat_map(|fix| fix.lines()).enumerate() {
                let label = if number == 0 { "fix:" } else { "" };
                lines += &format!("{label:>21} {line}\n");
            }
            self.print_error = output::print(lines).err();
        }
        let text = text.to_string();
        let finding = json!({ "verdict": verdict, "check": check, "text": text, "fix": fix });
        self.all.push(finding);
    }

    /// Prints the JSON, if that was asked for. Fails if there was a problem, or printing failed.
    pub fn finish(self) -> Result<()> {
        if self.is_json {
            let report = json!({ "format_version": 1, "findings": self.all });
            output::print(format!("{report:#}\n"))?;
        }
        self.print_error.map_or(Ok(()), Err)?;
        let problems = self.all.iter().filter(|it| it["verdict"] == PROBLEM);
        match problems.count() as u64 {
            0 => Ok(()),
            problems => bail!("found {}", output::plural(problems, "problem")),
        }
    }
}
