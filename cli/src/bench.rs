//! `rsocket bench`: gives `rsocket_bench` the preloaded library, and prints its results.

use anyhow::Result;
use rsocket_bench::{Options, PreloadLists};
use rsocket_core::config::settings::Settings;

use crate::library::{self, Library};
use crate::output::{self, print_error};

pub fn run(options: &Options) -> Result<()> {
    // With a bad setting the library would turn itself off, and TCP be compared with TCP.
    Settings::from_env()?;
    crate::settings::report_unknown_names();
    let library = Library::find()?;
    let preload = PreloadLists {
        with_library: library.preload_list(),
        without_library: library::preload_list_without_library(),
    };
    if options.server {
        return rsocket_bench::serve(options, &preload, &|line| print_error(line));
    }
    rsocket_bench::compare(options, &preload, show)
}

fn show(results: &str, warnings: &[String]) -> Result<()> {
    output::print(results)?;
    for warning in warnings {
        print_error(format_args!("warning: {warning}"));
    }
    if cfg!(debug_assertions) {
        print_error("warning: this is a debug build; build with --release for figures that count");
    }
    Ok(())
}
