//! The text form of a trace. No cell can hold a comma or a line break, so a line is a row.

use std::io::{self, BufRead, Read};

use super::builder::{Builder, Row};
use super::{Cause, Trace, TraceError};

const HEADER: [&str; 4] = ["op", "id", "bytes", "stream"];

/// Keeps a large file with no line breaks from being read into memory.
const LONGEST_LINE: u64 = 1 << 20;

/// Reads a whole trace. `unreadable` says what a failure of `source` means.
pub(super) fn read(
    name: &str,
    mut source: impl BufRead,
    unreadable: fn(io::Error) -> Cause,
) -> Result<Trace, TraceError> {
    let mut builder = Builder::default();
    let mut header_seen = false;
    let mut bytes = Vec::new();
    for line in 1.. {
        let here = |cause| TraceError::new(name, Some(line), cause);
        bytes.clear();
        let mut rest = source.by_ref().take(LONGEST_LINE + 1);
        match rest.read_until(b'\n', &mut bytes) {
            Ok(0) => break,
            Ok(_) => {}
            Err(error) => return Err(here(unreadable(error))),
        }
        match content(&bytes).map_err(here)? {
            "" => {}
            text if header_seen => builder.push(row(text).map_err(here)?, line).map_err(here)?,
            text if cells(text).eq(HEADER) => header_seen = true,
            text => return Err(here(Cause::Header(text.into()))),
        }
    }
    if header_seen {
        Ok(builder.finish(name))
    } else {
        Err(TraceError::new(name, None, Cause::Empty))
    }
}

/// The text of a line, which is empty for a comment.
fn content(line: &[u8]) -> Result<&str, Cause> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = line {
        return Err(Cause::Utf16);
    }
    if line.contains(&0) {
        return Err(Cause::Binary);
    }
    let unmarked = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let text = match unmarked.trim_ascii() {
        // A comment may be in any encoding, but must not hide rows behind a carriage return.
        comment @ [b'#', ..] if comment.contains(&b'\r') => "\r",
        [b'#', ..] => "",
        row => str::from_utf8(row).map_err(|_| Cause::Binary)?,
    };
    if text.contains('\r') {
        Err(Cause::CarriageReturn)
    } else if line.len() as u64 > LONGEST_LINE {
        Err(Cause::LongLine(LONGEST_LINE))
    } else {
        Ok(text)
    }
}

/// The cells of a line, without the spaces and quotes round them.
fn cells(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).map(|cell| {
        let quoted = cell.strip_prefix('"').and_then(|c| c.strip_suffix('"'));
        quoted.map_or(cell, str::trim)
    })
}

fn row(text: &str) -> Result<Row, Cause> {
    let mut rest = cells(text);
    let [op, id, bytes, stream] = HEADER.map(|_| rest.next().unwrap_or_default());
    if rest.next().is_some() {
        return Err(Cause::ExtraCells(cells(text).count()));
    }
    let id = || number("id", id);
    let bytes = || number("bytes", bytes);
    let stream = || number("stream", stream);
    Ok(match op {
        "a" => Row::Allocate {
            id: id()?,
            bytes: bytes()?,
            stream: stream()?,
        },
        "f" => Row::Free { id: id()? },
        "u" => Row::Use {
            id: id()?,
            stream: stream()?,
        },
        "b" => Row::Busy { stream: stream()? },
        "s" => Row::Idle { stream: stream()? },
        "" => return Err(Cause::MissingCell("op")),
        _ => return Err(Cause::UnknownOp(op.into())),
    })
}

fn number(column: &'static str, cell: &str) -> Result<u64, Cause> {
    if cell.is_empty() {
        Err(Cause::MissingCell(column))
    } else if cell.bytes().all(|byte| byte.is_ascii_digit()) {
        cell.parse()
            .map_err(|_| Cause::Overflow(column, cell.into()))
    } else if cell.contains(['e', 'E']) && cell.parse::<f64>().is_ok() {
        Err(Cause::RoundedNumber(column, cell.into()))
    } else {
        Err(Cause::BadNumber(column, cell.into()))
    }
}
