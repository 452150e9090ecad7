//! The part of the build script that compiles the preloaded library and finds its inputs. It is a
//! file of its own so that a test can include it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Builds in `folder`, for the target triple if there is one. Returns the library's path.
pub fn build(workspace: &Path, folder: &Path, target: Option<&str>) -> PathBuf {
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .current_dir(workspace)
        .args("build --release --locked --package rsocket-preload".split(' '))
        .args(target.map(|target| format!("--target={target}")))
        .env("CARGO_TARGET_DIR", folder)
        .env("CARGO_BUILD_BUILD_DIR", folder)
        .env("CARGO_BUILD_DEP_INFO_BASEDIR", workspace)
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "the preloaded library did not build");
    let output = folder.join(target.unwrap_or_default());
    output.join("release/librsocket_preload.so")
}

/// The files that `library` was built from: the sources in cargo's dep-info file, the manifests
/// above them, and the lock file. Files generated in `folder` are left out, since they are newer
/// than the build script's start and would make it run every time.
pub fn inputs(workspace: &Path, folder: &Path, library: &Path) -> BTreeSet<PathBuf> {
    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo writes dep-info");
    // The rule is `TARGET: SOURCE...`, with a backslash before each space inside a path.
    let rule = rule.trim_end().replace("\\ ", "\0");
    let sources = rule.split(' ').skip(1);
    let sources = sources.map(|source| workspace.join(source.replace('\0', " ")));
    let mut inputs = BTreeSet::from([workspace.join("Cargo.lock")]);
    for source in sources.filter(|source| !source.starts_with(folder)) {
        let folders = source.ancestors().filter(|up| up.starts_with(workspace));
        let manifests = folders.map(|up| up.join("Cargo.toml"));
        inputs.extend(manifests.filter(|manifest| manifest.is_file()));
        inputs.insert(source);
    }
    inputs
}
