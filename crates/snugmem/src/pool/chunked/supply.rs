//! How large a chunk is, making one, and giving empty ones back.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;

use super::chunks::{ChunkId, Class, LARGEST_CHUNK, MOST_CHUNKS, Sharing, Site};
use super::{Chunked, Want};
use crate::pool::Error;
use crate::storage::ComputeStorage;

const MIB: u64 = 1 << 20;
/// Drivers give out large buffers in multiples of this, so a chunk might as well have it all.
const GRANULE: u64 = 2 * MIB;
/// Under a limit of fewer granules than this, chunks are not rounded up.
const GRANULES_TO_ROUND: u64 = 128;
/// A shared chunk, in thousandths of the job. Where blocks cannot move, a survivor keeps its chunk
/// for good, so chunks are smaller and the device makes more of them.
const MOVABLE_SHARE: u64 = 30;
const FIXED_SHARE: u64 = 5;
/// No shared chunk is more than this fraction of the limit.
const LEAST_CHUNKS_IN_LIMIT: u64 = 16;
/// One search for empty chunks gives back at least this fraction of them, which pays for it.
const LEAST_GIVEN_BACK: usize = 32;

impl<S: ComputeStorage> Chunked<S> {
    pub(super) fn largest_chunk(&self) -> u64 {
        self.storage.max_buffer_size().min(self.largest_buffer) / self.unit * self.unit
    }

    /// The size of a chunk for many blocks. It grows with the job, so that chunks stay few and
    /// the unused end of the newest is a small part of the whole.
    pub(super) fn shared_size(&self, class: Class) -> u64 {
        let job = self
            .chunks
            .peak_used
            .min(self.chunks.used.saturating_mul(3));
        let share = if self.relocates {
            MOVABLE_SHARE
        } else {
            FIXED_SHARE
        };
        let size = match class {
            Class::Small => (job / 1024).clamp(2 * MIB, 8 * MIB),
            Class::Large => (job / 1000 * share).max(8 * MIB),
        };
        size.min(self.ledger.limit / LEAST_CHUNKS_IN_LIMIT)
    }

    /// Whether a block of `size` is too large to be given a new shared chunk.
    pub(super) fn needs_own_chunk(&self, size: u64) -> bool {
        let shared = self.shared_size(Class::of(size));
        match self.chunks.sharing {
            Sharing::Everywhere => size > shared / 2,
            Sharing::InSharedChunks => size > shared,
            Sharing::Nowhere => true,
        }
    }

    /// The size of the chunk to make for `want`, when there is room.
    pub(super) fn preferred_size(&self, want: &Want) -> u64 {
        self.rounded(if self.needs_own_chunk(want.size) {
            want.size
        } else {
            // Padding for its alignment can make a small block larger than its class's chunks.
            self.shared_size(want.class).max(want.size)
        })
    }

    /// The size of the chunk to make for `size` bytes, which some chunk can hold.
    pub(super) fn rounded(&self, size: u64) -> u64 {
        let is_coarse = self.chunks.sharing != Sharing::Nowhere
            && self.ledger.limit / GRANULE >= GRANULES_TO_ROUND;
        let step = if is_coarse {
            GRANULE.max(self.unit)
        } else {
            self.unit
        };
        size.next_multiple_of(step).min(self.largest_chunk())
    }

    /// The most bytes that a new chunk may lose in front of a block with this alignment.
    pub(super) fn padding(&self, align: u64) -> u64 {
        align.saturating_sub(self.unit) * u64::from(self.has_addresses)
    }

    /// Makes a chunk and returns its hole, or `None` if the device has no room.
    pub(super) fn create(
        &mut self,
        size: u64,
        class: Class,
        is_own: bool,
    ) -> Result<Option<Site>, Error> {
        if self.chunks.count() >= MOST_CHUNKS {
            return Ok(None);
        }
        let buffer = self.ledger.create_buffer(size, &mut self.storage);
        if let Err(Error::TooLarge { max, .. }) = buffer {
            self.largest_buffer = max.min(size - 1);
        }
        Ok(buffer?.map(|buffer| {
            let size = buffer.size().min(LARGEST_CHUNK) / self.unit * self.unit;
            let address = self.storage.buffer_address(&buffer);
            self.has_addresses |= address.is_some();
            let address = address.unwrap_or(0) / self.unit * self.unit;
            self.chunks.add(buffer, address, size, class, is_own)
        }))
    }

    /// Whether a chunk of `size` that is made for moved blocks counts as one block's own.
    pub(super) fn is_own_size(&self, size: u64, class: Class) -> bool {
        self.chunks.sharing == Sharing::Nowhere || size > self.rounded(self.shared_size(class))
    }

    /// Gives back empty chunks, the largest first, until `bytes` have gone or none is left that
    /// may go.
    pub(super) fn give_back(&mut self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let empty = self
            .chunks
            .empty()
            .iter()
            .map(|&id| (self.chunks.get(id).size, id));
        let mut largest: BinaryHeap<_> = empty.collect();
        let (least, mut gone, mut buffers) = (largest.len() / LEAST_GIVEN_BACK, 0, Vec::new());
        while (gone < bytes || buffers.len() < least)
            && let Some((size, id)) = largest.pop()
        {
            if self.may_release(id) {
                self.shelf
                    .clear_chunk(id, &mut self.chunks, &self.ledger.timeline);
                buffers.push(self.chunks.remove(id));
                gone += size;
            }
        }
        self.ledger.release_buffers(buffers, &mut self.storage);
    }

    /// Whether no work can be using an empty chunk, or else the storage must see to that itself.
    fn may_release(&mut self, id: ChunkId) -> bool {
        self.storage.fences().is_none()
            || self.chunks.sites(id).all(|site| {
                self.shelf
                    .mark(site, &self.chunks)
                    .is_some_and(|mark| self.ledger.timeline.has_passed(mark))
            })
    }
}
