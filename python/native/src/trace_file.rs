//! Writes one GPU's trace.
//!
//! Rows go out in batches, each a gzip member of its own if the file is gzipped. So a job that is
//! killed leaves a valid trace that lacks only its last batch, and a drop never writes.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write as _};
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use snugmem_runtime::{Event, EventKind};

const BATCH_BYTES: usize = 64 << 10;

pub(crate) struct TraceFile {
    path: PathBuf,
    /// Created with the first batch.
    file: Option<File>,
    /// Nothing is written after a failure, since the rows that follow would make no sense.
    failure: Option<io::Error>,
    batch: String,
    /// That of the block whose id is 0.
    first_serial: Option<u64>,
    /// The number of each stream, by the runtime's id. The default stream is 0.
    streams: HashMap<u64, usize>,
}

impl TraceFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            file: None,
            failure: None,
            batch: "op,id,bytes,stream\n".to_owned(),
            first_serial: None,
            streams: HashMap::from([(0, 0)]),
        }
    }

    /// Blocks from before the trace's start are left out.
    pub(crate) fn record(&mut self, &Event { kind, block }: &Event) {
        if kind == EventKind::Allocate {
            self.first_serial.get_or_insert(block.serial);
        }
        let id = self
            .first_serial
            .and_then(|it| block.serial.checked_sub(it));
        match (kind, id) {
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

    /// Writes the rows so far, and reports the first failure that this file has had.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.end_batch();
        self.failure.as_ref().map_or(Ok(()), |error| {
            let message = format!("cannot write {}: {error}", self.path.display());
            Err(io::Error::new(error.kind(), message))
        })
    }

    fn stream(&mut self, id: u64) -> usize {
        let next = self.streams.len();
        *self.streams.entry(id).or_insert(next)
    }

    fn row(&mut self, row: fmt::Arguments<'_>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.batch, "{row}");
        if self.batch.len() >= BATCH_BYTES {
            self.end_batch();
        }
    }

    fn end_batch(&mut self) {
        if self.failure.is_none() {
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
