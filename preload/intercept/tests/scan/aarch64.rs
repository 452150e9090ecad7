//! Hand-written aarch64 code. 57 is `close`, 98 is `futex` and 172 is `getpid`.

use crate::support::{self, NONE, UNKNOWN, excused, found};

fn assemble(source: &str) -> Vec<u8> {
    support::assemble("aarch64", source)
}

fn function(body: &str) -> Vec<u8> {
    assemble(&format!("function f; {body}; ret; done"))
}

/// As a compiler writes it without optimisation.
const WRAPPER: &str = "function raw; sub sp, sp, 16; str x0, [sp, 8]; ldr x8, [sp, 8]; svc 0; add sp, sp, 16; ret; done";

#[test]
fn a_number_is_followed_through_loops_copies_and_the_stack() {
    for body in [
        "mov x8, 98; 1: svc 0; ldaxr w1, [x2]; cbnz w1, 1b",
        "mov w19, 98; blr x1; sxtw x8, w19; svc 0",
        "mov x1, 98; stp x0, x1, [sp, -32]!; blr x2; ldp x0, x8, [sp], 32; svc 0",
        "stp x29, x30, [sp, -32]!; mov x29, sp; mov w1, 98; str w1, [x29, 28]; ldrsw x8, [sp, 28]; svc 0",
    ] {
        assert_eq!(excused(&function(body)), ["futex"], "{body}");
    }
}

#[test]
fn every_way_to_a_site_counts() {
    for body in [
        "mov x8, 57; tbz x0, 3, 1f; mov x8, 172; 1: svc 0",
        "mov x8, 172; 1: svc 0; mov x8, 57; b.ne 1b",
        "mov x1, 172; mov x2, 57; csel x8, x1, x2, eq; svc 0",
    ] {
        assert_eq!(found(&function(body)), ["close"], "{body}");
    }
}

#[test]
fn a_number_that_may_have_changed_is_unknown() {
    for change in [
        "add x8, x8, 1",
        "movk x8, 1",
        "ldr x8, [x0]",
        "ldp x1, x8, [x0]",
        "ldr x0, [x8], 8",
        "stxr w8, x1, [x0]",
        "fmov x8, d0",
        "mrs x8, tpidr_el0",
        "blr x1",
    ] {
        assert_eq!(
            found(&function(&format!("mov x8, 172; {change}; svc 0"))),
            UNKNOWN,
            "{change}"
        );
    }
    for change in [
        "strb w1, [sp, 9]",
        "str q0, [sp]",
        "stp d1, d2, [sp]",
        "mov x0, sp; blr x1",
        "str x1, [sp, x2]",
    ] {
        let body = format!(
            "sub sp, sp, 16; mov x8, 172; str x8, [sp, 8]; {change}; ldr x8, [sp, 8]; svc 0"
        );
        assert_eq!(found(&function(&body)), UNKNOWN, "{change}");
    }
}

#[test]
fn the_request_of_an_ioctl_decides() {
    let ioctl = |request| function(&format!("mov x8, 29; mov x1, {request}; svc 0"));
    assert_eq!(excused(&ioctl(libc::TIOCGWINSZ)), ["ioctl"]);
    assert_eq!(found(&ioctl(libc::FIONREAD)), ["ioctl"]);
}

#[test]
fn a_wrapper_is_followed_to_its_callers() {
    for call in ["bl raw", "b raw", "cbz x1, raw"] {
        let object = |number| {
            assemble(&format!(
                "{WRAPPER}; function f; mov x0, {number}; {call}; ret; done"
            ))
        };
        assert_eq!(found(&object(57)), ["close"], "{call}");
        assert_eq!(excused(&object(172)), ["getpid"], "{call}");
    }
    assert_eq!(excused(&assemble(WRAPPER)), ["an unused call"]);
}

#[test]
fn a_wrapper_that_others_can_call_has_an_unknown_number() {
    for other in [
        ".globl raw",
        ".data; .p2align 3; .quad raw",
        "function f; adr x0, raw; ret; done",
        "function f; adrp x0, raw; add x0, x0, :lo12:raw; ret; done",
    ] {
        assert_eq!(
            found(&assemble(&format!("{WRAPPER}; {other}"))),
            UNKNOWN,
            "{other}"
        );
    }
}

#[test]
fn without_unwind_tables_code_is_told_from_data() {
    assert_eq!(
        found(&assemble(
            "mov x8, x0; mov x0, x1; svc 0; cmn x0, 4095; ret"
        )),
        UNKNOWN
    );
    assert_eq!(found(&assemble("mov x8, 57; svc 0; ret")), ["close"]);
    assert_eq!(excused(&assemble(".long 1, 2, 0xd4000001, 3, 4")), NONE);
    assert_eq!(
        excused(&function(".short 0; .long 0xd4000001; .short 0")),
        NONE
    );
}
