//! What can be wrong with a trace, and where.

use std::{fmt, io};

/// Why a trace could not be read. Its message gives the file, the line and the cause.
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
    #[error("the gzip data is truncated or damaged: {0}")]
    Gzip(io::Error),
    #[error("this is a directory, not a trace")]
    Directory,
    #[error("the file is empty: a trace starts with the header `op,id,bytes,stream`")]
    Empty,
    #[error("this is binary data, not the text of a CSV trace")]
    Binary,
    #[error("the text is UTF-16: save it as UTF-8")]
    Utf16,
    #[error("lines end in a bare carriage return: save the file with LF or CRLF line ends")]
    CarriageReturn,
    #[error("the line is longer than {0} bytes, so this is not a CSV trace")]
    LongLine(u64),
    #[error("expected the header `op,id,bytes,stream`, found {0}")]
    Header(Excerpt),
    #[error("the row has {0} cells, not 4 (a number must have no commas in it)")]
    ExtraCells(usize),
    #[error("unknown op {0}: expected a, f, u, b or s")]
    UnknownOp(Excerpt),
    #[error("the `{0}` cell is missing")]
    MissingCell(&'static str),
    #[error("bad number {1} in the `{0}` cell: expected a whole number, in digits only")]
    BadNumber(&'static str, Excerpt),
    #[error(
        "bad number {1} in the `{0}` cell: a spreadsheet may have rounded it, so write out every digit"
    )]
    RoundedNumber(&'static str, Excerpt),
    #[error("the number {1} in the `{0}` cell is too large for 64 bits")]
    Overflow(&'static str, Excerpt),
    #[error("unknown id {0}: it was never allocated, or is already freed")]
    UnknownId(u64),
    #[error("duplicate id {id}: it was allocated on line {since} and is still live")]
    DuplicateId { id: u64, since: u64 },
}

/// Text from the file, cut short and escaped, so that it is safe to show on a terminal.
#[derive(Debug)]
pub(super) struct Excerpt(String);

impl From<&str> for Excerpt {
    fn from(text: &str) -> Self {
        const MOST_CHARS: usize = 48;
        match text.char_indices().nth(MOST_CHARS) {
            Some((end, _)) => Self(format!("{}...", &text[..end])),
            None => Self(text.to_owned()),
        }
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
