//! Holes in locked buffers, kept out of the search so that each is stepped over only once.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::Want;
use super::chunks::{ChunkId, Chunks, Class, Site};
use crate::placement::Mark;
use crate::pool::MemoryLock;
use crate::pool::timeline::Timeline;
use crate::storage::StorageId;

/// Class, size and offset.
type Key = (Class, u64, u64);

#[derive(Debug, Default)]
pub(super) struct Shelf {
    holes: BTreeMap<Key, (Site, Mark)>,
    /// The round of the lock that they were set aside for.
    round: Option<StorageId>,
    pub(super) bytes: u64,
}

fn key(chunks: &Chunks, site: Site) -> Key {
    (
        site.class,
        chunks.interval(site).size,
        chunks.interval(site).offset,
    )
}

impl Shelf {
    /// Returns the holes that `lock` may no longer cover.
    pub(super) fn follow(&mut self, lock: &MemoryLock, chunks: &mut Chunks, timeline: &Timeline) {
        if self.round.replace(lock.round()) != self.round {
            self.clear(chunks, timeline);
        }
    }

    pub(super) fn put(&mut self, hole: Site, chunks: &mut Chunks) {
        self.bytes += chunks.interval(hole).size;
        self.holes
            .insert(key(chunks, hole), (hole, chunks.set_aside(hole)));
    }

    /// The mark of an interval that is a hole, on the shelf or not.
    pub(super) fn mark(&self, site: Site, chunks: &Chunks) -> Option<Mark> {
        chunks
            .interval(site)
            .mark()
            .or_else(|| Some(self.holes.get(&key(chunks, site))?.1))
    }

    /// Returns the best fit for a request that has no lock.
    pub(super) fn offer(&mut self, want: &Want, chunks: &mut Chunks, timeline: &Timeline) {
        if let Some((&key, _)) = self.holes.range((want.class, want.size, 0)..).next() {
            self.restore(key, chunks, timeline);
        }
    }

    /// Returns the holes of one chunk.
    pub(super) fn clear_chunk(&mut self, id: ChunkId, chunks: &mut Chunks, timeline: &Timeline) {
        if !self.holes.is_empty() {
            let keys: Vec<Key> = chunks.sites(id).map(|site| key(chunks, site)).collect();
            keys.into_iter()
                .for_each(|key| self.restore(key, chunks, timeline));
        }
    }

    pub(super) fn clear(&mut self, chunks: &mut Chunks, timeline: &Timeline) {
        while let Some((&key, _)) = self.holes.first_key_value() {
            self.restore(key, chunks, timeline);
        }
    }

    fn restore(&mut self, key: Key, chunks: &mut Chunks, timeline: &Timeline) {
        if let Some((site, mark)) = self.holes.remove(&key) {
            self.bytes -= chunks.interval(site).size;
            chunks.restore(site, timeline.refresh(mark));
        }
    }
}
