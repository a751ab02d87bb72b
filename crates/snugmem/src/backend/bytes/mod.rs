//! A storage over the global allocator, whose bytes safe code can read and write.

mod buffer;
mod resource;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::Arc;

use self::buffer::{ALIGNMENT, Buffer, MAX_SIZE};
use super::span::SpanError;
use crate::storage::{
    ComputeStorage, DriverError, IoError, ManagedMemoryBinding, StorageHandle, StorageId,
    StorageUtilization,
};

pub use buffer::{BorrowError, BytesMut, BytesRef};
pub use resource::BytesResource;

/// Buffers in main memory, on any platform. They start zeroed, and are aligned to 64 bytes.
///
/// It has no queue of work, so a copy or a deallocation is done when its call returns. It
/// relocates, but a copy fails while either of its ranges is borrowed.
///
/// ```
/// use snugmem::{BytesStorage, ComputeStorage};
///
/// let mut storage = BytesStorage::new();
/// let buffer = storage.alloc(4)?;
/// let bytes = storage.get(&buffer);
/// bytes.write().copy_from_slice(b"snug");
///
/// storage.dealloc(buffer.id); // the resource keeps the bytes alive
/// assert_eq!(&*bytes.read(), b"snug");
/// # Ok::<(), snugmem::IoError>(())
/// ```
#[derive(Debug, Default)]
pub struct BytesStorage {
    buffers: BTreeMap<StorageId, Arc<Buffer>>,
}

impl BytesStorage {
    /// A storage with no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    fn resolve(&self, handle: &StorageHandle) -> Result<BytesResource, SpanError> {
        let buffer = self.buffers.get(&handle.id).ok_or(SpanError::Unknown)?;
        if !handle.fits_in(buffer.size() as u64) {
            return Err(SpanError::OutOfBounds);
        }
        // Both numbers are at most the buffer's size, so they fit.
        let (start, size) = (handle.offset() as usize, handle.size() as usize);
        Ok(BytesResource::new(Arc::clone(buffer), start..start + size))
    }
}

impl ComputeStorage for BytesStorage {
    type Resource = BytesResource;

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    /// Panics unless the range lies within a buffer that this storage has now.
    fn get(&mut self, handle: &StorageHandle) -> BytesResource {
        self.resolve(handle)
            .unwrap_or_else(|error| panic!("cannot resolve {handle:?}: {error}"))
    }

    fn get_pinned(&mut self, handle: &StorageHandle, lease: ManagedMemoryBinding) -> BytesResource {
        self.get(handle).with_lease(lease)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let id = StorageId::new();
        self.buffers.insert(id, Arc::new(Buffer::zeroed(size)?));
        Ok(StorageHandle::new(id, StorageUtilization::Full(size)))
    }

    /// Frees the buffer when its last resource is dropped. An unknown id is ignored.
    fn dealloc(&mut self, id: StorageId) {
        self.buffers.remove(&id);
    }

    fn flush(&mut self) {}

    fn max_buffer_size(&self) -> u64 {
        MAX_SIZE
    }

    fn buffer_address(&self, buffer: &StorageHandle) -> Option<u64> {
        Some(self.buffers.get(&buffer.id)?.start().addr() as u64 + buffer.offset())
    }

    fn supports_relocation(&self) -> bool {
        true
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        Ok(())
    }

    fn relocation_copy(
        &mut self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(), IoError> {
        let (from, to) = (self.resolve(source)?, self.resolve(target)?);
        if from.len() != to.len() {
            return Err(SpanError::UnequalSizes.into());
        }
        if source.overlaps(target) {
            return Err(SpanError::Overlapping.into());
        }
        let refuse = |error| IoError::Driver(DriverError::new(format!("cannot copy: {error}")));
        // The source is borrowed mutably too, so that a block does not move from under a reader.
        let from = from.try_write().map_err(refuse)?;
        to.try_write().map_err(refuse)?.copy_from_slice(&from);
        Ok(())
    }
}
