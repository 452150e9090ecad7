//! Checks the structure of the product's source: import cycles, the order of layers, types that are
//! spread over many files, hidden items, and I/O in the protocol.
//!
//! The source is only parsed, so the product need not compile. `cargo test -p rsocket-structure`
//! checks this checkout, and `cargo run -p rsocket-structure -- TREE [CRATE...]` any other.

mod checks;
mod resolve;
mod source;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::process::ExitCode;

use crate::source::Crate;

/// The folder of each crate of the product.
const CRATES: [&str; 11] = [
    "sys",
    "verbs",
    "providers",
    "cm",
    "rsocket/core",
    "rsocket",
    "preload",
    "preload/intercept",
    "capi",
    "bench",
    "cli",
];

/// A crate's top-level modules, each of which may import only from those before it.
fn layers(folder: &str) -> Option<&'static [&'static str]> {
    match folder {
        "rsocket/core" => Some(&["protocol", "config", "engine"]),
        "preload" => Some(&[
            "sys",
            "runtime",
            "fd",
            "stats",
            "budget",
            "connection",
            "share",
            "eligibility",
            "registration",
            "registry",
            "socket",
            "epoll",
            "poll",
            "lifecycle",
            "hooks",
            "startup",
        ]),
        _ => None,
    }
}

/// Describes each violation in the crate at `folder` of `tree`.
fn violations(tree: &Path, folder: &str) -> Vec<String> {
    let krate = match Crate::read(tree, folder) {
        Ok(krate) => krate,
        Err(error) => return vec![error],
    };
    let mut found = checks::import_cycles(&krate);
    if let Some(layers) = layers(folder) {
        found.extend(checks::backward_imports(&krate, layers));
    }
    found.extend(checks::scattered_types(&krate));
    found.extend(checks::hidden_items(&krate));
    if folder == "rsocket/core" {
        found.extend(checks::side_effects(&krate, "protocol"));
    }
    found
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((tree, chosen)) = arguments.split_first() else {
        eprintln!("usage: rsocket-structure TREE [CRATE...], where a CRATE is one of {CRATES:?}");
        return ExitCode::from(2);
    };
    let folders = match chosen {
        [] => CRATES.to_vec(),
        _ => chosen
            .iter()
            .map(|name| name.trim_end_matches('/'))
            .collect(),
    };
    let mut status = ExitCode::SUCCESS;
    for folder in folders {
        let found = violations(Path::new(tree), folder);
        for violation in &found {
            println!("{violation}");
            status = ExitCode::FAILURE;
        }
        println!("{folder}: {} violations", found.len());
    }
    status
}
