//! The `snugmem` command.

fn main() {}
