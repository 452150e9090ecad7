//! Asks the scenario programs which scenarios they have, and with which options.
//!
//! A scenario is a small program that prints what it observes. Its options stand beside it: in
//! `#[scenario(...)]` in Rust, and in its entry of `scenarios[]` in C.

use std::path::{Path, PathBuf};

use crate::harness::{Job, Launcher};

#[derive(Clone, Default)]
pub struct Scenario {
    pub program: PathBuf,
    /// The argument that makes the program run this scenario.
    pub argument: String,
    /// The name of its test on one host.
    pub test: String,
    pub is_in_c: bool,
    /// `alone`: the scenario measures something, so no other test may run beside it.
    pub runs_alone: bool,
    /// `long`: only `tests/run --full` runs the scenario.
    pub is_long: bool,
    /// `nic_sample`: the scenario is one of the few that run through a NIC by default.
    pub is_nic_sample: bool,
    /// `not_on_nic = "REASON"`.
    pub not_on_nic: Option<String>,
    /// `native`: the scenario needs nothing that native mode is documented to lack.
    pub runs_in_native_mode: bool,
    /// `c_api`: the same, for the C library.
    pub runs_on_c_api: bool,
}

impl Scenario {
    /// The scenarios of the Rust program, and of every C program.
    pub fn all(rust_program: &Path) -> Vec<Self> {
        let mut scenarios = Self::list(rust_program, false);
        for name in env!("C_PROGRAM_NAMES").split(' ') {
            let program = Path::new(env!("C_PROGRAMS")).join(name);
            scenarios.extend(Self::list(&program, true));
        }
        scenarios
    }

    pub fn list(program: &Path, is_in_c: bool) -> Vec<Self> {
        let listing = Job::run(Launcher::KernelTcp.command(program).arg("--list")).output();
        listing
            .lines()
            .map(|line| Self::parse(program, is_in_c, line))
            .collect()
    }

    /// A line has the test's name, the argument and the options, between tabs.
    fn parse(program: &Path, is_in_c: bool, line: &str) -> Self {
        let [test, argument, options @ ..] = &line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{} lists no scenario in: {line}", program.display());
        };
        let mut scenario = Self {
            program: program.to_owned(),
            argument: argument.to_string(),
            test: test.to_string(),
            is_in_c,
            ..Self::default()
        };
        for option in options {
            match option.split_once('=').unwrap_or((option, "")) {
                ("alone", "") => scenario.runs_alone = true,
                ("long", "") => scenario.is_long = true,
                ("nic_sample", "") => scenario.is_nic_sample = true,
                ("native", "") => scenario.runs_in_native_mode = true,
                ("c_api", "") => scenario.runs_on_c_api = true,
                ("not_on_nic", reason) if !reason.is_empty() => {
                    scenario.not_on_nic = Some(reason.into())
                }
                _ => panic!("{test} has the unknown option `{option}`"),
            }
        }
        scenario
    }
}
