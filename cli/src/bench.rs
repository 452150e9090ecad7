//! `rsocket bench`: gives the benchmarks the library, and prints what they found.

use anyhow::Result;
use rsocket_bench::{Options, PreloadLists};
use rsocket_core::config::settings::Settings;

use crate::library::Library;
use crate::output::{self, complain};

pub fn run(options: &Options) -> Result<()> {
    // With a bad setting the library would turn itself off, and TCP be compared with TCP.
    Settings::from_env()?;
    crate::run::report_unknown_names();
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

    output::print(&findings.text)?;
    for warning in findings.warnings {
        complain(format_args!("warning: {warning}"));
    }
    if cfg!(debug_assertions) {
        complain("warning: this is a debug build; build with --release for figures that count");
    }
    findings.outcome
}
