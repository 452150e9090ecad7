//! What compilers make of inline calls, on the machine that runs the tests.

use crate::support::{NONE, UNKNOWN, build, compile, excused, found, run};

const LEVELS: [&str; 4] = ["-O0", "-O1", "-O2", "-Os"];

const PRELUDE: &str = r#"
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#define APART __attribute__((noipa))
#ifndef WRAPPER
#define WRAPPER static
#endif
WRAPPER long raw(long number, long a, long b) {
#ifdef __x86_64__
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    __asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1) : "memory");
    return x0;
#endif
}
"#;

/// Keeps `raw` a function of its own at every level.
const OUTLINED: &str = "#define WRAPPER static APART";

/// The program at each level of optimisation.
fn programs(before: &str, source: &str, options: &str) -> [Vec<u8>; 4] {
    let source = format!("{before}\n{PRELUDE}{source}");
    LEVELS.map(|level| compile(&source, &format!("{level} {options}")))
}

#[test]
fn a_read_is_found_at_every_level() {
    for before in ["", OUTLINED] {
        for program in programs(
            before,
            "int main(int n) { raw(SYS_gettid, 0, 0); return raw(SYS_read, n, 0); }",
            "",
        ) {
            assert_eq!(found(&program), ["read"]);
        }
    }
}

#[test]
fn a_read_is_found_without_unwind_tables() {
    let options = "-fno-asynchronous-unwind-tables -fno-unwind-tables";
    for before in ["", OUTLINED] {
        for program in programs(
            before,
            "int main(int n) { return raw(SYS_read, n, 0); }",
            options,
        ) {
            assert_eq!(found(&program).len(), 1);
        }
    }
}

#[test]
fn a_number_is_followed_through_wrappers_and_what_they_return() {
    let source = "static APART long same(long number) { return number; }
        static APART long outer(int a, long number) { return raw(same(number), a, 0); }
        int main(int n) { return outer(n, same(SYS_futex)) + outer(n, NUMBER); }";
    for options in ["", "-no-pie -fno-pie"] {
        for program in programs(OUTLINED, source, &format!("{options} -DNUMBER=SYS_gettid")) {
            assert_eq!(excused(&program).len(), 1);
        }
    }
    for program in programs(OUTLINED, source, "-DNUMBER=SYS_close") {
        assert_eq!(found(&program), ["close"]);
    }
}

#[test]
fn a_wrapper_that_nothing_uses_is_excused() {
    let program = compile(&format!("{PRELUDE} int main() {{}}"), "-O0");
    assert_eq!(excused(&program), ["an unused call"]);
}

#[test]
fn a_wrapper_that_others_can_call_has_an_unknown_number() {
    let main = "int main() { return raw(SYS_gettid, 0, 0); }";
    let stored = "void *pointer = raw;";
    let taken = "void *address() { return raw; }";
    for (before, other, options) in [
        ("#define WRAPPER APART", "", "-shared -fpic -Wl,-Bsymbolic"),
        (OUTLINED, stored, ""),
        (OUTLINED, stored, "-no-pie -fno-pie"),
        (OUTLINED, taken, ""),
        (OUTLINED, taken, "-no-pie -fno-pie"),
    ] {
        let program = compile(
            &format!("{before}\n{PRELUDE}{main}{other}"),
            &format!("-O2 {options}"),
        );
        assert_eq!(found(&program), UNKNOWN, "{other} {options}");
    }
}

#[test]
fn a_variable_that_another_function_can_change_is_unknown() {
    let source = "static APART void change(long *it) { *it = SYS_read; }
        int main() { long number = SYS_gettid; change(&number); return raw(number, 0, 0); }";
    for program in programs("", source, "") {
        assert_eq!(found(&program), UNKNOWN);
    }
}

#[test]
fn no_case_of_a_switch_hides_a_number() {
    let source = "volatile int v; int main(int n) {
        long number = SYS_read;
        switch (n & 7) {
            case 0: v = 1; number = SYS_getpid; break;
            case 1: v += 2; number = SYS_gettid; break;
            case 2: v *= 3; number = SYS_getuid; break;
            case 3: v ^= 4; number = SYS_getgid; break;
            case 4: break;
            case 5: v |= 5; number = SYS_getppid; break;
            default: v &= 6; number = SYS_geteuid;
        }
        return raw(number, 0, 0);
    }";
    for options in ["", "-no-pie -fno-pie"] {
        for program in programs("", source, options) {
            assert_ne!(found(&program), NONE);
        }
    }
}

#[test]
fn an_argument_decides_for_some_calls() {
    for (call, matters) in [
        ("SYS_ioctl, n, TIOCGWINSZ", None),
        ("SYS_ioctl, n, FIONREAD", Some("ioctl")),
        ("SYS_ioctl, 0, n", Some("ioctl")),
        ("SYS_prctl, PR_SET_NAME, n", None),
        ("SYS_prctl, PR_SET_SECCOMP, n", Some("prctl")),
        ("SYS_rt_sigaction, n, 0", None),
        ("SYS_rt_sigaction, n, (long)&n", Some("rt_sigaction")),
    ] {
        // The other call's arguments are unknown, and must not be taken for this one's.
        let main = format!("int main(int n) {{ raw(SYS_futex, n, n); return raw({call}); }}");
        for level in ["-O0", "-O2"] {
            let program = compile(&format!("{OUTLINED}\n{PRELUDE}{main}"), level);
            assert_eq!(found(&program), matters.as_slice(), "{call} {level}");
        }
    }
}

#[test]
fn a_static_liburing_is_found() {
    let source = "#include <liburing.h>
        int main() { struct io_uring ring; io_uring_queue_init(8, &ring, 0); return io_uring_submit(&ring); }";
    assert!(found(&compile(source, "-l:liburing.a")).contains(&"io_uring_enter".into()));
}

#[test]
fn the_compilers_libraries_are_judged_rightly() {
    let library = |name| {
        let path = run("/".as_ref(), &format!("gcc -print-file-name={name}"));
        std::fs::read(path.trim()).unwrap()
    };
    assert!(found(&library("libc.so.6")).contains(&"epoll_ctl".into()));
    assert!(found(&library("libasan.so")).contains(&"read".into()));
    assert_eq!(found(&library("libgomp.so")), NONE);
    assert_eq!(found(&library("libgcc_s.so.1")), NONE);
}

/// A debug build passes the number through the stack and through calls, as with rustix.
#[test]
fn a_number_is_followed_in_a_debug_build_of_rust() {
    let source = r#"
        struct Number(usize);
        fn number(value: u32) -> Number { Number(value as usize) }
        impl Number { fn to_asm(self) -> usize { self.0 } }
        fn syscall(number: Number, argument: usize) {
            let number = number.to_asm();
            #[cfg(target_arch = "x86_64")]
            unsafe { std::arch::asm!("syscall", inout("rax") number => _, in("rdi") argument, out("rcx") _, out("r11") _) }
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!("svc 0", in("x8") number, inout("x0") argument => _) }
        }
        fn main() { syscall(number(NUMBER), std::env::args().count()) }"#;
    let program = |number: i64| {
        build(
            "in.rs",
            &source.replace("NUMBER", &number.to_string()),
            &["rustc in.rs -C strip=symbols -o out"],
        )
    };
    assert_eq!(excused(&program(libc::SYS_unlinkat)), ["unlinkat"]);
    assert_eq!(found(&program(libc::SYS_epoll_ctl)), ["epoll_ctl"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn an_indirect_jump_may_skip_a_harmless_number() {
    let inlined = "#define WRAPPER static inline __attribute__((always_inline))";
    for jump in [
        "static void *to[] = {&&a, &&b, &&c}; goto *to[n];",
        "static const int to[] = {0, &&b - &&a, &&c - &&a}; goto *(&&a + to[n]);",
        "void *volatile to = n ? &&a : &&b; goto *to;",
        "switch (n) { case 0: goto a; case 1: goto b; case 2: v++; case 3: v++; case 4: v++; default: goto c; }",
    ] {
        let main = format!(
            "volatile int v; int main(int n) {{ long number = SYS_close; {jump}
            a: number = SYS_getpid; b: return raw(number, n, 0); c: return 5; }}"
        );
        for options in ["", "-no-pie -fno-pie"] {
            for program in programs(inlined, &main, options) {
                assert_ne!(found(&program), NONE, "{jump} {options}");
            }
        }
    }
}
