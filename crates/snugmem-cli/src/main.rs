//! The `snugmem` command.

#![forbid(unsafe_code)]

mod args;
mod size;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use snugmem_trace::{Replay, ReplayError, Trace, TraceError};

use args::{Command, ReplayArgs};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    BadTrace(#[from] TraceError),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Replay(args) => replay(args),
        Command::Devices => text::devices(&mut io::stdout()).map_err(Error::from),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            // If this fails too, the exit status is all that is left to say it with.
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(match error {
                Error::Replay(error) if error.is_bad_usage() => 2,
                Error::Replay(_) | Error::Output(_) => 1,
                Error::BadTrace(_) => 2,
            })
        }
    }
}

fn replay(args: ReplayArgs) -> Result<(), Error> {
    let trace = Trace::open(&args.trace)?;
    let mut replay = Replay::new()
        .device(args.device)
        .relocation(!args.no_relocation)
        .verify(args.verify);
    if let Some(pool) = args.pool {
        replay = replay.pool(pool);
    }
    if let Some(bytes) = args.limit {
        replay = replay.limit(bytes);
    }
    let report = replay.run(&trace)?;

    let mut out = io::stdout().lock();
    if args.json {
        serde_json::to_writer(&mut out, &report).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        text::report(&mut out, &report)?;
    }
    Ok(())
}
