//! The libFuzzer entry point for `src/introduction`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::introduction::TARGET.run(input);
});
