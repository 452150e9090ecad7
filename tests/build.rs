//! Compiles the peer program beforehand, since the lab's hosts are too slow to.

use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=c/peer");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new("cc")
        .args(["-O2", "-Wall", "-Wextra", "-o"])
        .arg(folder.join("peer"))
        .args(["main", "connect", "transfer", "process"].map(|name| format!("c/peer/{name}.c")))
        .status()
        .expect("a C compiler named cc");
    assert!(status.success(), "c/peer does not compile");
}
