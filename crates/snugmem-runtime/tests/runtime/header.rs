//! The shim's header is the one that cbindgen makes from the source.

#[path = "../../../snugmem-c/tests/generated/mod.rs"]
mod generated;

#[test]
fn the_header_is_up_to_date() {
    let sources = ["src/lib.rs", "../snugmem/src/backend/cuda/streams.rs"];
    generated::assert_header_holds("../../python/snugmem/_shim/runtime.hpp", &sources);
}
