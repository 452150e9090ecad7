//! The library's symbols, its header, and what `capi/install` leaves.

use std::collections::BTreeSet;
use std::fs;

use rsocket_tests::harness::{Job, Scratch};

use crate::support::{Installed, command, library, source};

/// The names of a header's functions, each of which starts a line with its type.
fn declared(header: &str) -> BTreeSet<&str> {
    let lines = header.lines();
    let declarations = lines.filter(|line| line.starts_with(char::is_lowercase));
    let names = declarations.filter_map(|line| line.split_once('(')?.0.rsplit(' ').next());
    names.collect()
}

#[test]
fn it_exports_what_its_header_declares_and_that_has_all_of_librdmacms() {
    let symbols = Job::run(
        command("nm")
            .args(["-D", "-j", "--defined-only"])
            .arg(library()),
    );
    let ours = fs::read_to_string(source("include/rsocket.h")).unwrap();
    let theirs = fs::read_to_string("/usr/include/rdma/rsocket.h").unwrap();
    assert_eq!(
        BTreeSet::from_iter(symbols.output().lines()),
        declared(&ours)
    );
    assert!(declared(&theirs).contains("riowrite"));
    assert!(declared(&theirs).is_subset(&declared(&ours)));
}

#[test]
fn it_has_a_soname_stays_loaded_and_needs_no_rdma_library() {
    let section = Job::run(command("readelf").arg("-d").arg(library())).output();
    assert!(section.contains("[librsocket.so.1]"), "{section}");
    assert!(section.contains("NODELETE"), "{section}");
    assert!(!section.contains("libibverbs") && !section.contains("librdmacm"));
}

/// With both headers in one file, the compiler itself compares the functions' types.
#[test]
fn the_header_agrees_with_librdmacms_in_c_and_cpp() {
    let installed = Installed::new();
    let constants = |compiler| {
        let program = installed.compile(compiler, "tests/c/header.c", "header");
        Job::run(&mut command(program)).output()
    };
    let theirs = constants("cc -DAFTER_LIBRDMACM");
    assert_eq!(constants("cc -std=c99 -pedantic"), theirs);
    assert_eq!(constants("c++ -pedantic"), theirs);
}

#[test]
fn pkg_config_knows_the_version() {
    let version = Installed::new().pkg_config(&["--modversion"]);
    assert_eq!(version.trim(), env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_staged_install_names_its_final_prefix() {
    let (stage, mut install) = (Scratch::create(), command(source("install")));
    let prefix = stage.path().join("final");
    install.env("DESTDIR", stage.path().join("stage"));
    Job::run(install.arg(&prefix).arg(library())).assert_success();
    let file = stage.read(&format!(
        "stage{}/lib/pkgconfig/rsocket.pc",
        prefix.display()
    ));
    assert!(file.starts_with(&format!("prefix={}\n", prefix.display())));
    assert!(!prefix.exists());
}

#[test]
fn installing_says_when_nothing_is_built() {
    let (prefix, mut install) = (Scratch::create(), command(source("install")));
    let run = Job::run(install.arg(prefix.path()).arg(prefix.path().join("absent")));
    assert!(!run.status.success() && run.stderr.contains("cargo build"));
}
