//! Where everything is, at one moment.

use rustc_hash::FxHashMap;

use crate::{Allocator, Error, Gpu, PoolId};

/// A run of addresses that has memory behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The device's number.
    pub device: usize,
    /// The first address.
    pub address: u64,
    /// The bytes of memory.
    pub bytes: u64,
    /// Whether it is for small blocks.
    pub is_small: bool,
    /// The private pool that it belongs to.
    pub pool: Option<PoolId>,
    /// In address order.
    pub blocks: Vec<LiveBlock>,
}

/// A block that has not been freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveBlock {
    /// Its address.
    pub address: u64,
    /// Its size, as asked for.
    pub requested_bytes: u64,
    /// Its size, rounded.
    pub bytes: u64,
    /// The handle of its stream.
    pub stream: u64,
}

impl<G: Gpu> Allocator<G> {
    /// Every device's segments, in address order.
    pub fn segments(&self) -> Vec<Segment> {
        let books = self.books();
        let mut segments = Vec::new();
        for device in self.opened() {
            let pools = books.accounts[device.number].pools.iter();
            let starts = pools.flat_map(|(&id, pool)| {
                pool.arena
                    .extents()
                    .into_iter()
                    .map(move |e| (e.address, id))
            });
            let owners: FxHashMap<u64, PoolId> = starts.collect();
            segments.extend(device.pool.extents().into_iter().map(|extent| Segment {
                device: device.number,
                address: extent.address,
                bytes: extent.size,
                is_small: extent.is_for_small_blocks,
                pool: owners.get(&extent.address).copied(),
                blocks: Vec::new(),
            }));
        }
        segments.sort_unstable_by_key(|segment| segment.address);
        let mut blocks: Vec<_> = books.blocks.iter().collect();
        blocks.sort_unstable_by_key(|&(address, _)| address);
        for (&address, block) in blocks {
            let after = segments.partition_point(|segment| segment.address <= address);
            let bytes = crate::stats::rounded(block.bytes);
            let below = segments[..after].last_mut();
            // A sleeping block has no memory behind it.
            let Some(segment) = below.filter(|it| address + bytes <= it.address + it.bytes) else {
                continue;
            };
            // A private pool that has ended may still have blocks.
            segment.pool = segment.pool.or(block.pool);
            segment.blocks.push(LiveBlock {
                address,
                requested_bytes: block.bytes,
                bytes,
                stream: block.stream,
            });
        }
        segments
    }

    /// The rounded size of a live block.
    ///
    /// # Errors
    ///
    /// When no live block has this address.
    pub fn size_of(&self, address: u64) -> Result<u64, Error> {
        Ok(crate::stats::rounded(self.books().block(address)?.bytes))
    }
}
