//! Compiles the C programs that run in the lab, whose hosts are too slow to do that.

use std::env;
use std::path::Path;

/// Tests find the program through `variable`.
fn compile(name: &str, sources: &[&str], variable: &str) {
    let program = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    let mut compiler = cc::Build::new()
        .opt_level(2)
        .warnings(true)
        .get_compiler()
        .to_command();
    compiler.args(["-D_FORTIFY_SOURCE=2", "-pthread"]);
    compiler.args(sources).arg("-o").arg(&program);
    let status = compiler.status().expect("a C compiler");
    assert!(status.success(), "{sources:?} do not compile");
    println!("cargo::rustc-env={variable}={}", program.display());
}

fn main() {
    println!("cargo::rerun-if-changed=c");
    compile("native", &["c/native.c"], "NATIVE_SCENARIOS");
    let peer = [
        "c/peer/main.c",
        "c/peer/connect.c",
        "c/peer/transfer.c",
        "c/peer/process.c",
    ];
    compile("peer", &peer, "PEER_PROGRAM");
}
