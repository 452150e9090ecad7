//! Has the C compiler check our structures and constants against the kernel's header.

use std::io::Write;
use std::process::{Command, Stdio};

use super::abi::{CONSTANTS, LAYOUTS};

pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// The compiler's complaints, if it has any.
fn compile(claims: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_user_cm.h>\n");
    for claim in claims {
        source += &format!("_Static_assert({claim}, {claim:?});\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs cc");
    let mut input = compiler.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    let output = compiler.wait_with_output().unwrap();
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

#[test]
fn structures_and_constants_match_the_kernels_header() {
    let mut claims = Vec::new();
    for (name, value) in CONSTANTS {
        claims.push(format!("({name}) == {value}"));
    }
    for Layout { name, size, fields } in LAYOUTS {
        claims.push(format!("sizeof(struct {name}) == {size}"));
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    compile(&claims).unwrap_or_else(|complaints| panic!("{complaints}"));

    let wrong = "sizeof(struct rdma_ucm_listen) == 1";
    assert!(compile(&[wrong.into()]).unwrap_err().contains(wrong));
}
