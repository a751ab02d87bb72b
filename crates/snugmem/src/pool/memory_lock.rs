//! Buffers that a reservation must stay out of.

use hashbrown::HashSet;
use rustc_hash::FxBuildHasher;

use crate::storage::StorageId;

/// A set of buffers that [`reserve_unlocked`](crate::Manager::reserve_unlocked) stays out of.
///
/// wgpu runs the uploads of a submission before its kernels, so an upload into recycled memory
/// would overwrite the input of a kernel that was queued earlier. Lock each buffer that a queued
/// kernel uses, reserve for uploads through the lock, and clear it at each submission.
#[derive(Debug)]
pub struct MemoryLock {
    locked: HashSet<StorageId, FxBuildHasher>,
    flush_threshold: usize,
    /// Unique, and new after each clearing. While it stays, what was locked is still locked.
    round: StorageId,
}

impl MemoryLock {
    /// An empty lock, which asks for a submission once it has `flush_threshold` buffers.
    pub fn new(flush_threshold: usize) -> Self {
        Self {
            locked: HashSet::default(),
            flush_threshold,
            round: StorageId::new(),
        }
    }

    /// Locks a buffer. Locking it again changes nothing.
    pub fn add_locked(&mut self, id: StorageId) {
        self.locked.insert(id);
    }

    /// Whether the buffer is locked.
    pub fn is_locked(&self, id: &StorageId) -> bool {
        self.locked.contains(id)
    }

    /// Whether so many distinct buffers are locked that it is time to submit.
    pub fn has_reached_threshold(&self) -> bool {
        self.locked.len() >= self.flush_threshold
    }

    /// Unlocks every buffer.
    pub fn clear_locked(&mut self) {
        self.locked.clear();
        self.round = StorageId::new();
    }

    pub(super) fn round(&self) -> StorageId {
        self.round
    }
}
