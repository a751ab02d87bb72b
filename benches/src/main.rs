//! Replays traces on snugmem and on its peers, and prints Markdown tables.

extern crate alloc;

mod growth;
mod memory;
mod meter;
mod peers;
// Placement is not public, so it is compiled again here.
#[path = "../../crates/snugmem/src/placement/mod.rs"]
#[expect(dead_code, reason = "the pools use the rest")]
mod placement;
mod replay;
mod scale;
mod table;
mod traces;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use snugmem_trace::Trace;

use crate::peers::{PEERS, Peer};
use crate::table::Row;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const REPOSITORY_TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../traces");

/// A case about speed alone, which is left out of the means.
const TINY_BLOCKS: &str = "cases/thousands-of-tiny-blocks.csv";

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// Traces, or directories of *.csv.gz files
    #[arg(default_value = REPOSITORY_TRACES)]
    paths: Vec<PathBuf>,
    /// The tables to print
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "peers,memory,scale,growth,threads"
    )]
    tables: Vec<Table>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Held memory and warm speed, beside the peers
    Peers,
    /// Modelled driver time, and held memory as requests are scaled
    Memory,
    /// Many blocks and many streams
    Scale,
    /// Ten times the tags, streams, pending blocks or pages
    Growth,
    /// Two threads, on one GPU and on two
    Threads,
    /// Beside gpu-allocator, on a Vulkan device
    #[cfg(feature = "vulkan")]
    Vulkan,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    let mut traces = Vec::new();
    for path in &arguments.paths {
        for file in traces::files(path)? {
            traces.push(traces::open(&file)?);
        }
    }
    for table in &arguments.tables {
        match table {
            Table::Peers => {
                let tiny_blocks = traces::open(&Path::new(REPOSITORY_TRACES).join(TINY_BLOCKS))?;
                print_table(&traces, PEERS);
                compare(&tiny_blocks, PEERS);
            }
            Table::Memory => memory::print_table(&traces)?,
            Table::Scale => scale::print_table(&traces)?,
            Table::Growth => growth::print_table()?,
            Table::Threads => scale::print_threads(&traces)?,
            #[cfg(feature = "vulkan")]
            Table::Vulkan => {
                println!("Device: {}\n", peers::vulkan::open()?);
                print_table(&traces, peers::VULKAN_PEERS);
            }
        }
        println!();
    }
    Ok(())
}

fn print_table(traces: &[Trace], peers: &[Peer]) {
    println!("{}", table::HEADER);
    let rows = traces.iter().flat_map(|trace| compare(trace, peers));
    let rows: Vec<Row> = rows.collect();
    for peer in peers {
        println!("{}", Row::mean(peer.name, &rows));
    }
}

/// Replays one trace on every peer, and prints each row as soon as it is known.
fn compare(trace: &Trace, peers: &[Peer]) -> Vec<Row> {
    let rows = peers.iter().map(|peer| {
        let figures = (peer.measure)(trace);
        let figures = figures.inspect_err(|error| eprintln!("{} failed: {error}", peer.name));
        Row::new(trace, peer.name, figures.ok())
    });
    rows.inspect(|row| println!("{row}")).collect()
}
