//! Hand-written x86-64 code. 0 is `read`, 3 is `close`, 39 is `getpid` and 202 is `futex`.

use rsocket_intercept::scan::{Scan, Source};

use crate::support::{self, NONE, UNKNOWN, excused, finish, found, names};

pub fn assemble(source: &str) -> Vec<u8> {
    support::assemble("x86_64", &format!(".intel_syntax noprefix\n{source}"))
}

fn function(body: &str) -> Vec<u8> {
    assemble(&format!("function f; {body}; ret; done"))
}

/// It is not first, where the address of the segment would look like a pointer to it.
const WRAPPER: &str = "nop; function raw; mov rax, rdi; syscall; ret; done";

#[test]
fn a_site_says_what_it_calls_and_where() {
    let sites = finish(
        Scan::default(),
        &&function("mov eax, 3; syscall; mov eax, 999; syscall")[..],
    )
    .unwrap();
    let shown: Vec<_> = sites.iter().map(ToString::to_string).collect();
    assert_eq!(shown, ["close at 0x1005", "call 999 at 0x100c"]);
}

#[test]
fn bytes_inside_another_instruction_are_no_site() {
    let body = "mov eax, 0x050f; mov eax, 0x050f0000; mov ebp, ecx; cmp byte ptr [rdi], 0; add eax, 0x80cd";
    assert_eq!(excused(&function(body)), NONE);
}

#[test]
fn the_32_bit_instructions_always_matter() {
    assert_eq!(found(&function("mov eax, 39; int 0x80")), UNKNOWN);
    assert_eq!(found(&function("mov eax, 39; sysenter")), UNKNOWN);
    assert_eq!(found(&assemble("mov eax, 39; int 0x80; ret")), UNKNOWN);
}

#[test]
fn a_number_is_followed_through_loops_copies_and_the_stack() {
    for body in [
        "mov r8d, 202; jmp 2f; .p2align 4; 1: mov rax, r8; syscall; 2: test edi, edi; jnz 1b",
        "push 202; pop rax; syscall",
        "push rbx; mov ebx, 202; call rdi; mov eax, ebx; syscall; pop rbx",
        "sub rsp, 24; mov dword ptr [rsp + 8], 202; call rdi; push rdi; mov eax, [rsp + 16]; syscall",
    ] {
        assert_eq!(excused(&function(body)), ["futex"], "{body}");
    }
}

#[test]
fn every_way_to_a_site_counts() {
    for body in [
        "mov eax, 3; test edi, edi; jz 1f; mov eax, 39; 1: syscall",
        "mov eax, 39; 1: syscall; mov eax, 3; jmp 1b",
        "mov eax, 39; mov edx, 3; cmovz eax, edx; syscall",
        "mov eax, 39; jz cold; 1: syscall; ret; done; function cold; mov eax, 3; jmp 1b",
    ] {
        assert_eq!(found(&function(body)), ["close"], "{body}");
    }
}

#[test]
fn a_number_that_may_have_changed_is_unknown() {
    for change in [
        "inc eax",
        "mov ah, 1",
        "xchg eax, ebx",
        "xchg ebx, eax",
        "mul ecx",
        "cpuid",
        "lodsb",
        "call rdi",
        "lock cmpxchg [rdi], ecx",
        "vmovd eax, xmm0",
    ] {
        assert_eq!(
            found(&function(&format!("mov eax, 39; {change}; syscall"))),
            UNKNOWN,
            "{change}"
        );
    }
    for change in [
        "inc dword ptr [rsp]",
        "mov byte ptr [rsp + 1], 1",
        "movups [rsp - 8], xmm0",
        "mov rdi, rsp; mov [rdi], ecx",
        "mov [rsp + rcx], ecx",
    ] {
        assert_eq!(
            found(&function(&format!("push 39; {change}; pop rax; syscall"))),
            UNKNOWN,
            "{change}"
        );
    }
}

#[test]
fn a_jump_table_may_land_between_a_number_and_its_site() {
    let body = "mov eax, 3; lea rdx, [rip + table]; movsxd rcx, dword ptr [rdx + 4 * rdi]; add rcx, rdx; jmp rcx
        1: mov eax, 39; 2: syscall
        .pushsection .rodata; table: .long 1b - table, 2b - table; .popsection";
    assert_eq!(found(&function(body)), ["close"]);
}

#[test]
fn every_kind_of_call_to_a_wrapper_is_followed() {
    for call in [
        "call raw",
        "jmp raw",
        "jz raw",
        "{disp32} jmp raw",
        "lea rax, [rip + raw]; mov esi, 1; call rax",
    ] {
        let object = |number| {
            assemble(&format!(
                "{WRAPPER}; function f; mov edi, {number}; {call}; ret; done"
            ))
        };
        assert_eq!(found(&object(3)), ["close"], "{call}");
        assert_eq!(excused(&object(39)), ["getpid"], "{call}");
    }
    assert_eq!(
        found(&assemble(&format!(
            "function f; mov edi, 3; done; {WRAPPER}"
        ))),
        UNKNOWN
    );
}

#[test]
fn a_call_through_the_got_is_followed() {
    for call in [
        "call [rip + raw@GOTPCREL]",
        "mov rax, [rip + raw@GOTPCREL]; call rax",
    ] {
        let object = |number| {
            let source = format!(
                ".intel_syntax noprefix
                nop; raw: .cfi_startproc; mov rax, rdi; syscall; ret; .cfi_endproc
                .cfi_startproc; mov edi, {number}; {call}; ret; .cfi_endproc\n"
            );
            let link = "x86_64-linux-gnu-ld -shared --eh-frame-hdr --no-relax -z relro in.o -o out";
            support::build("in.s", &source, &["x86_64-linux-gnu-as in.s -o in.o", link])
        };
        assert_eq!(found(&object(3)), ["close"], "{call}");
        assert_eq!(excused(&object(39)), ["getpid"], "{call}");
    }
}

#[test]
fn a_relocated_pointer_to_a_wrapper_is_seen() {
    struct Mapped(Vec<u8>);
    const BIAS: u64 = 0x7f12_3456_7000;
    impl Source for Mapped {
        fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()> {
            self.0.as_slice().read_at(offset, into)
        }
        fn load_bias(&self) -> u64 {
            BIAS
        }
    }
    // With packed relocations, the address is nowhere but in the pointer itself.
    let object = assemble(&format!(
        "{WRAPPER}; .data; .p2align 3; .quad {BIAS} + 0x1001"
    ));
    assert_eq!(excused(&object), ["an unused call"]);
    assert_eq!(
        names(&finish(Scan::default(), &Mapped(object)).unwrap()),
        UNKNOWN
    );
}

#[test]
fn code_without_unwind_tables_is_found() {
    for code in [
        "mov rax, rdi; syscall; ret",
        "mov rax, [rsp + 8]; syscall; neg rax; ret",
        "syscall; ret",
        "xor eax, eax; test edi, edi; jz 1f; mov rdx, rbp; ret; 1: syscall; mov rdi, rax; test eax, eax; js 1b; ret",
        "mov rdx, rdi; mov rsi, rcx; mov rdi, rbx; syscall; cmp rax, -4095; ret",
    ] {
        for before in ["", ".fill 303, 1, 0; ret", ".fill 300, 1, 0xcc"] {
            assert_eq!(
                found(&assemble(&format!("{before}; {code}"))),
                UNKNOWN,
                "{before}; {code}"
            );
        }
    }
    for before in [".fill 100, 2, 0x0b0f", ".fill 100, 2, 0x0b0f; nop"] {
        assert_eq!(
            found(&assemble(&format!("{before}; mov rax, 3; syscall; ud2"))),
            ["close"]
        );
    }
    assert_eq!(excused(&assemble("mov eax, 39; syscall; ret")), ["getpid"]);
}

#[test]
fn data_among_the_code_is_no_site() {
    let mut state = 1u64;
    let mut table = String::new();
    for index in 0..2000 {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        table += &format!(".long {}\n", state >> 32);
        if index % 50 == 49 {
            table += [".byte 0x0f, 0x05\n", ".byte 0xcd, 0x80\n"][index / 50 % 2];
        }
    }
    assert_eq!(excused(&assemble(&table)), NONE);
}

#[test]
fn new_vector_instructions_keep_the_decoder_in_step() {
    // Each ends in bytes that look like a site. 1295 is 0x050f.
    let body = "vpternlogd zmm0, zmm1, [rax + 1295], 5; tileloadd tmm1, [rax + rcx * 2 + 1295]; tdpbssd tmm1, tmm2, tmm3
        vaddph zmm1, zmm2, [rax + 1295]; vcmpph k1, zmm2, [rdi + 1295], 5; vpdpbusd zmm1, zmm2, [rip + 1295]
        mov r9d, 3; cmp edi, 1; jz 1f; .fill 200, 1, 0x90; 1: mov eax, r9d; syscall";
    assert_eq!(found(&function(body)), ["close"]);
}

#[test]
fn a_site_is_found_in_a_huge_function_and_across_chunks() {
    for gap in [32761, 32762, 32763, 100_000] {
        let object = function(&format!(".fill {gap}, 1, 0x90; mov eax, 3; syscall"));
        assert_eq!(found(&object), ["close"], "{gap}");
    }
}

#[test]
fn a_stub_may_jump_to_the_site_of_another() {
    for source in [
        "function f; mov eax, 39; 1: syscall; ret; done; function g; mov eax, 3; jmp 1b; done",
        "mov eax, 3; jmp 1f; .fill 300, 1, 0x90; mov eax, 39; 1: syscall; ret",
        "mov edi, 39; 1: mov eax, edi; syscall; ret; mov edi, 3; call 1b; ret",
    ] {
        assert_eq!(found(&assemble(source)), UNKNOWN, "{source}");
    }
}

#[test]
fn code_without_unwind_tables_may_run_on_into_a_wrapper() {
    assert_eq!(found(&assemble(&format!("mov edi, 3; {WRAPPER}"))), UNKNOWN);
}

#[test]
fn a_computed_number_is_found_without_unwind_tables() {
    for code in [
        "xor eax, eax; mov al, 3; syscall; cmp rax, -4095; jae 1f; ret; 1: neg eax; ret",
        "xchg rax, rdi; xchg rdi, rsi; syscall; neg rax; ret",
        "lea eax, [rdi - 1]; mov edx, 1; movsxd rdi, edi; syscall; xor eax, eax; ret",
    ] {
        let object = assemble(&format!(".fill 300, 1, 0; {code}"));
        assert_eq!(found(&object), UNKNOWN, "{code}");
    }
}

#[test]
fn data_in_a_function_does_not_hide_a_site() {
    let body = "mov eax, 3; jmp 1f; .byte 0xb8; 1: syscall; nop; nop";
    assert_eq!(found(&function(body)).len(), 1);
}

#[test]
fn a_jump_table_may_lead_to_a_cold_part() {
    let object = |hot, cold| {
        assemble(&format!(
            "function cold; mov eax, {cold}; jmp 2f; done; function fatal; ud2; done; .fill 4000, 1, 0xcc
            function f; mov eax, {hot}; lea rdx, [rip + table]; movsxd rcx, dword ptr [rdx + 4 * rdi]; add rcx, rdx; jmp rcx
            1: mov eax, 39; 2: syscall; ret; done
            .section .rodata; table: .long 1b - table, fatal - table, cold - table, 2b - table"
        ))
    };
    assert_eq!(found(&object(3, 39)), ["close"]);
    assert_eq!(found(&object(39, 3)), ["close"]);
    assert_eq!(excused(&object(39, 39)), ["getpid"]);
}

#[test]
fn the_large_code_model_takes_a_wrapper_by_its_distance_from_the_got() {
    let caller =
        "function f; movabs rax, offset raw@GOTOFF; add rax, r15; mov edi, 3; jmp rax; done";
    assert_eq!(found(&assemble(&format!("{WRAPPER}; {caller}"))), UNKNOWN);
}
