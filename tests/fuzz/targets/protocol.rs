//! The libFuzzer entry point for `src/protocol`, which has the body.
#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rsocket_fuzz::protocol::TARGET.run(input);
});
