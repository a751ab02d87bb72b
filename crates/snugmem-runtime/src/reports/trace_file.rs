//! Writes one GPU's trace.
//!
//! Rows go out in batches, each a gzip member of its own if the file is gzipped. So a job that is
//! killed leaves a valid trace that lacks only its last batch, and a drop never writes.

use std::collections::{HashMap, VecDeque};
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::{AT_ONCE, Block, Event, EventKind};

const BATCH_BYTES: usize = 64 << 10;

/// A kernel, a copy, a fill or a graph that has been queued.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Any number that tells its kernel from the others.
    pub kernel: u64,
    /// The name of its stream.
    pub stream_id: u64,
    /// The blocks that it names, in the order of their serials.
    pub blocks: &'a [Block],
}

/// What became of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Measured<'a> {
    /// The driver refused it, so it has no row.
    Refused,
    /// Its time is unknown, and any of its blocks may have changed.
    Lost,
    /// It took so many nanoseconds, and left the blocks with these sorted serials as they were.
    Ran(u64, &'a [u64]),
}

pub(super) struct TraceFile {
    path: PathBuf,
    /// Created with the first batch.
    file: Option<File>,
    /// Nothing is written after a failure, since the rows that follow would make no sense.
    failure: Option<io::Error>,
    batch: String,
    /// The empty cells at the end of a row that is no launch.
    padding: &'static str,
    /// The launches that have not ended, oldest first.
    running: VecDeque<Running>,
    /// That of the block whose id is 0.
    first_serial: Option<u64>,
    /// The number of each stream, by the runtime's id. The default stream is 0.
    streams: HashMap<u64, usize>,
    kernels: HashMap<u64, usize>,
}

struct Running {
    kernel: usize,
    stream: usize,
    serials: Vec<u64>,
    /// The rows between it and the next launch.
    later_rows: String,
}

pub(super) fn cannot_write(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write {}: {error}", path.display()),
    )
}

impl TraceFile {
    pub fn new(path: PathBuf, has_launches: bool) -> Self {
        let (columns, padding) = if has_launches {
            (",ns,reads,writes", ",,,")
        } else {
            ("", "")
        };
        Self {
            path,
            file: None,
            failure: None,
            batch: format!("op,id,bytes,stream{columns}\n"),
            padding,
            running: VecDeque::new(),
            first_serial: None,
            streams: HashMap::from([(0, 0)]),
            kernels: HashMap::new(),
        }
    }

    /// Blocks from before the trace's start are left out.
    pub fn record(&mut self, &Event { kind, block }: &Event) {
        if kind == EventKind::Allocate {
            self.first_serial.get_or_insert(block.serial);
        }
        match (kind, self.id(block.serial)) {
            (EventKind::Allocate, Some(id)) => {
                let stream = self.stream(block.stream_id);
                self.row(format_args!("a,{id},{},{stream}", block.bytes));
            }
            (EventKind::Use, Some(id)) => {
                let stream = self.stream(block.stream_id);
                self.row(format_args!("u,{id},,{stream}"));
            }
            (EventKind::Free, Some(id)) => self.row(format_args!("f,{id},,")),
            _ => {}
        }
    }

    pub fn begin_launch(&mut self, launch: &Launch<'_>) {
        let serials = launch.blocks.iter().map(|block| block.serial);
        let running = Running {
            serials: serials.filter(|&it| self.id(it).is_some()).collect(),
            kernel: number(&mut self.kernels, launch.kernel),
            stream: self.stream(launch.stream_id),
            later_rows: String::new(),
        };
        self.running.push_back(running);
    }

    pub fn end_launch(&mut self, measured: Measured<'_>) {
        let Some(Running {
            kernel,
            stream,
            serials,
            later_rows,
        }) = self.running.pop_front()
        else {
            return;
        };
        let (ns, unchanged) = match measured {
            Measured::Ran(ns, unchanged) => (ns.to_string(), unchanged),
            _ => Default::default(),
        };
        if !matches!(measured, Measured::Refused) {
            let [reads, writes] = [true, false].map(|is_read| {
                let serials = serials
                    .iter()
                    .filter(|it| unchanged.binary_search(it).is_ok() == is_read);
                Vec::from_iter(serials.filter_map(|&it| Some(self.id(it)?.to_string()))).join(" ")
            });
            self.batch += &format!("k,{kernel},,{stream},{ns},{reads},{writes}\n");
        }
        self.batch += &later_rows;
        self.end_batch_if_full();
    }

    /// Writes the rows so far, and reports the first failure that this file has had.
    pub fn flush(&mut self) -> io::Result<()> {
        self.end_batch();
        (self.failure.as_ref()).map_or(Ok(()), |error| Err(cannot_write(&self.path, error)))
    }

    pub fn finish(mut self) -> io::Result<()> {
        while !self.running.is_empty() {
            self.end_launch(Measured::Lost);
        }
        self.flush()
    }

    fn id(&self, serial: u64) -> Option<u64> {
        serial.checked_sub(self.first_serial?)
    }

    fn stream(&mut self, id: u64) -> usize {
        number(&mut self.streams, if id == AT_ONCE.id() { 0 } else { id })
    }

    fn row(&mut self, row: fmt::Arguments<'_>) {
        let rows = (self.running.back_mut()).map_or(&mut self.batch, |it| &mut it.later_rows);
        // Writing to a string cannot fail.
        _ = writeln!(rows, "{row}{}", self.padding);
        self.end_batch_if_full();
    }

    fn end_batch_if_full(&mut self) {
        if self.batch.len() >= BATCH_BYTES {
            self.end_batch();
        }
    }

    fn end_batch(&mut self) {
        if self.failure.is_none() && !self.batch.is_empty() {
            self.failure = self.write_batch().err();
        }
        self.batch.clear();
    }

    fn write_batch(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => empty.insert(File::create(&self.path)?),
        };
        if self.path.extension().is_some_and(|name| name == "gz") {
            let mut member = GzEncoder::new(Vec::new(), Compression::fast());
            member.write_all(self.batch.as_bytes())?;
            file.write_all(&member.finish()?)
        } else {
            file.write_all(self.batch.as_bytes())
        }
    }
}

/// Numbers keys from zero, as they come.
fn number(numbers: &mut HashMap<u64, usize>, key: u64) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}
