//! One range of addresses, and where its blocks and holes are.

use core::ops::Range;

use super::{ArenaId, Purpose};
use crate::placement::{Interval, IntervalId, Lane, Mark, Placement, lowest_start};
use crate::pool::paged::Want;
use crate::pool::paged::grid::{Grid, SpaceId};
use crate::pool::timeline::Timeline;

/// ```text
/// | block |  hole  |    block     | hole |      frontier: never used yet      |
/// ```
#[derive(Debug)]
pub(in crate::pool::paged) struct Space {
    pub arena: ArenaId,
    pub purpose: Purpose,
    pub grid: Grid,
    /// The space with the same arena and purpose that was reserved before this one.
    pub(super) older: Option<SpaceId>,
    /// Its offsets are addresses.
    placement: Placement,
    lowest: IntervalId,
    /// A taken interval, from a granule boundary to the end of the range. It is never empty.
    frontier: IntervalId,
}

/// Free addresses that a block could start in.
#[derive(Clone, Debug)]
pub(in crate::pool::paged) struct Room {
    pub addresses: Range<u64>,
    /// The hole that has them, or that they start in if they run on into the frontier.
    hole: Option<IntervalId>,
}

/// A place for a block.
#[derive(Clone, Debug)]
pub(in crate::pool::paged) struct Place {
    pub room: Room,
    pub start: u64,
}

impl Space {
    pub(super) fn new(arena: ArenaId, purpose: Purpose, grid: Grid, size: u64) -> Self {
        let mut placement = Placement::new();
        let frontier = placement.add_region(grid.address_of(0), size);
        Self {
            arena,
            purpose,
            grid,
            older: None,
            placement,
            lowest: frontier,
            frontier,
        }
    }

    #[inline]
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// All its addresses.
    pub fn range(&self) -> Range<u64> {
        self.grid.address_of(0)..self.placement[self.frontier].end()
    }

    /// The warm path: takes the best fit, if `occupy` accepts its granules.
    #[inline]
    pub fn take_best_fit(
        &mut self,
        &Want {
            lane, size, align, ..
        }: &Want,
        prefers_own: bool,
        occupy: impl FnOnce(Range<usize>) -> bool,
    ) -> Option<IntervalId> {
        let own = prefers_own.then(|| self.placement.own_fit(lane, size, align));
        let (hole, start) = own.flatten().or_else(|| {
            let hole = self.placement.best_fit(lane, size, align)?;
            Some((hole, lowest_start(&self.placement[hole], size, align)?))
        })?;
        occupy(self.grid.run(start, size)).then(|| self.placement.take(hole, start, size))
    }

    /// Takes a place whose slots have just been backed, up to the granule `reach`.
    ///
    /// If pages came with unfinished work, `inherited` covers it. The rest of the room gets that
    /// mark, since the block may share such a page with it.
    pub fn take(
        &mut self,
        Place { room, start }: &Place,
        size: u64,
        reach: usize,
        inherited: Option<Mark>,
    ) -> IntervalId {
        let end = self.grid.address_of(reach).min(room.addresses.end);
        let own = room.hole.and_then(|hole| self.placement[hole].mark());
        let mark = inherited.or(own).unwrap_or(Mark::OPEN);
        let hole = match room.hole {
            Some(hole) if end <= self.placement[hole].end() => match inherited {
                Some(mark) => self.placement.remark(hole, mark),
                None => hole,
            },
            _ => {
                let gained = self.frontier;
                self.frontier = self.placement.split(gained, end);
                let hole = self.placement.release_clean(gained, mark);
                inherited.map_or(hole, |mark| self.placement.remark(hole, mark))
            }
        };
        self.placement.take(hole, *start, size)
    }

    /// Makes a hole of a block's addresses, and returns the granules that they touch.
    #[inline]
    pub fn release(&mut self, block: IntervalId, mark: Mark) -> Range<usize> {
        let run = self.run_of(block);
        self.placement.release(block, mark);
        run
    }

    #[inline]
    pub fn run_of(&self, block: IntervalId) -> Range<usize> {
        let Interval { offset, size, .. } = self.placement[block];
        self.grid.run(offset, size)
    }

    /// Lets every lane have a part of a hole that no unfinished work has used.
    pub fn open_part(&mut self, hole: IntervalId, part: Range<u64>) {
        self.placement
            .open_part(hole, part.start, part.end - part.start);
    }

    pub fn open_holes(&mut self, timeline: &Timeline) {
        timeline.open_holes(&mut self.placement);
    }

    /// Lets `asker` have room that other lanes hold but never used. That at the top matters most,
    /// since the next page is mapped right above it.
    pub fn open_clean_ends(&mut self, asker: Lane) {
        let top = self.placement.below(self.frontier);
        let is_anothers = |&id: &IntervalId| {
            self.placement[id].mark().is_some() && !self.placement[id].is_free_for(asker)
        };
        if let Some(hole) = top.filter(is_anothers) {
            self.placement.open_ends_of(hole);
        }
        self.placement.open_clean_ends(asker);
    }

    /// The place of `size` bytes at `start`, if the lane of `now` may have them all. The holes
    /// that have them become one, with that mark.
    #[cfg(feature = "std")]
    pub fn place_at(&mut self, start: u64, size: u64, now: Mark) -> Option<Place> {
        let downwards = |&interval: &IntervalId| self.placement.below(interval);
        let first = core::iter::successors(Some(self.frontier), downwards)
            .find(|&interval| self.placement[interval].offset <= start)?;
        if first != self.frontier {
            self.placement[first].is_free_for(now.lane).then_some(())?;
            let hole = self.placement.remark(first, now);
            if !self.is_at_top(&self.placement[hole]) {
                let room = self.room_of(hole);
                return (start + size <= room.addresses.end).then_some(Place { room, start });
            }
        }
        let room = self.room_at_top(now.lane);
        (start + size <= room.addresses.end).then_some(Place { room, start })
    }

    /// The bytes below the frontier.
    pub fn spread(&self) -> u64 {
        self.placement[self.frontier].offset - self.grid.address_of(0)
    }

    #[cfg(feature = "std")]
    pub fn is_at_top(&self, interval: &Interval) -> bool {
        interval.end() == self.placement[self.frontier].offset
    }

    /// Whether a block that ends at `end` leaves the frontier where it is.
    pub fn is_below_frontier(&self, end: u64) -> bool {
        end <= self.placement[self.frontier].offset
    }

    pub fn room_of(&self, hole: IntervalId) -> Room {
        let interval = &self.placement[hole];
        Room {
            addresses: interval.offset..interval.end(),
            hole: Some(hole),
        }
    }

    /// All that `lane` may take above the last block.
    pub fn room_at_top(&self, lane: Lane) -> Room {
        let (placement, frontier) = (&self.placement, &self.placement[self.frontier]);
        let hole = placement
            .below(self.frontier)
            .filter(|&id| placement[id].is_free_for(lane));
        let start = hole.map_or(frontier.offset, |hole| placement[hole].offset);
        Room {
            addresses: start..frontier.end() - self.grid.bytes(1),
            hole,
        }
    }

    /// Its live and pending blocks, lowest first.
    pub fn blocks(&self) -> impl Iterator<Item = IntervalId> {
        let is_block =
            |&id: &IntervalId| id != self.frontier && self.placement[id].mark().is_none();
        self.placement.region(self.lowest).filter(is_block)
    }

    pub(super) fn check_invariants(&self) {
        self.placement.check_invariants([self.lowest].into_iter());
        assert_eq!(self.placement.above(self.frontier), None);
        assert!(self.placement[self.frontier].mark().is_none());
        assert_eq!(self.spread() % self.grid.bytes(1), 0);
    }
}
