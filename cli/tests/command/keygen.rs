//! `rsocket keygen` makes private, valid keys, and never replaces a file.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rsocket_core::config::key_file;

use crate::install::{Install, finish};

#[test]
fn each_key_is_new_private_and_sound() {
    let install = Install::new();
    let keys = ["one", "two"].map(|name| {
        let path = install.path(name);
        assert_eq!(finish(install.rsocket(&["keygen"]).arg(&path)).output(), "");
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        key_file::load(&path).unwrap().sign(&[])
    });
    assert_ne!(keys[0], keys[1]);
    let printed = finish(&mut install.rsocket(&["keygen", "-"]));
    assert_eq!(printed.output().len(), 65);
    assert!(key_file::parse(printed.output().as_bytes()).is_ok());
}

#[test]
fn a_file_is_never_replaced_and_a_failure_names_it() {
    let install = Install::new();
    let path = install.path("key");
    fs::write(&path, "old").unwrap();
    finish(install.rsocket(&["keygen"]).arg(&path)).assert_failed(1, "key exists");
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    finish(&mut install.rsocket(&["keygen", "/absent/key"]))
        .assert_failed(1, "/absent/key: No such file");
}
