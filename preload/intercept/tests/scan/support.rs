//! Builds small objects, and scans them.

use std::fs;
use std::path::Path;
use std::process::Command;

use rsocket_intercept::scan::{Progress, Scan, ScanError, Site, Source};

pub const NONE: [&str; 0] = [];
pub const UNKNOWN: [&str; 1] = ["an unknown call"];

/// Runs a tool in `folder`, and returns what it printed.
pub fn run(folder: &Path, command: &str) -> String {
    let mut tool = Command::new("timeout");
    tool.arg("120")
        .args(command.split_whitespace())
        .current_dir(folder);
    let output = tool.output().unwrap();
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Writes `source` to a file of this name, runs the commands, and returns the file `out`.
pub fn build(name: &str, source: &str, commands: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), source).unwrap();
    for command in commands {
        run(folder.path(), command);
    }
    fs::read(folder.path().join("out")).unwrap()
}

pub fn compile(source: &str, options: &str) -> Vec<u8> {
    build("in.c", source, &[&format!("gcc -s -o out in.c {options}")])
}

/// Makes a shared object. `function NAME` to `done` gives code an entry in the unwind tables.
pub fn assemble(machine: &str, source: &str) -> Vec<u8> {
    let macros =
        ".macro function name\n\\name: .cfi_startproc\n.endm\n.macro done\n.cfi_endproc\n.endm";
    let source = format!("{macros}\n{source}\n");
    let assembler = format!("{machine}-linux-gnu-as in.s -o in.o");
    let linker = format!("{machine}-linux-gnu-ld -s -shared --eh-frame-hdr -z relro in.o -o out");
    build("in.s", &source, &[&assembler, &linker])
}

pub fn finish(mut scan: Scan, file: &dyn Source) -> Result<Vec<Site>, ScanError> {
    let mut sites = Vec::new();
    loop {
        match scan.step(file)? {
            Progress::More => {}
            Progress::Found(site) => sites.push(site),
            Progress::Clean => return Ok(sites),
        }
    }
}

pub fn names(sites: &[Site]) -> Vec<String> {
    let name = |site: &Site| site.to_string().split(" at ").next().unwrap().to_owned();
    sites.iter().map(name).collect()
}

/// The calls that matter.
pub fn found(object: &[u8]) -> Vec<String> {
    names(&finish(Scan::default(), &object).unwrap())
}

/// The harmless calls of an object in which none matters.
#[track_caller]
pub fn excused(object: &[u8]) -> Vec<String> {
    assert_eq!(found(object), NONE);
    names(&finish(Scan::with_harmless_sites(), &object).unwrap())
}
