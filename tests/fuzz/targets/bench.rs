//! The libFuzzer entry point for `src/bench`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::bench::TARGET.run(input);
});
