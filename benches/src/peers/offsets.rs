//! Allocators that only choose offsets in one range. They ignore streams, and hold the range up to
//! the highest end of any block.

use std::sync::Arc;

use crate::Result;
use crate::meter::{ALIGNMENT, Meter};
use crate::placement::{IntervalId, Lane, Mark, Placement};
use crate::replay::Allocator;

/// Counts the part of a range that has ever been used.
struct HighWater {
    meter: Arc<Meter>,
    end: u64,
}

impl HighWater {
    fn new(meter: &Arc<Meter>) -> Self {
        Self {
            meter: Arc::clone(meter),
            end: 0,
        }
    }

    #[inline]
    fn reach(&mut self, end: u64) {
        if end > self.end {
            self.meter.count_allocation(end - self.end);
            self.end = end;
        }
    }
}

/// Its offsets have 32 bits, so they count units of [`ALIGNMENT`] bytes.
pub struct OffsetAllocator(offset_allocator::Allocator, HighWater);

impl Allocator for OffsetAllocator {
    type Block = offset_allocator::Allocation;

    fn new(meter: &Arc<Meter>, _streams: usize) -> Result<Self> {
        let allocator = offset_allocator::Allocator::new(1 << 31);
        Ok(Self(allocator, HighWater::new(meter)))
    }

    #[inline]
    fn allocate(&mut self, bytes: u64, _stream: usize) -> Result<Self::Block> {
        let units = bytes.max(1).div_ceil(ALIGNMENT);
        let block = self.0.allocate(units.try_into()?).ok_or("it is full")?;
        self.1.reach((u64::from(block.offset) + units) * ALIGNMENT);
        Ok(block)
    }

    #[inline]
    fn free(&mut self, block: Self::Block) {
        self.0.free(block);
    }
}

/// snugmem's lowest layer, with one lane.
pub struct PlacementAlone(Placement, HighWater);

impl PlacementAlone {
    const MARK: Mark = Mark {
        lane: Lane(1),
        epoch: 1,
    };
}

impl Allocator for PlacementAlone {
    type Block = IntervalId;

    fn new(meter: &Arc<Meter>, _streams: usize) -> Result<Self> {
        let mut placement = Placement::new();
        let region = placement.add_region(0, ALIGNMENT << 31);
        placement.release(region, Self::MARK);
        Ok(Self(placement, HighWater::new(meter)))
    }

    #[inline]
    fn allocate(&mut self, bytes: u64, _stream: usize) -> Result<IntervalId> {
        let size = bytes.max(1).next_multiple_of(ALIGNMENT);
        let hole = self.0.best_fit(Self::MARK.lane, size, 1);
        let hole = hole.ok_or("it is full")?;
        let offset = self.0[hole].offset;
        self.1.reach(offset + size);
        Ok(self.0.take(hole, offset, size))
    }

    #[inline]
    fn free(&mut self, block: IntervalId) {
        self.0.release(block, Self::MARK);
    }
}
