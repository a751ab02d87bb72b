//! The `snugmem` command.

use std::process::ExitCode;

use snugmem_cli::Outcome;

fn main() -> ExitCode {
    ExitCode::from(match snugmem_cli::run(std::env::args_os()) {
        Outcome::Exit(status) => status,
        Outcome::Run(job) => job.start(&[]),
    })
}
