//! The libFuzzer entry point for `src/shared_memory`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::shared_memory::TARGET.run(input);
});
