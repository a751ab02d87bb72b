//! What the fuzz targets share.

#[path = "../../crates/snugmem-trace/tests/explain/promises.rs"]
mod promises;

/// Checks one file. A larger job takes too long to simulate for a fuzzer, so it is only read.
pub fn check(file: &[u8]) {
    promises::check(file, 16 << 30);
}
