//! The build script watches every input of the library that the command carries, so that the
//! carried copy cannot go stale.

#[path = "../../preload_build.rs"]
mod preload_build;

use std::fs;
use std::process::Command;

use crate::install::finish;

/// A miniature workspace. The files that the library is not built from are named `unused`.
const FILES: [(&str, &str); 10] = [
    (
        "Cargo.toml",
        "[workspace]\nresolver = '3'\nmembers = ['preload', 'unused']",
    ),
    (
        "preload/Cargo.toml",
        "package = { name = 'rsocket-preload', edition = '2024' }\n\
         lib.crate-type = ['cdylib']\n\
         dependencies.part.path = '../a part'",
    ),
    (
        "preload/build.rs",
        r#"fn main() {
            println!("cargo::rerun-if-changed=hooks.c");
            std::fs::write(std::env::var("OUT_DIR").unwrap() + "/made.rs", "").unwrap();
        }"#,
    ),
    ("preload/hooks.c", ""),
    (
        "preload/src/lib.rs",
        r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#,
    ),
    (
        "a part/Cargo.toml",
        "package = { name = 'part', edition = '2024' }",
    ),
    ("a part/src/lib.rs", "mod moved;"),
    ("a part/src/moved/mod.rs", ""),
    (
        "unused/Cargo.toml",
        "package = { name = 'unused', edition = '2024' }",
    ),
    ("unused/src/lib.rs", ""),
];

#[test]
fn the_sources_manifests_and_lock_file_are_watched_and_nothing_else() {
    let root = tempfile::tempdir().unwrap();
    let workspace = root.path().canonicalize().unwrap().join("my checkout");
    for (name, text) in FILES {
        let path = workspace.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["generate-lockfile", "--offline"]);
    finish(cargo.current_dir(&workspace)).output();

    let folder = workspace.join("target/inner");
    let library = preload_build::build(&workspace, &folder, None);
    let names = FILES.iter().map(|file| file.0).chain(["Cargo.lock"]);
    let used = names.filter(|name| !name.starts_with("unused"));
    assert_eq!(
        preload_build::inputs(&workspace, &folder, &library),
        used.map(|name| workspace.join(name)).collect()
    );
}
