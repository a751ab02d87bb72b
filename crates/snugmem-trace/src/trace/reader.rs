//! From a path or a source of bytes to the reader of its format.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::format::Format;
use super::input::Input;
use super::pickle::Pickle;
use super::snapshot::Choice;
use super::{Cause, Trace, TraceError, csv, snapshot};
use crate::{Progress, show};

const BUFFER_BYTES: usize = 64 << 10;

/// The settings for reading a CSV trace or a PyTorch memory snapshot, plain or gzipped.
///
/// A file is known by its content, whatever its name. Nothing in it is ever run.
///
/// ```no_run
/// let trace = snugmem_trace::Reader::new().gpu(1).open("snapshot.pickle")?;
/// # Ok::<(), snugmem_trace::TraceError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reader {
    gpu: Choice,
    progress: Progress,
}

impl Reader {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses one GPU of a snapshot. By default it is the one with the most events.
    pub fn gpu(mut self, index: u32) -> Self {
        self.gpu = Choice::Numbered(index);
        self
    }

    /// Chooses a GPU of a snapshot that ran out of memory, if any did, or else as by default.
    pub fn failed_gpu(mut self) -> Self {
        self.gpu = Choice::Failed;
        self
    }

    /// Reports how far the reading has come.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    /// Reads a file.
    ///
    /// # Errors
    ///
    /// When the file cannot be read, is no valid trace or snapshot, or lacks the chosen GPU.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Trace, TraceError> {
        let path = path.as_ref();
        let name = show::inert(&path.to_string_lossy());
        if path.is_dir() {
            return Err(TraceError::new(&name, None, Cause::Directory));
        }
        let file = File::open(path).map_err(|error| TraceError::new(&name, None, error.into()))?;
        let metadata = file.metadata().ok().filter(|it| it.is_file());
        self.read_sized(&name, file, metadata.map(|it| it.len()))
    }

    /// Reads any source of bytes. Messages call it `name`.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn read(&self, name: &str, source: impl Read) -> Result<Trace, TraceError> {
        self.read_sized(&show::inert(name), source, None)
    }

    fn read_sized(
        &self,
        name: &str,
        source: impl Read,
        size: Option<u64>,
    ) -> Result<Trace, TraceError> {
        let in_file = |cause| TraceError::new(name, None, cause);
        let input = Input::open(source, size, &self.progress).map_err(in_file)?;
        match Format::of(input.head()).map_err(in_file)? {
            Format::Pickle => Pickle::load(BufReader::with_capacity(BUFFER_BYTES, input))
                .and_then(|pickle| snapshot::read(name, pickle, self.gpu, &self.progress))
                .map_err(in_file),
            Format::Text(_) if matches!(self.gpu, Choice::Numbered(_)) => {
                Err(in_file(Cause::GpuOfTrace))
            }
            Format::Text(encoding) => {
                let text = DecodeReaderBytesBuilder::new()
                    .encoding(encoding)
                    .utf8_passthru(true)
                    .strip_bom(true)
                    .build(input);
                csv::read(name, BufReader::with_capacity(BUFFER_BYTES, text))
            }
        }
    }
}
