//! The committed header is the one that cbindgen makes from the source.

mod generated;

#[test]
fn the_header_is_up_to_date() {
    generated::assert_header_holds("include/snugmem.h", &["src/lib.rs"]);
}
