//! The chunks, and what lies in them.

use alloc::vec::Vec;

use slab::Slab;

use crate::placement::{Interval, IntervalId, Mark, Placement, lowest_start};
use crate::pool::BlockId;
use crate::storage::{StorageHandle, StorageUtilization};

/// A placement offset is a chunk's id, followed by this many bits. Those are the offset within the
/// chunk, plus the low bits of its address, so that the two are aligned alike.
const OFFSET_BITS: u32 = 42;
/// The greatest alignment of an address, and of an offset.
pub(super) const MOST_ALIGNED: [u64; 2] = [1 << 30, 1 << OFFSET_BITS];
pub(super) const LARGEST_CHUNK: u64 = (1 << OFFSET_BITS) - MOST_ALIGNED[0];
pub(super) const MOST_CHUNKS: usize = (1 << (64 - OFFSET_BITS)) - 1;

pub(super) type ChunkId = usize;

/// Small blocks have chunks of their own, so that a survivor keeps little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Small,
    Large,
}

/// Where several blocks may lie in one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    Everywhere,
    /// A block in a chunk made for one takes all of it. This is for blocks that cannot move: one
    /// that settled in the rest would keep the whole chunk.
    InSharedChunks,
    Nowhere,
}

/// An interval of one class's placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub(super) class: Class,
    pub(super) interval: IntervalId,
}

#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) buffer: StorageHandle,
    pub(super) size: u64,
    /// The room that its tenants need. Zero only when it has none.
    pub(super) used: u64,
    /// Whether it was made for one large block.
    pub(super) is_own: bool,
    first: Site,
    /// The placement offset of its first byte.
    start: u64,
    /// Its place in the list of empty chunks, while it is there.
    empty_at: usize,
}

/// What a taken interval holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tenant {
    /// A quarantined copy has this block at both ends, and may outlive it.
    pub(super) block: BlockId,
    /// The room that it needs, which may be less than its interval.
    pub(super) size: u64,
    pub(super) align: u64,
}

#[derive(Debug)]
pub(super) struct Chunks {
    table: Slab<Chunk>,
    placements: [Placement; 2],
    /// By class and interval. A taken interval with no tenant has been set aside.
    tenants: [Vec<Option<Tenant>>; 2],
    empty: Vec<ChunkId>,
    /// The sum of every chunk's `used`, and its peak.
    pub(super) used: u64,
    pub(super) peak_used: u64,
    /// The bytes that tenants' intervals have beyond what they need.
    pub(super) padding: u64,
    pub(super) sharing: Sharing,
}

impl Chunks {
    pub(super) fn new(sharing: Sharing) -> Self {
        Self {
            table: Slab::new(),
            placements: [Placement::new(), Placement::new()],
            tenants: [Vec::new(), Vec::new()],
            empty: Vec::new(),
            used: 0,
            peak_used: 0,
            padding: 0,
            sharing,
        }
    }

    pub(super) fn count(&self) -> usize {
        self.table.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.table.iter()
    }

    pub(super) fn empty(&self) -> &[ChunkId] {
        &self.empty
    }

    pub(super) fn get(&self, id: ChunkId) -> &Chunk {
        &self.table[id]
    }

    #[inline]
    pub(super) fn placement(&self, class: Class) -> &Placement {
        &self.placements[class as usize]
    }

    pub(super) fn placements_mut(&mut self) -> &mut [Placement] {
        &mut self.placements
    }

    #[inline]
    pub(super) fn interval(&self, site: Site) -> &Interval {
        &self.placement(site.class)[site.interval]
    }

    #[inline]
    pub(super) fn id_of(&self, site: Site) -> ChunkId {
        (self.interval(site).offset >> OFFSET_BITS) as usize
    }

    #[inline]
    pub(super) fn chunk_of(&self, site: Site) -> &Chunk {
        &self.table[self.id_of(site)]
    }

    pub(super) fn tenant(&self, site: Site) -> Option<Tenant> {
        *self.tenants[site.class as usize].get(site.interval.index())?
    }

    /// A chunk's intervals, in address order.
    pub(super) fn sites(&self, id: ChunkId) -> impl Iterator<Item = Site> {
        let Site { class, interval } = self.table[id].first;
        self.placement(class)
            .region(interval)
            .map(move |interval| Site { class, interval })
    }

    pub(super) fn resolve(&self, site: Site, size: u64) -> StorageHandle {
        let Chunk { buffer, start, .. } = self.chunk_of(site);
        let offset = buffer.offset() + (self.interval(site).offset - start);
        StorageHandle::new(buffer.id, StorageUtilization::Slice { offset, size })
    }

    /// Adds an empty chunk over the first `size` bytes of `buffer`, and returns its one hole.
    pub(super) fn add(
        &mut self,
        buffer: StorageHandle,
        address: u64,
        size: u64,
        class: Class,
        is_own: bool,
    ) -> Site {
        let id = self.table.vacant_key();
        let start = ((id as u64) << OFFSET_BITS) + address % MOST_ALIGNED[0];
        let placement = &mut self.placements[class as usize];
        let first = Site {
            class,
            interval: placement.add_region(start, size),
        };
        placement.release(first.interval, Mark::OPEN);
        self.table.insert(Chunk {
            buffer,
            size,
            used: 0,
            is_own,
            first,
            start,
            empty_at: self.empty.len(),
        });
        self.empty.push(id);
        first
    }

    /// Removes an empty chunk, and returns its buffer.
    pub(super) fn remove(&mut self, id: ChunkId) -> StorageHandle {
        self.unlist_empty(id);
        let Chunk { buffer, first, .. } = self.table.remove(id);
        self.placements[first.class as usize].remove_region(first.interval);
        buffer
    }

    /// Removes every chunk, of a pool that has ended.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = StorageHandle> {
        self.table.drain().map(|chunk| chunk.buffer)
    }

    /// Takes room for a block from the low end of a hole that it fits in.
    #[inline]
    pub(super) fn take(&mut self, hole: Site, size: u64, align: u64) -> Site {
        let interval = self.interval(hole);
        let start = lowest_start(interval, size, align).expect("the block fits the hole");
        let takes_all = match self.sharing {
            Sharing::Everywhere => false,
            Sharing::InSharedChunks => {
                self.chunk_of(hole).is_own && size >= self.chunk_of(hole).size / 4
            }
            Sharing::Nowhere => true,
        };
        let size = if takes_all {
            interval.end() - start
        } else {
            size
        };
        Site {
            interval: self.placements[hole.class as usize].take(hole.interval, start, size),
            ..hole
        }
    }

    /// Takes a whole hole out of use, and returns the mark to [`restore`](Self::restore) it with.
    pub(super) fn set_aside(&mut self, hole: Site) -> Mark {
        let interval = *self.interval(hole);
        self.placements[hole.class as usize].take(hole.interval, interval.offset, interval.size);
        interval.mark().expect("only a hole is set aside")
    }

    /// Makes a hole of a taken interval that has no tenant.
    #[inline]
    pub(super) fn restore(&mut self, site: Site, mark: Mark) {
        self.placements[site.class as usize].release(site.interval, mark);
    }

    #[inline]
    pub(super) fn occupy(&mut self, site: Site, tenant: Tenant) {
        let tenants = &mut self.tenants[site.class as usize];
        if tenants.len() <= site.interval.index() {
            tenants.resize(site.interval.index() + 1, None);
        }
        tenants[site.interval.index()] = Some(tenant);
        let id = self.id_of(site);
        if self.table[id].used == 0 {
            self.unlist_empty(id);
        }
        self.table[id].used += tenant.size;
        self.used += tenant.size;
        self.padding += self.interval(site).size - tenant.size;
    }

    /// Makes a hole of a tenant's interval, and returns the tenant.
    #[inline]
    pub(super) fn vacate(&mut self, site: Site, mark: Mark) -> Tenant {
        let tenant = self.tenants[site.class as usize][site.interval.index()].take();
        let (tenant, id) = (tenant.expect("the site has a tenant"), self.id_of(site));
        let chunk = &mut self.table[id];
        chunk.used -= tenant.size;
        self.used -= tenant.size;
        if chunk.used == 0 {
            chunk.empty_at = self.empty.len();
            self.empty.push(id);
        }
        self.padding -= self.interval(site).size - tenant.size;
        self.restore(site, mark);
        tenant
    }

    /// Panics unless each chunk's intervals cover it, and the sums agree with its tenants.
    pub(super) fn check_invariants(&self) {
        for class in [Class::Small, Class::Large] {
            let firsts = self.iter().map(|(_, chunk)| chunk.first);
            let firsts = firsts.filter(|first| first.class == class);
            (self.placement(class)).check_invariants(firsts.map(|first| first.interval));
        }
        let (mut all_used, mut padding) = (0, 0);
        for (id, chunk) in self.iter() {
            let (mut size, mut used) = (0, 0);
            for site in self.sites(id) {
                let interval = self.interval(site);
                size += interval.size;
                if let Some(tenant) = self.tenant(site) {
                    assert!(
                        interval.mark().is_none() && interval.offset.is_multiple_of(tenant.align)
                    );
                    used += tenant.size;
                    padding += interval.size - tenant.size;
                }
            }
            assert_eq!((size, used), (chunk.size, chunk.used));
            assert_eq!(used == 0, self.empty.get(chunk.empty_at) == Some(&id));
            all_used += used;
        }
        assert_eq!((all_used, padding), (self.used, self.padding));
    }

    #[inline]
    fn unlist_empty(&mut self, id: ChunkId) {
        let at = self.table[id].empty_at;
        self.empty.swap_remove(at);
        if let Some(&moved) = self.empty.get(at) {
            self.table[moved].empty_at = at;
        }
    }
}
