//! The libFuzzer entry point for `src/port_names`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::port_names::TARGET.run(input);
});
