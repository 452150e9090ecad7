//! Builds the preloaded library for the command to carry, since `cargo install` installs only programs.
//!
//! `CARRIED_LIBRARY` names a built one to carry instead, or none if it is empty. A debug build
//! carries none, and looks beside itself.

mod preload_build;

use std::path::{Path, PathBuf};
use std::{env, fs};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo has not set {name}"))
}

fn main() {
    println!("cargo::rerun-if-env-changed=CARRIED_LIBRARY");
    let out = PathBuf::from(variable("OUT_DIR"));
    let library = match env::var_os("CARRIED_LIBRARY") {
        Some(path) if path.is_empty() => None,
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            Some(path.into())
        }
        None => (variable("PROFILE") == "release").then(|| build(&out)),
    };
    let read = |path: PathBuf| {
        fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
    };
    let bytes = library.map(read).unwrap_or_default();
    fs::write(out.join("carried.so"), bytes).expect("cargo's output folder is writable");
}

fn build(out: &Path) -> PathBuf {
    let package = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let workspace = package.parent().expect("the package is in a workspace");
    // The outer build holds the lock on its own folders.
    let folder = out.join("target");
    let library = preload_build::build(workspace, &folder, Some(&variable("TARGET")));
    for input in preload_build::inputs(workspace, &folder, &library) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    library
}
