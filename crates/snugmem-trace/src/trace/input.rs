//! A file's bytes: unpacked, held to the limits on size, and reported as they are read.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;

use super::Cause;
use super::limits::{self, Limit};
use crate::Progress;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Enough to tell what a file is.
const HEAD_BYTES: u64 = 4096;
/// A server may gzip a file that is gzipped already.
const MOST_LAYERS: usize = 2;

/// The content of a file. Each error from it carries a [`Cause`].
pub(super) struct Input<'a> {
    head: Cursor<Vec<u8>>,
    rest: Box<dyn Read + 'a>,
}

impl<'a> Input<'a> {
    /// Unpacks `source` if it is gzipped. Its `size` is for `progress`, and for an early refusal.
    pub(super) fn open(
        source: impl Read + 'a,
        size: Option<u64>,
        progress: &'a Progress,
    ) -> Result<Self, Cause> {
        Limit::FileSize.refuse_if(size > Some(limits::BYTES))?;
        let packed = Rc::new(Cell::new(0));
        let counter = Rc::clone(&packed);
        let mut input = Self::watch(source, Cause::Io, move |bytes| {
            counter.set(bytes);
            progress.report("reading", bytes, size);
            Limit::FileSize.refuse_if(bytes > limits::BYTES)
        })?;
        for _ in 0..MOST_LAYERS {
            if input.head().starts_with(&GZIP_MAGIC) {
                let packed = Rc::clone(&packed);
                input = Self::watch(MultiGzDecoder::new(input), Cause::Gzip, move |bytes| {
                    check_unpacked(bytes, packed.get())
                })?;
            }
        }
        Ok(input)
    }

    /// The first bytes, wherever the reading is.
    pub(super) fn head(&self) -> &[u8] {
        self.head.get_ref()
    }

    fn watch(
        source: impl Read + 'a,
        unreadable: fn(io::Error) -> Cause,
        check: impl FnMut(u64) -> Result<(), Cause> + 'a,
    ) -> Result<Self, Cause> {
        let mut rest = Box::new(Watched {
            source,
            unreadable,
            check,
            bytes: 0,
        });
        let mut head = Vec::new();
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let head = Cursor::new(head);
        Ok(Self { head, rest })
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.head.read(buffer)? {
            0 => self.rest.read(buffer),
            bytes => Ok(bytes),
        }
    }
}

fn check_unpacked(bytes: u64, packed: u64) -> Result<(), Cause> {
    Limit::UnpackedSize.refuse_if(bytes > limits::BYTES)?;
    Limit::Ratio.refuse_if(bytes > limits::BYTES_AT_ANY_RATIO.max(packed * limits::RATIO))
}

/// A source that has the count of its bytes checked after each read.
struct Watched<R, F> {
    source: R,
    /// What a failure of the source means.
    unreadable: fn(io::Error) -> Cause,
    check: F,
    bytes: u64,
}

impl<R: Read, F: FnMut(u64) -> Result<(), Cause>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = loop {
            match self.source.read(buffer) {
                Ok(bytes) => break bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let cause = error.downcast().unwrap_or_else(self.unreadable);
                    return Err(io::Error::other(cause));
                }
            }
        };
        self.bytes += bytes as u64;
        (self.check)(self.bytes).map_err(io::Error::other)?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_unpacked_is_held_to_a_size_and_a_ratio() {
        let refusal = |bytes, packed| check_unpacked(bytes, packed).unwrap_err().to_string();
        assert!(check_unpacked(256 << 20, 1).is_ok());
        assert!(check_unpacked(8 << 30, 100 << 20).is_ok());
        assert!(refusal(501 << 20, 1 << 20).contains("500 times its size"));
        assert!(refusal((8 << 30) + 1, 1 << 30).contains("limit of 8.00 GiB"));
    }
}
