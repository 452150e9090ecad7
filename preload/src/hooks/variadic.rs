//! Registers the variadic hooks, which are in `variadic.c` since stable Rust cannot define them, and names
//! the Rust hooks that they call.

/// Gives C a name for each hook, which the library does not export.
macro_rules! called_from_c {
    ($($name:literal => $hook:path,)*) => {$(
        std::arch::global_asm!(
            concat!(".pushsection .text.", $name, ",\"ax\",%progbits"),
            concat!(".globl ", $name),
            concat!(".hidden ", $name),
            concat!(".type ", $name, ", %function"),
            ".balign 4",
            concat!($name, ":"),
            #[cfg(target_arch = "x86_64")] "jmp {}",
            #[cfg(target_arch = "aarch64")] "b {}",
            ".popsection",
            sym $hook,
        );
    )*};
}

called_from_c! {
    "rsocket_vdprintf" => super::stdio::vdprintf,
    "rsocket_vdprintf_chk" => super::stdio::__vdprintf_chk,
    "rsocket_execve" => super::exec::execve,
    "rsocket_execvp" => super::exec::execvp,
}

unsafe extern "C" {
    fn rsocket_dprintf();
    fn rsocket_dprintf_chk();
    fn rsocket_execl();
    fn rsocket_execle();
    fn rsocket_execlp();
}

register!(Libc, dprintf => rsocket_dprintf);
register!(Libc, __dprintf_chk => rsocket_dprintf_chk);
register!(Exec, execl => rsocket_execl);
register!(Exec, execle => rsocket_execle);
register!(Exec, execlp => rsocket_execlp);
