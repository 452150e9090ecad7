//! Every scenario gives the same transcript under the library as on kernel TCP.

use rsocket_tests::harness::{Job, Launcher, Scratch, Turn, compare};

macro_rules! tests {
    ($($group:ident { $($(#[$attribute:meta])* $turn:ident $name:ident,)* })*) => {$(
        mod $group {$(
            #[test]
            $(#[$attribute])*
            fn $name() {
                let _turn = super::Turn::$turn();
                let scenario = concat!(stringify!($group), "::", stringify!($name));
                super::compare(env!("CARGO_BIN_EXE_scenario"), scenario);
            }
        )*}
    )*};
}

rsocket_tests::catalog!(tests);

fn compare_in_c(source: &str, scenario: &str) {
    let (_turn, scratch) = (Turn::shared(), Scratch::create());
    let program = scratch.path().join("scenario");
    let mut compiler = Launcher::KernelTcp
        .command_line("cc -O2 -Wall -Wextra -Werror -D_FORTIFY_SOURCE=2 -pthread");
    compiler.arg(format!("{}/c/{source}.c", env!("CARGO_MANIFEST_DIR")));
    Job::run(compiler.arg("-o").arg(&program)).assert_success();
    compare(program, scenario);
}

#[test]
fn cancelling_a_waiting_thread_leaves_its_socket_usable() {
    compare_in_c("unwinding", "cancel");
}

#[test]
fn jumping_out_of_a_wait_leaves_its_socket_usable() {
    compare_in_c("unwinding", "longjmp");
}

#[test]
fn a_vfork_child_closes_only_its_own_descriptors() {
    compare_in_c("unwinding", "vfork");
}

#[test]
fn a_signal_that_only_the_waits_mask_lets_in_interrupts_it() {
    compare_in_c("signals", "masks");
}

#[test]
fn a_signal_interrupts_a_wait_during_its_spin() {
    compare_in_c("signals", "spin");
}

#[test]
fn a_put_off_signal_keeps_its_information_and_flags() {
    compare_in_c("signals", "flags");
}
