//! Where everything is, at one moment.

use rustc_hash::FxHashMap;

use crate::gpu::State;
use crate::{Block, Gpu, PoolId};

/// A run of addresses that has memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The GPU's number.
    pub device: usize,
    /// The first address.
    pub address: u64,
    /// The bytes of memory.
    pub bytes: u64,
    /// Whether it is for small blocks.
    pub is_small: bool,
    /// The private pool that it belongs to.
    pub pool: PoolId,
    /// The handle of the stream that such a pool keeps it for.
    pub stream: u64,
    /// The first of the addresses that were reserved with it.
    pub space_address: u64,
    /// How many those are.
    pub space_bytes: u64,
    /// The unit of its pages.
    pub granule: u64,
}

impl Gpu {
    /// Shows `visit` each segment and its live blocks, in address order, under the GPU's lock.
    pub fn visit_segments(&self, mut visit: impl FnMut(&Segment, &[Block])) {
        let State { pool, table } = &*self.lock();
        let private = table.private_pools.0.iter().filter(|it| it.1.users > 0);
        let owners: FxHashMap<_, _> = private
            .flat_map(|(&id, it)| {
                (it.arenas.iter()).map(move |&(stream, arena)| (arena, (id, stream)))
            })
            .collect();
        let mut blocks = Vec::from_iter(table.blocks.values().map(|live| live.block));
        blocks.sort_unstable_by_key(|block| block.address);
        for found in pool.segments() {
            // A sleeping block has no memory behind it, or not behind all of it.
            let first = blocks.partition_point(|it| it.address < found.address);
            let end = found.address + found.size;
            let count = blocks[first..].partition_point(|it| it.address + it.bytes <= end);
            let blocks = &blocks[first..first + count];
            // A private pool that has ended may still have blocks.
            let ended = blocks.first().filter(|block| block.pool != PoolId::NONE);
            let owner =
                (owners.get(&found.arena).copied()).or(ended.map(|it| (it.pool, it.stream)));
            let (pool, stream) = owner.unwrap_or_default();
            let segment = Segment {
                device: self.number,
                address: found.address,
                bytes: found.size,
                is_small: found.is_small,
                pool,
                stream,
                space_address: found.space.start,
                space_bytes: found.space.end - found.space.start,
                granule: found.granule,
            };
            visit(&segment, blocks);
        }
    }

    /// Panics unless the pool is in order, and the table and the statistics agree with it.
    pub fn check_invariants(&self) {
        let State { pool, table } = &*self.lock();
        pool.check();
        let (counts, stats) = (pool.stats(), &table.stats);
        let bytes: u64 = table.blocks.values().map(|live| live.block.bytes).sum();
        assert_eq!(stats.requested_bytes[0].current, bytes);
        assert_eq!(stats.blocks[0].current, table.blocks.len() as u64);
        assert_eq!(stats.held_bytes[0].current, counts.held_bytes);
        assert!(bytes <= counts.live_bytes);
    }
}
