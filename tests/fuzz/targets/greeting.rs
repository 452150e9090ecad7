//! The libFuzzer entry point for `src/greeting`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::greeting::TARGET.run(input);
});
