//! Replays traces on snugmem and on its peers, and prints one Markdown table.

mod meter;
mod peers;
mod replay;
mod table;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use snugmem_trace::Trace;

use crate::peers::{PEERS, Peer, VULKAN_PEERS};
use crate::table::Row;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: cargo run --release -- [--vulkan] [TRACE or DIRECTORY]...";
const REPOSITORY_TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../traces");

/// A case about speed alone. It is run unless the device is real, and is left out of the means.
const TINY_BLOCKS: &str = "cases/thousands-of-tiny-blocks.csv";

fn main() -> ExitCode {
    let mut paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    if paths.iter().any(|path| path.as_os_str() == "--help") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let on_vulkan = paths
        .extract_if(.., |path| path.as_os_str() == "--vulkan")
        .count()
        > 0;
    if paths.is_empty() {
        paths.push(REPOSITORY_TRACES.into());
    }
    match run(&paths, on_vulkan) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}\n{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn run(paths: &[PathBuf], on_vulkan: bool) -> Result<()> {
    let mut traces = Vec::new();
    for path in paths {
        for file in trace_files(path)? {
            traces.push(open(&file)?);
        }
    }
    if on_vulkan {
        println!("Device: {}\n", peers::vulkan::open()?);
        print_table(&traces, VULKAN_PEERS);
    } else {
        let tiny_blocks = open(&Path::new(REPOSITORY_TRACES).join(TINY_BLOCKS))?;
        print_table(&traces, PEERS);
        compare(&tiny_blocks, PEERS);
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

/// The path itself, or the gzipped traces of a directory, whose plain CSV files may be other data.
fn trace_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        files.push(entry?.path());
    }
    files.retain(|file| file.to_string_lossy().ends_with(".csv.gz"));
    files.sort();
    if files.is_empty() {
        return Err(format!("{} has no .csv.gz file", path.display()).into());
    }
    Ok(files)
}

fn open(path: &Path) -> Result<Trace> {
    let trace = Trace::open(path)?;
    if trace.peak_live_bytes() == 0 {
        return Err(format!("{} allocates nothing", path.display()).into());
    }
    Ok(trace)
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
