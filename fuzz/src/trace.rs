//! Any bytes that are not taken for a pickle: text in any encoding, gzip, and other files.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if !file.starts_with(&[0x80]) {
        snugmem_fuzz::check(file);
    }
});
