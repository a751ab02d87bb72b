//! The `snugmem` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    snugmem_cli::run(std::env::args_os(), &[]).into()
}
