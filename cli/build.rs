//! Builds the preloaded library for the command to carry, since `cargo install` installs only programs.
//!
//! `CARRIED_LIBRARY` names a built one to carry instead, or none if it is empty. A debug build
//! carries none, and looks beside itself.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCES: [&str; 8] = [
    "Cargo.lock",
    "Cargo.toml",
    "cm/src",
    "preload",
    "providers/src",
    "rsocket/core/src",
    "sys/src",
    "verbs/src",
];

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
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    for source in SOURCES {
        println!(
            "cargo::rerun-if-changed={}",
            workspace.join(source).display()
        );
    }
    // The outer build holds the lock on its own folders.
    let (folder, target) = (out.join("target"), variable("TARGET"));
    let status = Command::new(variable("CARGO"))
        .current_dir(&workspace)
        .args([
            "build",
            "--release",
            "--locked",
            "--package",
            "rsocket-preload",
        ])
        .args(["--target", &target])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "the preloaded library did not build");
    folder.join(target).join("release/librsocket_preload.so")
}
