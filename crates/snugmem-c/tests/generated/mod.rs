//! Compares a committed header with what cbindgen makes, for the crate under test.

use std::path::Path;
use std::{env, fs};

use cbindgen::{Builder, Config};

pub fn assert_header_holds(path: &str, sources: &[&str]) {
    let in_crate = |path| Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let config = Config::from_file(in_crate("cbindgen.toml")).unwrap();
    let sources = sources.iter().map(|&source| in_crate(source));
    let builder = sources.fold(Builder::new().with_config(config), Builder::with_src);
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    let header = String::from_utf8(header).unwrap();
    if env::var_os("SNUGMEM_BLESS").is_some() {
        fs::write(in_crate(path), &header).unwrap();
    }
    let committed = fs::read_to_string(in_crate(path)).unwrap();
    assert!(
        committed.lines().eq(header.lines()),
        "{path} is out of date: run this test with SNUGMEM_BLESS=1"
    );
}
