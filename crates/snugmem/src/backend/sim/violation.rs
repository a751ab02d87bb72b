//! The rules that a caller can break.

use alloc::string::ToString;

use crate::backend::span::SpanError;
use crate::storage::{DriverError, IoError, Stream};

/// A broken rule: something that a real device would refuse, or answer with corrupt data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Violation {
    /// A size or an offset is not a multiple of the granularity, or for a copy of the alignment.
    /// A page or a range of no bytes is reported in the same way.
    #[error("{value} is not a valid size or offset: it must be a multiple of {unit}")]
    Misaligned { value: u64, unit: u64 },
    /// A buffer, a range or a page was already given back, or belongs to another device.
    #[error("the device has no such buffer, range or page")]
    Unknown,
    /// A handle or a mapping reaches past the end of its buffer or range.
    #[error("the bytes reach past the end of their buffer or range")]
    OutOfBounds,
    /// A map over a live mapping.
    #[error("a page is already mapped at {address:#x}")]
    AlreadyMapped { address: u64 },
    /// An unmap that matches no map.
    #[error("no page of {size} bytes is mapped at {address:#x}")]
    NotMapped { address: u64, size: u64 },
    /// A release of a page that is mapped somewhere.
    #[error("the page is still mapped")]
    StillMapped,
    /// An unmap, a release, a deallocation or a copy under unfinished work.
    #[error("the memory is in use by unfinished work on stream {}", stream.id())]
    InUse { stream: Stream },
    /// A fence or work on a stream that no longer exists.
    #[error("stream {} has been destroyed", stream.id())]
    DestroyedStream { stream: Stream },
    /// A copy with no successful barrier since the last completion, both on the copy's thread.
    #[error("a copy was queued before the barrier")]
    CopyBeforeBarrier,
    /// A copy whose ends overlap, differ in size, or are not of the kind that the call copies.
    #[error("a copy needs two ends of the right kind, equal in size, that do not overlap")]
    BadCopy,
    /// A copy, a deallocation or work that conflicts with a copy that has not completed.
    #[error("a copy that may still be running uses the memory at {address:#x}")]
    CopyRunning { address: u64 },
    /// Work on an address with no memory behind it.
    #[error("there is no memory behind {address:#x}")]
    Unbacked { address: u64 },
    /// A read found another tag than its own, or bytes that were never written.
    #[error("expected tag {expected} at {address:#x}, but found {found:?}")]
    WrongTag {
        address: u64,
        expected: u64,
        found: Option<u64>,
    },
    /// Work on bytes that unfinished work on another stream touches under another tag.
    #[error(
        "stream {} touches {address:#x} while stream {} still uses it under another tag",
        stream.id(),
        other.id()
    )]
    Race {
        address: u64,
        stream: Stream,
        other: Stream,
    },
}

impl Violation {
    /// The rule that a handle broke.
    pub(super) fn of_handle(error: SpanError) -> Self {
        match error {
            SpanError::Unknown => Self::Unknown,
            SpanError::OutOfBounds => Self::OutOfBounds,
            SpanError::NotABuffer | SpanError::UnequalSizes | SpanError::Overlapping => {
                Self::BadCopy
            }
        }
    }

    /// Checks that `value` is a multiple of `unit`.
    pub(super) fn unless_multiple(value: u64, unit: u64) -> Result<(), Self> {
        if value.is_multiple_of(unit) {
            Ok(())
        } else {
            Err(Self::Misaligned { value, unit })
        }
    }

    /// The error with which the driver refuses the call.
    pub(super) fn to_refusal(&self) -> IoError {
        IoError::Driver(DriverError::new(self.to_string()))
    }
}
