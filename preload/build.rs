//! Compiles the few variadic functions that stable Rust cannot define, and sets how the library is linked.

fn main() {
    const SOURCE: &str = "src/hooks/variadic.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    cc::Build::new()
        .file(SOURCE)
        .flag("-fexceptions")
        .compile("variadic");
    // libc's symbol table points into the library, from before any other constructor runs until exit.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,initfirst,-z,nodelete,-z,now");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,start-stop-visibility=hidden");
}
