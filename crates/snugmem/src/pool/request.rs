//! What a caller asks for.

use super::Error;
use crate::storage::Stream;

/// No block is larger, so that sums of sizes and alignments cannot overflow.
const MAX_BYTES: u64 = 1 << 56;

/// A request for one block. A plain byte count converts into one.
///
/// ```
/// use snugmem::{Request, Stream};
///
/// let request = Request::new(1 << 20).align(4096).stream(Stream::new(3));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) bytes: u64,
    pub(crate) align: u64,
    pub(crate) stream: Stream,
    pub(crate) may_spill: bool,
}

impl Request {
    /// Asks for `bytes` bytes on the default stream.
    pub const fn new(bytes: u64) -> Self {
        Self {
            bytes,
            align: 1,
            stream: Stream::DEFAULT,
            may_spill: true,
        }
    }

    /// Asks for an alignment, which must be a power of two. It is that of the block's address, or on
    /// a device that has none, of its offset in its buffer. A block is always aligned as its device
    /// requires.
    pub const fn align(mut self, align: u64) -> Self {
        self.align = align;
        self
    }

    /// Names the stream whose work will use the block.
    pub const fn stream(mut self, stream: Stream) -> Self {
        self.stream = stream;
        self
    }

    /// Whether the block may lie in host memory, if the pool has a
    /// [`spill`](crate::Config::spill) allowance. By default it may.
    pub const fn spill(mut self, is_allowed: bool) -> Self {
        self.may_spill = is_allowed;
        self
    }

    /// The room that the block needs: a multiple of `unit`, which is a power of two, and not zero.
    #[inline]
    pub(crate) fn room(&self, unit: u64) -> Result<u64, Error> {
        if !self.align.is_power_of_two() || self.align > MAX_BYTES {
            return Err(Error::BadAlignment { align: self.align });
        }
        if self.bytes > MAX_BYTES {
            return Err(Error::TooLarge {
                size: self.bytes,
                max: MAX_BYTES,
            });
        }
        Ok((self.bytes.max(1) + (unit - 1)) & !(unit - 1))
    }
}

impl From<u64> for Request {
    fn from(bytes: u64) -> Self {
        Self::new(bytes)
    }
}
