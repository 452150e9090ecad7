//! Compares the scanner with a disassembler, on the system's libraries.

use std::collections::BTreeSet;

use rsocket_intercept::scan::{Scan, Site};

use crate::support::{finish, run};

/// None of these has data among its code, which `objdump` would take for instructions.
const LIBRARIES: [&str; 9] = [
    "libc.so.6",
    "libm.so.6",
    "libgcc_s.so.1",
    "libstdc++.so.6",
    "libgomp.so",
    "libitm.so",
    "libasan.so",
    "libtsan.so",
    "liburing.so",
];

#[test]
#[ignore = "long: tests/run --full runs it"]
fn the_sites_are_those_that_objdump_shows() {
    let mut total = 0;
    for library in LIBRARIES {
        let path = run("/".as_ref(), &format!("gcc -print-file-name={library}"));
        let listing = run(
            "/".as_ref(),
            &format!("objdump -d --no-show-raw-insn {path}"),
        );
        let expected: BTreeSet<u64> = listing
            .lines()
            .filter_map(|line| line.split_once(":\t"))
            .filter(|(_, text)| {
                matches!(
                    text.trim(),
                    "syscall" | "sysenter" | "int    $0x80" | "svc\t#0x0"
                )
            })
            .map(|(address, _)| u64::from_str_radix(address.trim(), 16).unwrap())
            .collect();
        let object = std::fs::read(path.trim()).unwrap();
        let sites = finish(Scan::with_harmless_sites(), &&object[..]).unwrap();
        assert_eq!(
            sites.iter().map(Site::address).collect::<BTreeSet<_>>(),
            expected,
            "{library}"
        );
        total += sites.len();
    }
    assert!(total > 400, "libc alone has more than {total}");
}
