//! A job's allocations, frees and streams, in order.

#![forbid(unsafe_code)]

mod builder;
mod csv;
mod error;

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use error::Cause;
pub use error::TraceError;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// What one event does.
///
/// Blocks are numbered from 0 in the order of their allocation, whatever their ids in the file.
/// A stream is an index into [`Trace::streams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// A block is allocated.
    Allocate {
        /// The new block.
        block: usize,
        /// Its size as requested.
        bytes: u64,
        /// Its own stream.
        stream: usize,
    },
    /// A live block is freed.
    Free {
        /// The block.
        block: usize,
    },
    /// A live block is also used on a stream, until its free.
    Use {
        /// The block.
        block: usize,
        /// The stream that uses it.
        stream: usize,
    },
    /// A stream's work stops finishing, unless the allocator waits for it.
    Busy {
        /// The stream.
        stream: usize,
    },
    /// A stream has finished all its work.
    Idle {
        /// The stream.
        stream: usize,
    },
}

/// One row of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it does.
    pub op: Op,
    /// Its line in the file, from 1.
    pub line: u64,
}

/// A trace that has been checked: every event names a block that is live at the time.
///
/// ```
/// use snugmem_trace::Trace;
///
/// let csv = "op,id,bytes,stream\na,7,1024,0\na,8,512,0\nf,7,,\n";
/// let trace = Trace::from_reader("example", csv.as_bytes())?;
/// assert_eq!(trace.events().len(), 3);
/// assert_eq!(trace.peak_live_bytes(), 1536);
/// # Ok::<(), snugmem_trace::TraceError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Trace {
    name: String,
    events: Vec<Event>,
    streams: Vec<u64>,
    requests: usize,
    peak_live_bytes: u64,
}

impl Trace {
    /// Reads a CSV file, plain or gzipped.
    ///
    /// # Errors
    ///
    /// When the file cannot be read, or is no valid trace.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        let name = path.as_ref().display().to_string();
        if path.as_ref().is_dir() {
            return Err(TraceError::new(&name, None, Cause::Directory));
        }
        match File::open(path) {
            Ok(file) => Self::from_reader(&name, file),
            Err(error) => Err(TraceError::new(&name, None, Cause::Io(error))),
        }
    }

    /// Reads CSV, plain or gzipped. Messages call the source `name`.
    ///
    /// # Errors
    ///
    /// When the source cannot be read, or is no valid trace.
    pub fn from_reader(name: &str, mut source: impl Read) -> Result<Self, TraceError> {
        let mut magic = Vec::new();
        io::copy(&mut source.by_ref().take(2), &mut magic)
            .map_err(|error| TraceError::new(name, None, Cause::Io(error)))?;
        let gzipped = magic == GZIP_MAGIC;
        let source = Cursor::new(magic).chain(source);
        if gzipped {
            let text = BufReader::new(MultiGzDecoder::new(source));
            csv::read(name, text, Cause::Gzip)
        } else {
            csv::read(name, BufReader::new(source), Cause::Io)
        }
    }

    /// The file's path, or the name that the source was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The events, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The number that each stream has in the file, in the order of first use.
    pub fn streams(&self) -> &[u64] {
        &self.streams
    }

    /// How many blocks are allocated in all.
    pub fn requests(&self) -> usize {
        self.requests
    }

    /// The most bytes that are live at once, as requested. It stops at `u64::MAX`.
    pub fn peak_live_bytes(&self) -> u64 {
        self.peak_live_bytes
    }
}
