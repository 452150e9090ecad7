//! Runs the checks on this checkout, and shows on small trees that each can fail and can pass.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{CRATES, violations};

fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

#[test]
fn the_product_keeps_every_rule() {
    let found = CRATES.map(|folder| violations(checkout(), folder)).concat();
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_pattern_of_the_mutation_test_matches_once() {
    let mutate = Command::new(checkout().join("tests/mutate"))
        .arg("--check")
        .output()
        .unwrap();
    assert!(
        mutate.status.success(),
        "{}",
        String::from_utf8_lossy(&mutate.stderr)
    );
}

/// The violations of a crate at `folder` with these files in its `src`, and an empty root by default.
fn check(folder: &str, files: &[(&str, &str)]) -> String {
    let tree = tempfile::tempdir().unwrap();
    for (name, text) in [("lib.rs", "")].iter().chain(files) {
        let path = tree.path().join(folder).join("src").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    violations(tree.path(), folder).join("\n")
}

/// Checks a crate in which `a.rs` imports `b.rs`, and `b.rs` has `text`.
fn check_reply(text: &str) -> String {
    let a = "use crate::b::B; pub struct A; pub fn f() {}";
    check(
        "cm",
        &[("lib.rs", "mod a; mod b;"), ("a.rs", a), ("b.rs", text)],
    )
}

#[test]
fn a_missing_crate_or_a_syntax_error_is_a_violation() {
    assert_eq!(violations(checkout(), "no-such-crate").len(), 1);
    assert!(check("cm", &[("a.rs", "\nstruct;")]).starts_with("cm/src/a.rs:2: "));
}

#[test]
fn every_way_to_name_a_file_closes_a_cycle() {
    for text in [
        "use crate::a::A;",
        "use super::{a::{self as other, A}};",
        "pub use crate::a::A;",
        "use crate::a::*;",
        "fn g() { use crate::a::f; }",
        "fn g() { crate::a::f() }",
        "fn g(_: Vec<super::a::A>) {}",
        "use crate::a as other; fn g() { other::f() }",
        "use super::*; fn g() { a::f() }",
        "mod inner { use super::super::a::A; }",
        "use crate::a::MadeByAMacro;",
        "fn g() { assert!(matches!(x, crate::a::A)); }",
        "items! { use crate::{a::A, b::B}; }",
        "macro_rules! m { () => { $crate::a::f() }; }",
        "macro_rules! m { ($name:ident) => { crate::a::$name() }; }",
        "#[cfg(not(test))] use crate::a::A;",
        "#[cfg(any(test, unix))] use crate::a::A;",
    ] {
        assert!(
            check_reply(text).starts_with("import cycle of 2 files"),
            "{text}"
        );
    }
}

#[test]
fn tests_comments_and_other_crates_close_no_cycle() {
    for text in [
        "pub struct B;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(all(test, unix))] use crate::a::A;",
        "impl B { #[cfg(test)] fn g() { crate::a::f() } }",
        "#![cfg(test)] use crate::a::A;",
        "/// See [`crate::a::A`].\nconst NAME: &str = \"crate::a::A\";",
        "use other::a; fn g() { a::f() }",
        "pub(in crate::a) struct B;",
        "macro_rules! m { ($a:ident) => { $a::f() }; }",
    ] {
        assert_eq!(check_reply(text), "", "{text}");
    }
}

#[test]
fn the_files_of_a_test_module_are_left_out() {
    let with = |root| {
        check(
            "cm",
            &[
                ("lib.rs", root),
                ("t/mod.rs", "use x::X;"),
                ("t/x.rs", "use super::T;"),
            ],
        )
    };
    assert_eq!(with("#[cfg(test)] mod t;"), "");
    assert!(with("mod t;").starts_with("import cycle"));
}

#[test]
fn the_shortest_cycle_comes_first_with_its_files_and_lines() {
    let files = [
        ("a.rs", "use crate::b::B;"),
        ("b.rs", "use crate::c::C;"),
        ("c.rs", "use crate::a::A;\nuse crate::b::B;"),
    ];
    let expected = "import cycle of 2 files:
    cm/src/b.rs:1: `crate::c::C` leads to cm/src/c.rs
    cm/src/c.rs:2: `crate::b::B` leads to cm/src/b.rs
import cycle of 3 files:";
    assert!(check("cm", &files).starts_with(expected));
}

#[test]
fn a_re_export_is_followed_to_the_defining_file() {
    for re_exports in ["pub use x::X; pub use y::Y;", "pub use x::*; pub use y::*;"] {
        let x = ("m/x.rs", "use crate::a::A; pub struct X;");
        let with = |a| {
            check(
                "cm",
                &[
                    ("a.rs", a),
                    ("m/mod.rs", re_exports),
                    x,
                    ("m/y.rs", "pub struct Y;"),
                ],
            )
        };
        assert!(with("use crate::m::X;").contains("`crate::m::X` leads to cm/src/m/x.rs"));
        assert_eq!(with("use crate::m::Y;"), "");
    }
}

#[test]
fn a_parent_may_declare_what_imports_it_but_not_re_export_that() {
    let y = ("m/y.rs", "pub struct Y;");
    let with = |parent, x| check("cm", &[("m/mod.rs", parent), ("m/x.rs", x), y]);
    assert_eq!(with("mod x; struct M;", "use super::M;"), "");
    assert_ne!(with("mod x; struct M; pub use x::X;", "use super::M;"), "");
    assert_eq!(with("pub use x::X; pub use y::Y;", "use super::y::Y;"), "");
    assert_ne!(with("pub use x::X; pub use y::Y;", "use super::Y;"), "");
}

#[test]
fn an_exported_macro_belongs_to_the_file_that_defines_it() {
    let root = ("lib.rs", "pub use a::A;");
    let with = |b| check("cm", &[root, ("a.rs", "crate::m!();"), ("b.rs", b)]);
    assert_eq!(with("#[macro_export] macro_rules! m { () => {}; }"), "");
    assert_ne!(
        with("use crate::a::A; #[macro_export] macro_rules! m { () => {}; }"),
        ""
    );
}

#[test]
fn a_layer_imports_only_from_earlier_ones() {
    for (folder, early, late) in [
        ("rsocket/core", "config", "engine"),
        ("preload", "fd", "hooks"),
    ] {
        let import = |from: &str, to: &str| {
            let (user, text) = (format!("{from}.rs"), format!("use crate::{to}::X;"));
            check(folder, &[(&user, &text), (&format!("{to}.rs"), "")])
        };
        assert_eq!(import(late, early), "");
        assert!(import(early, late).ends_with(&format!("`{early}` comes before `{late}`")));
        assert!(check(folder, &[("extra.rs", "")]).contains("`extra` is missing"));
    }
}

#[test]
fn a_type_has_methods_in_six_files_and_no_more() {
    let home = "pub struct X; impl X {} pub type Alias = Handle<X>;
        pub struct Handle<T>(T); impl<T> Deref for Handle<T> {} pub struct List<T>(T);";
    let with = |seventh: &str| {
        let seventh = format!("use crate::x::{{Alias, Handle, List}}; {seventh}");
        let mut files = vec![("x.rs", home), ("g.rs", &seventh)];
        files.extend(
            ["a.rs", "b.rs", "c.rs", "d.rs", "e.rs"]
                .map(|name| (name, "use crate::x::X; impl X {}")),
        );
        check("cm", &files)
    };
    for seventh in [
        "impl crate::x::X {}",
        "use crate::x::X as Y; impl Drop for Y {}",
        "impl Read for &crate::x::X {}",
        "impl Handle<crate::x::X> {}",
        "impl Read for Arc<crate::x::X> {}",
        "impl Alias {}",
        "items! { impl crate::x::X {} }",
    ] {
        assert!(
            with(seventh).starts_with("`X` has methods in 7 files"),
            "{seventh}"
        );
    }
    for other in [
        "struct X; impl X {}",
        "impl<T> Handle<T> {}",
        "impl List<crate::x::X> {}",
        "#[cfg(test)] impl crate::x::X {}",
    ] {
        assert_eq!(with(other), "", "{other}");
    }
}

#[test]
fn nothing_is_hidden_from_the_documentation() {
    for text in [
        "#[doc(hidden)] pub mod a {}",
        "#![doc(hidden)]",
        "#[doc(hidden)] pub use other::A;",
        "#[cfg_attr(unix, doc(hidden))] pub struct A;",
        "impl A { #[doc(hidden)] pub fn f() {} }",
        "macro_rules! m { () => { #[doc(hidden)] pub fn f() {} }; }",
    ] {
        assert_eq!(
            check("cm", &[("a.rs", text)]),
            "cm/src/a.rs:1: `#[doc(hidden)]`",
            "{text}"
        );
    }
    assert_eq!(
        check(
            "cm",
            &[("a.rs", "#[doc(alias = \"hidden\")] pub struct A;")]
        ),
        ""
    );
}

#[test]
fn the_protocol_names_no_io_clock_or_lock() {
    let with = |file, text| check("rsocket/core", &[("protocol/mod.rs", ""), (file, text)]);
    for text in [
        "use std::fs::File;",
        "use std::io; fn f() { io::stdout(); }",
        "use std::sync::{Arc, Mutex};",
        "use std::time::*;",
        "fn f() { std::time::Instant::now(); }",
        "fn f() { assert!(rustix::io::read(fd, bytes).is_ok()); }",
        "fn f() { eprintln!(); }",
    ] {
        assert!(
            with("protocol/a.rs", text).contains("is I/O, a clock or a lock"),
            "{text}"
        );
        assert_eq!(with("engine.rs", text), "", "{text}");
    }
    let values =
        "use std::io::{self, IoSlice}; use std::time::Duration; fn f() -> io::Result<()> {}";
    assert_eq!(with("protocol/a.rs", values), "");
}
