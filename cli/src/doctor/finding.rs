//! What the checks have found. Each finding is printed as it is made, since a transfer takes time.

use std::fmt::Display;

use anyhow::Result;
use serde_json::{Value, json};

use crate::output;

const PROBLEM: &str = "problem";

struct Finding {
    verdict: &'static str,
    check: &'static str,
    text: String,
    fix: Option<String>,
}

pub struct Findings {
    all: Vec<Finding>,
    prints: bool,
    print_error: Option<anyhow::Error>,
}

impl Findings {
    pub fn new(prints: bool) -> Self {
        Self {
            all: Vec::new(),
            prints,
            print_error: None,
        }
    }

    pub fn ok(&mut self, check: &'static str, text: impl Display) {
        self.add("ok", check, text.to_string(), None);
    }

    /// For what limits acceleration, and may well be as the user wants it.
    pub fn note(&mut self, check: &'static str, text: impl Display, fix: impl Display) {
        self.add("note", check, text.to_string(), Some(fix.to_string()));
    }

    pub fn problem(&mut self, check: &'static str, text: impl Display, fix: impl Display) {
        self.add(PROBLEM, check, text.to_string(), Some(fix.to_string()));
    }

    fn add(
        &mut self,
        verdict: &'static str,
        check: &'static str,
        text: String,
        fix: Option<String>,
    ) {
        if self.prints && self.print_error.is_none() {
            let mut lines = format!("{verdict:8} {check:12} {text}\n");
            for (number, line) in fix.iter().flat_map(|fix| fix.lines()).enumerate() {
                lines += &format!(
                    "{:8} {:>12} {line}\n",
                    "",
                    if number == 0 { "fix:" } else { "" }
                );
            }
            self.print_error = output::print(lines).err();
        }
        self.all.push(Finding {
            verdict,
            check,
            text,
            fix,
        });
    }

    pub fn to_json(&self) -> Value {
        let object = |Finding {
                          verdict,
                          check,
                          text,
                          fix,
                      }: &Finding| {
            json!({ "verdict": verdict, "check": check, "text": text, "fix": fix })
        };
        self.all.iter().map(object).collect()
    }

    /// Fails if the findings could not be printed.
    pub fn problems(&mut self) -> Result<u64> {
        let problems = self.all.iter().filter(|finding| finding.verdict == PROBLEM);
        self.print_error
            .take()
            .map_or(Ok(problems.count() as u64), Err)
    }
}
