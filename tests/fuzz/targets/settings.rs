//! The libFuzzer entry point for `src/settings`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::settings::TARGET.run(input);
});
