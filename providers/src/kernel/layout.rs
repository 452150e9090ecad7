//! Declares C structures and constants so that a test can compare each with the system's headers.

/// A field has its C name unless it gives another, and is not checked if that starts with `_`.
/// A structure that ends in `..` is only the start of the C one.
macro_rules! c_layout {
    (
        $(const $constant:ident: $kind:ty = $value:expr => $c_constant:literal;)*
        $(
            $(#[$attribute:meta])*
            struct $name:ident => $c_name:literal {
                $($field:ident: $type:ty $(=> $c_field:literal)?,)*
            } $(.. $rest:literal)?
        )*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            $(#[$attribute])*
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
                    let field = [$($c_field,)? stringify!($field)][0];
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

pub(crate) use c_layout;

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use rsocket_verbs::{Access, Segment};

    use crate::{ibverbs, kernel, rxe, uverbs};

    /// Compiles and runs a program that prints each expression, and returns those that differ.
    fn differences(headers: &[&str], facts: &[(String, u64)]) -> Vec<String> {
        let mut source = String::new();
        for header in ["stddef.h", "stdio.h", "netinet/in.h", "sys/ioctl.h"]
            .iter()
            .chain(headers)
        {
            source += &format!("#include <{header}>\n");
        }
        source += "int main(void) {\n";
        for (expression, _) in facts {
            source += &format!("printf(\"%llu\\n\", (unsigned long long)({expression}));\n");
        }
        source += "}\n";

        let folder = tempfile::tempdir().unwrap();
        let (file, program) = (folder.path().join("facts.c"), folder.path().join("facts"));
        std::fs::write(&file, source).unwrap();
        let compiled = Command::new("cc")
            .arg(file)
            .arg("-o")
            .arg(&program)
            .output();
        let compiled = compiled.expect("this test needs a C compiler");
        let complaints = String::from_utf8_lossy(&compiled.stderr);
        assert!(
            compiled.status.success(),
            "is libibverbs-dev installed?\n{complaints}"
        );

        let printed = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();
        assert_eq!(printed.lines().count(), facts.len());
        let pairs = facts.iter().zip(printed.lines());
        pairs
            .filter(|((_, ours), theirs)| ours.to_string() != *theirs)
            .map(|((what, ours), theirs)| format!("{what} is {theirs}, not {ours}"))
            .collect()
    }

    /// What the `verbs` crate declares, and is handed to drivers as it is.
    fn borrowed_facts(segment: &str, access: &str) -> Vec<(String, u64)> {
        let field = |name, offset| (format!("offsetof(struct {segment}, {name})"), offset as u64);
        let flag = |name, flag: Access| (format!("{access}_{name}"), flag.bits().into());
        vec![
            (
                format!("sizeof(struct {segment})"),
                size_of::<Segment>() as u64,
            ),
            field("addr", offset_of!(Segment, address)),
            field("length", offset_of!(Segment, len)),
            field("lkey", offset_of!(Segment, key)),
            flag("LOCAL_WRITE", Access::LOCAL_WRITE),
            flag("REMOTE_WRITE", Access::REMOTE_WRITE),
            flag("REMOTE_READ", Access::REMOTE_READ),
        ]
    }

    #[test]
    fn libibverbs_layouts_match_its_header() {
        let borrowed = borrowed_facts("ibv_sge", "IBV_ACCESS");
        let facts = [kernel::abi::facts(), ibverbs::abi::facts(), borrowed].concat();
        assert_eq!(differences(&["infiniband/verbs.h"], &facts), [""; 0]);
    }

    #[test]
    fn kernel_layouts_match_its_headers() {
        // The kernel's headers have the shared structures under other names, and not the constants.
        let shared = kernel::abi::facts()
            .into_iter()
            .filter(|(what, _)| what.contains("struct"));
        let shared = shared.map(|(what, value)| {
            let what = what
                .replace("ibv_", "ib_uverbs_")
                .replace("imm_data", "ex.imm_data");
            (what.replace("ndev_ifindex", "netdev_ifindex"), value)
        });
        let borrowed = borrowed_facts("rxe_sge", "IB_UVERBS_ACCESS");
        let facts = [
            shared.collect(),
            uverbs::abi::facts(),
            rxe::abi::facts(),
            borrowed,
        ]
        .concat();
        let headers = [
            "rdma/ib_user_verbs.h",
            "rdma/ib_user_ioctl_cmds.h",
            "rdma/ib_user_ioctl_verbs.h",
            "rdma/rdma_user_ioctl_cmds.h",
            "rdma/rdma_user_rxe.h",
        ];
        assert_eq!(differences(&headers, &facts), [""; 0]);
    }

    #[test]
    fn a_wrong_layout_is_noticed() {
        let wrong = [("sizeof(struct in_addr)".to_owned(), 5)];
        assert_eq!(
            differences(&[], &wrong),
            ["sizeof(struct in_addr) is 4, not 5"]
        );
    }
}
