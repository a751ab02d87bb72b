//! What [`BytesStorage`](super::BytesStorage) gives a kernel.

use alloc::sync::Arc;
use core::ops::Range;

use super::buffer::{BorrowError, Buffer, BytesMut, BytesRef};
use crate::storage::ManagedMemoryBinding;

/// A range of a [`BytesStorage`](super::BytesStorage) buffer, which keeps the buffer alive.
///
/// Borrows are checked at run time, as in a `RefCell`, but by range and across threads: each byte
/// has one writer or any number of readers. A borrow that conflicts fails, and never blocks.
///
/// A resource names a place, not a block. To keep it across a call that may move or reuse the
/// block, take it from a pinned lookup: it then holds the lease, and so do its clones.
#[derive(Clone, Debug)]
pub struct BytesResource {
    buffer: Arc<Buffer>,
    range: Range<usize>,
    _lease: Option<ManagedMemoryBinding>,
}

impl BytesResource {
    pub(super) fn new(buffer: Arc<Buffer>, range: Range<usize>) -> Self {
        Self {
            buffer,
            range,
            _lease: None,
        }
    }

    pub(super) fn with_lease(self, lease: ManagedMemoryBinding) -> Self {
        Self {
            _lease: Some(lease),
            ..self
        }
    }

    /// Bytes in the range.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether the range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Borrows the bytes to read them.
    ///
    /// # Panics
    ///
    /// While any of them is being written.
    #[track_caller]
    pub fn read(&self) -> BytesRef<'_> {
        self.try_read().expect("cannot read the resource")
    }

    /// Borrows the bytes to write them.
    ///
    /// # Panics
    ///
    /// While any of them is being read or written.
    #[track_caller]
    pub fn write(&self) -> BytesMut<'_> {
        self.try_write().expect("cannot write the resource")
    }

    /// Borrows the bytes to read them.
    ///
    /// # Errors
    ///
    /// While any of them is being written.
    pub fn try_read(&self) -> Result<BytesRef<'_>, BorrowError> {
        self.buffer.read(self.range.clone())
    }

    /// Borrows the bytes to write them.
    ///
    /// # Errors
    ///
    /// While any of them is being read or written.
    pub fn try_write(&self) -> Result<BytesMut<'_>, BorrowError> {
        self.buffer.write(self.range.clone())
    }
}
