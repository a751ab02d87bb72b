//! What can be wrong with a trace, and where.

use std::{fmt, io};

use super::limits::Limit;

/// Why a trace or a snapshot could not be read. Its message gives the file, the line and the cause.
#[derive(Debug)]
pub struct TraceError {
    name: String,
    line: Option<u64>,
    cause: Cause,
}

impl TraceError {
    pub(super) fn new(name: &str, line: Option<u64>, cause: Cause) -> Self {
        let name = name.to_owned();
        Self { name, line, cause }
    }

    /// The line at fault, from 1, unless the fault is with the file as a whole.
    pub fn line(&self) -> Option<u64> {
        self.line
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}, line {line}: {}", self.name, self.cause),
            None => write!(f, "{}: {}", self.name, self.cause),
        }
    }
}

impl std::error::Error for TraceError {}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("cannot read the file: {0}")]
    Io(io::Error),
    #[error("the gzip data is cut off or damaged: {0}")]
    Gzip(io::Error),
    #[error("the file is cut off: its download or its writing did not finish")]
    CutOff,
    #[error("this is a directory, not a trace")]
    Directory,
    #[error("this is {0}, not a memory snapshot or a trace")]
    OtherFile(&'static str),
    #[error(transparent)]
    Limit(#[from] Limit),

    #[error("the file is empty: a trace starts with the header `op,id,bytes,stream`")]
    Empty,
    #[error("this is binary data, but no snapshot: it may be another kind of file, or cut off")]
    Binary,
    #[error(
        "expected the header `op,id,bytes,stream`, found {0}; nor is an out-of-memory error in the text"
    )]
    Header(Excerpt),
    #[error("the header has no `{0}` column: a trace has `op,id,bytes,stream`")]
    MissingColumn(&'static str),
    #[error("the header has more than one `{0}` column")]
    RepeatedColumn(&'static str),
    #[error("the row has {0} cells, not {1} (a number with commas in it needs quotes)")]
    ExtraCells(usize, usize),
    #[error("a quote is never closed: the file may be cut off")]
    OpenQuote,
    #[error("unknown op {0}: expected a, f, u, b or s, or k for a launch")]
    UnknownOp(Excerpt),
    #[error("a `k` row needs the columns `ns,reads,writes` in the header, each once")]
    LaunchWithoutColumns,
    #[error("the `{0}` cell is missing")]
    MissingCell(&'static str),
    #[error("bad number {1} in the `{0}` cell: expected a whole number, from 0 up")]
    BadNumber(&'static str, Excerpt),
    #[error(
        "bad number {1} in the `{0}` cell: a spreadsheet has rounded it, so write out every digit"
    )]
    RoundedNumber(&'static str, Excerpt),
    #[error(
        "the number {1} in the `{0}` cell may end in thousands or in decimals: write digits only"
    )]
    AmbiguousNumber(&'static str, Excerpt),
    #[error("the number {1} in the `{0}` cell is too large for 64 bits")]
    Overflow(&'static str, Excerpt),
    #[error("unknown id {0}: it was never allocated, or is already freed")]
    UnknownId(u64),
    #[error("duplicate id {id}: it was allocated on line {since} and is still live")]
    DuplicateId { id: u64, since: u64 },
    #[error("unknown action {0}: RMM's log has allocate, free and allocate failure")]
    UnknownAction(Excerpt),
    #[error("bad address {1} in the `{0}` cell: expected one such as 0x7f3a00000000")]
    BadAddress(&'static str, Excerpt),
    #[error("a GPU can be chosen only in a snapshot, a profile or an error, and this is a table")]
    GpuOfTrace,

    #[error(
        "the text has an out-of-memory error, but not its figures: give the whole message, or \
         record a snapshot with torch.cuda.memory._record_memory_history() and _dump_snapshot()"
    )]
    BareError,
    #[error(
        "this is a profiler trace with no GPU memory in it: record it with profile_memory=True"
    )]
    ProfileWithoutMemory,
    #[error("the profiler trace is damaged: line {0}, column {1} is not the JSON of one")]
    BadProfile(usize, usize),
    #[error(
        "the profiler trace has a memory event with no number for `{0}` in plain digits: it has been rewritten, or is from before PyTorch 1.10"
    )]
    ProfileField(&'static str),

    #[error("the pickle is damaged: {0}")]
    BadPickle(&'static str),
    #[error("the pickle is damaged or cut off, or is not plain data: it has the opcode {0:#04x}")]
    Opcode(u8),
    #[error("this is binary data, or a pickle of protocol {0}: only 2 to 5 are read")]
    Protocol(u8),
    #[error(
        "the pickle calls the Python code {0}, as a model checkpoint does and a memory snapshot \
         never does (nothing was run)"
    )]
    Global(Excerpt),
    #[error("the snapshot is damaged: {0}")]
    BadSnapshot(&'static str),
    #[error("the snapshot is damaged: {0} is not a dict")]
    NotADict(&'static str),
    #[error("the snapshot is damaged: {0} has no `{1}`")]
    MissingField(&'static str, &'static str),
    #[error("the snapshot is damaged: the `{1}` of {0} is not {2}")]
    BadField(&'static str, &'static str, &'static str),
    #[error("the file has nothing on GPU {0}")]
    NoSuchGpu(String),
}

/// A reader's error may carry a cause from further down.
impl From<io::Error> for Cause {
    #[cold]
    fn from(error: io::Error) -> Self {
        match error.downcast() {
            Ok(cause) => cause,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::CutOff,
            Err(error) => Self::Io(error),
        }
    }
}

/// Text from the file, cut short and escaped, so that it is safe to show on a terminal.
#[derive(Debug)]
pub(super) struct Excerpt(String);

impl From<&[u8]> for Excerpt {
    fn from(text: &[u8]) -> Self {
        const MOST_CHARS: usize = 48;
        let text = String::from_utf8_lossy(text);
        match text.char_indices().nth(MOST_CHARS) {
            Some((end, _)) => Self(format!("{}...", &text[..end])),
            None => Self(text.into_owned()),
        }
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
