//! Compiles the C scenarios that also run in the lab, whose hosts are too slow to do that.

use std::env;
use std::path::Path;

fn main() {
    const SOURCE: &str = "c/native.c";
    let program = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("native");
    let mut compiler = cc::Build::new()
        .opt_level(2)
        .warnings(true)
        .get_compiler()
        .to_command();
    compiler.args(["-D_FORTIFY_SOURCE=2", "-pthread", SOURCE, "-o"]);
    let status = compiler.arg(&program).status().expect("a C compiler");
    assert!(status.success(), "{SOURCE} does not compile");
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rustc-env=NATIVE_SCENARIOS={}", program.display());
}
