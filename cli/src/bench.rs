//! `rsocket bench`: gives the benchmarks the library, and prints what they found.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use rsocket::settings::Settings;
use rsocket_bench::{Options, PreloadLists};

use crate::complain;
use crate::library::Library;

pub fn run(options: &Options) -> Result<()> {
    // With a bad setting the library would turn itself off, and TCP be compared with TCP.
    Settings::from_env()?;
    let library = Library::find()?;
    let inherited = Library::inherited_list();
    let preload = PreloadLists {
        with_library: library.added_to(&inherited),
        without_library: library.removed_from(&inherited),
    };
    if options.is_server() {
        return rsocket_bench::serve(options, &preload, &|line| complain(line));
    }
    let findings = rsocket_bench::compare(options, &preload)?;

    let mut stdout = io::stdout();
    let printed = stdout.write_all(findings.text.as_bytes());
    match printed.and_then(|()| stdout.flush()) {
        // The reader has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        other => other.context("cannot write the results")?,
    }
    for warning in findings.warnings {
        complain(format_args!("warning: {warning}"));
    }
    if cfg!(debug_assertions) {
        complain("warning: this is a debug build; build with --release for figures that count");
    }
    findings.outcome
}
