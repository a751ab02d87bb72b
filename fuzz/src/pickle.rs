//! Any bytes that are taken for a pickle.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if file.starts_with(&[0x80]) {
        snugmem_fuzz::check(file);
    }
});
