//! The libFuzzer entry point for `src/scanner`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::scanner::TARGET.run(input);
});
