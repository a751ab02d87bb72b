//! Names for buffers, and for ranges within them.

use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::{AtomicUsize, Ordering};

/// Names one buffer. No two calls of [`StorageId::new`] give the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StorageId(usize);

impl StorageId {
    /// Makes a fresh id.
    ///
    /// # Panics
    ///
    /// After `usize::MAX` ids, rather than give one out twice.
    pub fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let id = NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1));
        Self(id.expect("every storage id has been used"))
    }
}

impl Default for StorageId {
    fn default() -> Self {
        Self::new()
    }
}

/// Which part of a buffer a [`StorageHandle`] means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StorageUtilization {
    /// The whole buffer, of this many bytes.
    Full(u64),
    /// A range within the buffer.
    Slice {
        /// Bytes from the start of the buffer.
        offset: u64,
        /// Bytes in the range.
        size: u64,
    },
}

/// A range of one buffer. It is only a name, and keeps nothing alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StorageHandle {
    /// The buffer.
    pub id: StorageId,
    /// The range within it.
    pub utilization: StorageUtilization,
}

impl StorageHandle {
    /// Names a range of the buffer `id`.
    pub fn new(id: StorageId, utilization: StorageUtilization) -> Self {
        Self { id, utilization }
    }

    /// Bytes in the range.
    pub fn size(&self) -> u64 {
        match self.utilization {
            StorageUtilization::Full(size) | StorageUtilization::Slice { size, .. } => size,
        }
    }

    /// Bytes from the start of the buffer to the start of the range.
    pub fn offset(&self) -> u64 {
        match self.utilization {
            StorageUtilization::Full(_) => 0,
            StorageUtilization::Slice { offset, .. } => offset,
        }
    }

    /// Whether the whole range lies within a buffer of `buffer_size` bytes.
    pub fn fits_in(&self, buffer_size: u64) -> bool {
        self.offset()
            .checked_add(self.size())
            .is_some_and(|end| end <= buffer_size)
    }

    /// Whether the two ranges have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |range: &Self| range.offset().saturating_add(range.size());
        self.id == other.id && self.offset().max(other.offset()) < end(self).min(end(other))
    }
}

/// An address lease: while any clone of it lives, its block neither moves nor is reused.
///
/// A storage receives one in [`get_pinned`](crate::ComputeStorage::get_pinned), to keep inside
/// the resource that it returns.
#[derive(Clone)]
pub struct ManagedMemoryBinding {
    _lease: Arc<dyn Send + Sync>,
}

impl ManagedMemoryBinding {
    /// Wraps a guard whose drop ends the lease. A memory manager calls this, and so does a test
    /// of a storage that wants to see how long the lease is kept.
    pub fn new(guard: Arc<dyn Send + Sync>) -> Self {
        Self { _lease: guard }
    }
}

impl fmt::Debug for ManagedMemoryBinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagedMemoryBinding")
            .finish_non_exhaustive()
    }
}
