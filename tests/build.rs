//! Compiles the C programs that run in the lab, whose hosts are too slow to do that.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn compile(program: &Path, arguments: &[&str]) {
    let mut compiler = cc::Build::new()
        .opt_level(2)
        .debug(false)
        .warnings(true)
        .get_compiler()
        .to_command();
    compiler.args(["-D_FORTIFY_SOURCE=2", "-pthread"]);
    compiler.args(arguments).arg("-o").arg(program);
    let status = compiler.status().expect("a C compiler");
    assert!(status.success(), "{arguments:?} do not compile");
}

/// Tests find the path through `variable`.
fn output(name: &str, variable: &str) -> PathBuf {
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    println!("cargo::rustc-env={variable}={}", path.display());
    path
}

/// Each file in `c/` that includes `connection.h` becomes a program of the same name, and each
/// in `c/plugins/` a shared object beside them.
fn compile_scenarios(folder: &Path) {
    let mut names = Vec::new();
    fs::create_dir_all(folder).expect("a folder for the programs");
    for entry in fs::read_dir("c").expect("the C sources") {
        let source = entry.expect("a source").path();
        let text = fs::read_to_string(&source).unwrap_or_default();
        if source.extension() == Some("c".as_ref()) && text.contains("#include \"connection.h\"") {
            let name = source.file_stem().expect("a name");
            compile(
                &folder.join(name),
                &[source.to_str().expect("a plain name")],
            );
            names.push(name.display().to_string());
        }
    }
    println!("cargo::rustc-env=C_PROGRAM_NAMES={}", names.join(" "));
    for entry in fs::read_dir("c/plugins").expect("the plug-ins' sources") {
        let source = entry.expect("a source").path();
        let plugin = folder
            .join(source.file_name().expect("a name"))
            .with_extension("so");
        compile(
            &plugin,
            &["-shared", source.to_str().expect("a plain name")],
        );
    }
    let first = ["-shared", "-Wl,-z,initfirst", "c/plugins/wrapper.c"];
    compile(&folder.join("first_wrapper.so"), &first);
}

/// Only the sequence program names this library, so no other links it.
fn compile_worker() {
    let source = "src/bin/sequence/worker.c";
    println!("cargo::rerun-if-changed={source}");
    let mut build = cc::Build::new();
    build.file(source).cargo_metadata(false).compile("worker");
    let folder = env::var("OUT_DIR").expect("cargo sets it");
    println!("cargo::rustc-link-search=native={folder}");
}

fn main() {
    compile_worker();
    println!("cargo::rerun-if-changed=c");
    compile(&output("native", "NATIVE_SCENARIOS"), &["c/native.c"]);
    compile(&output("echo", "ECHO_SERVER"), &["c/echo.c"]);
    compile(
        &output("privileged_ports", "PRIVILEGED_PORTS"),
        &["c/privileged_ports.c"],
    );
    compile(&output("stuck_file", "STUCK_FILE"), &["c/stuck_file.c"]);
    let peer = [
        "c/peer/main.c",
        "c/peer/connect.c",
        "c/peer/transfer.c",
        "c/peer/process.c",
        "c/peer/endings.c",
    ];
    compile(&output("peer", "PEER_PROGRAM"), &peer);
    let planted = ["-shared", "c/planted/short_peek.c"];
    compile(&output("short_peek.so", "PLANTED_FAULT"), &planted);
    compile_scenarios(&output("scenarios", "C_PROGRAMS"));
}
