//! Exports the functions of `variadic.c`. A Rust library exports only what Rust defines, so each
//! is a jump that leaves every argument where it is.

macro_rules! jumps {
    ($($name:ident => $target:ident,)*) => {$(
        unsafe extern "C" {
            fn $target();
        }

        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $target);
        }
    )*};
}

jumps! {
    dprintf => rsocket_dprintf,
    __dprintf_chk => rsocket_dprintf_chk,
    execl => rsocket_execl,
    execle => rsocket_execle,
    execlp => rsocket_execlp,
}
