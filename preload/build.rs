//! Compiles the few variadic functions that stable Rust cannot define.

fn main() {
    const SOURCE: &str = "src/hooks/variadic.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    cc::Build::new()
        .file(SOURCE)
        .flag("-fexceptions")
        .compile("variadic");
}
