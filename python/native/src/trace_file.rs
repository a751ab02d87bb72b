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

const BATCH_BYTES: usize = 64 << 10;

pub(crate) struct TraceFile {
    path: PathBuf,
    /// Created with the first batch.
    file: Option<File>,
    /// Nothing is written after a failure, since the rows that follow would make no sense.
    failure: Option<io::Error>,
    batch: String,
    /// The ids of the live blocks, by address.
    ids: HashMap<u64, u64>,
    next_id: u64,
    /// The number of each stream, by handle. The default stream is 0.
    streams: HashMap<u64, usize>,
}

impl TraceFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            file: None,
            failure: None,
            batch: "op,id,bytes,stream\n".to_owned(),
            ids: HashMap::new(),
            next_id: 0,
            streams: HashMap::from([(0, 0)]),
        }
    }

    pub(crate) fn allocate(&mut self, address: u64, bytes: u64, stream: u64) {
        let (id, stream) = (self.next_id, self.stream(stream));
        self.next_id += 1;
        self.ids.insert(address, id);
        self.row(format_args!("a,{id},{bytes},{stream}"));
    }

    pub(crate) fn record_use(&mut self, address: u64, stream: u64) {
        if let Some(&id) = self.ids.get(&address) {
            let stream = self.stream(stream);
            self.row(format_args!("u,{id},,{stream}"));
        }
    }

    pub(crate) fn free(&mut self, address: u64) {
        if let Some(id) = self.ids.remove(&address) {
            self.row(format_args!("f,{id},,"));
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

    fn stream(&mut self, handle: u64) -> usize {
        let next = self.streams.len();
        *self.streams.entry(handle).or_insert(next)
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
