//! Which hole a block should have. The smallest is not always a good one, since a block keeps
//! its whole chunk from being given back.

use super::chunks::{Class, Sharing, Site};
use super::{Chunked, Want};
use crate::placement::lowest_start;
use crate::pool::MemoryLock;
use crate::storage::ComputeStorage;

/// How many of the best-fitting holes are looked at for a good enough one.
const HOLES_TRIED: usize = 8;
/// A block over this fraction of the limit may find no room to be copied to. So it stays out of
/// a chunk in which it would leave more than [`UNMOVABLE_GAP`] of the limit unused.
const UNMOVABLE_BLOCK: u64 = 32;
const UNMOVABLE_GAP: u64 = 33;
/// Without relocation, the ends that blocks leave unused in their own chunks may add up to this
/// fraction of the live peak. An end under [`SLIGHT_PADDING`] of its block is always fine.
const PADDING_ALLOWED: u64 = 25;
const SLIGHT_PADDING: u64 = 32;

/// How good a use of a hole a block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    /// It lies in front of an aligned block that must have its buffer to itself.
    Barred,
    /// Its waste could not be undone: only rather than fail.
    Poor,
    /// Its waste can be undone by moving: only rather than give chunks back.
    Loose,
    Good,
}

impl<S: ComputeStorage> Chunked<S> {
    #[inline]
    pub(super) fn fit(&self, hole: Site, size: u64) -> Fit {
        let chunk = self.chunks.chunk_of(hole);
        if !chunk.is_own {
            return Fit::Good;
        }
        let (unused, limit) = (chunk.size - size, self.ledger.limit);
        let is_substantial = size >= chunk.size / 4;
        let is_good = match self.chunks.sharing {
            Sharing::Everywhere
                if size > limit / UNMOVABLE_BLOCK && unused > limit / UNMOVABLE_GAP =>
            {
                false
            }
            Sharing::Everywhere if chunk.used == 0 && !is_substantial => return Fit::Loose,
            Sharing::Everywhere => true,
            Sharing::InSharedChunks => {
                let is_slight = chunk.size <= self.rounded(size + size / SLIGHT_PADDING);
                let is_allowed =
                    self.chunks.padding + unused <= self.chunks.peak_used / PADDING_ALLOWED;
                is_slight || is_substantial && is_allowed
            }
            Sharing::Nowhere if chunk.used > 0 => return Fit::Barred,
            Sharing::Nowhere => unused <= chunk.size / 4,
        };
        if is_good { Fit::Good } else { Fit::Poor }
    }

    /// The smallest hole of `class` that is outside the locked buffers and at least a `least` fit.
    pub(super) fn find(
        &mut self,
        want: &Want,
        class: Class,
        lock: Option<&MemoryLock>,
        least: Fit,
    ) -> Option<Site> {
        // The last resort must not miss an aligned hole, however many others come before it.
        let tried = if least == Fit::Poor {
            usize::MAX
        } else {
            HOLES_TRIED
        };
        loop {
            let placement = self.chunks.placement(class);
            let is_locked = |hole| {
                lock.is_some_and(|lock| lock.is_locked(&self.chunks.chunk_of(hole).buffer.id))
            };
            let hole = placement
                .fits(want.lane, want.size)
                .take(tried)
                .filter(|&interval| {
                    lowest_start(&placement[interval], want.size, want.align).is_some()
                })
                .chain(placement.best_fit(want.lane, want.size, want.align))
                .map(|interval| Site { class, interval })
                .find(|&hole| is_locked(hole) || self.fit(hole, want.size) >= least)?;
            if !is_locked(hole) {
                return Some(hole);
            }
            self.shelf.put(hole, &mut self.chunks);
        }
    }
}
