//! Declares C structures and constants so that a test can compare each with the system's headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// Defines the items, and in tests a function `facts` whose result goes to [`check`].
///
/// The leading attribute goes on every structure. A field has its C name unless it gives another,
/// and is not checked if that starts with `_`. A structure that ends in `..` is only the start of
/// the C one.
#[macro_export]
macro_rules! c_layout {
    (
        #![$shared:meta]
        $(const $constant:ident: $kind:ty = $value:expr => $c_constant:literal;)*
        $(
            $(#[$attribute:meta])*
            struct $name:ident => $c_name:literal {
                $($field:ident: $type:ty $(=> $c_field:literal)?),* $(,)?
            } $(.. $rest:literal)?
        )*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            $(#[$attribute])*
            #[$shared]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        /// C expressions, each with the value that it must have.
        #[cfg(test)]
        pub fn facts() -> Vec<(String, u64)> {
            let mut facts = vec![$(($c_constant.to_owned(), $constant as u64)),*];
            $(
                let is_whole = <[&str]>::is_empty(&[$($rest)?]);
                if is_whole {
                    facts.push((format!("sizeof(struct {})", $c_name), size_of::<$name>() as u64));
                }
                $(
                    let field = [$($c_field,)? stringify!($field)][0].trim_start_matches("r#");
                    if !field.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field) as u64;
                        facts.push((format!("offsetof(struct {}, {field})", $c_name), offset));
                        let size = format!("sizeof(((struct {} *)0)->{field})", $c_name);
                        facts.push((size, size_of::<$type>() as u64));
                    }
                )*
            )*
            facts
        }
    };
}

/// For tests: has `cc` assert that each C expression has its value. The error is the compiler's.
pub fn check(headers: &[&str], facts: &[(String, u64)]) -> Result<(), String> {
    let mut source = String::new();
    for header in [&["stddef.h", "netinet/in.h", "sys/ioctl.h"], headers].concat() {
        source += &format!("#include <{header}>\n");
    }
    for (expression, value) in facts {
        let claim = format!("({expression}) == {value}");
        source += &format!("_Static_assert({claim}, {claim:?});\n");
    }
    let compile = || {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-x", "c", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        if let Some(mut input) = compiler.stdin.take() {
            input.write_all(source.as_bytes())?;
        }
        compiler.wait_with_output()
    };
    let output = compile().map_err(|error| format!("cannot run cc: {error}"))?;
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

#[test]
fn a_wrong_layout_is_noticed() {
    let size = |bytes| check(&[], &[("sizeof(struct in_addr)".to_owned(), bytes)]);
    assert_eq!(size(4), Ok(()));
    let error = size(5).unwrap_err();
    assert!(error.contains("(sizeof(struct in_addr)) == 5"));
}
