//! Which offset a request gets: exact best fit, with holes merged as they are freed.
//!
//! ```text
//!           one region: intervals in address order, linked both ways
//! |-- taken --|---- hole ----|- hole -|-- taken --|------ hole ------|
//!                 lane 1        open                     lane 2
//! ```
//!
//! Every hole lies in a lane. A request from a lane may take that lane's holes and the open
//! ones. Placement is pure and deterministic, and never touches the memory that it divides.

#![forbid(unsafe_code)]

mod bins;
mod interval;
mod lanes;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::iter;
use core::ops::Index;

use bins::Bins;
pub(crate) use interval::{Interval, IntervalId, Lane, Mark};
use interval::{Intervals, Rank};
use lanes::LaneHoles;

/// Stands for a clean end that is too long to record. It is a multiple of any likely alignment.
const MOST_CLEAN: u32 = 0xc000_0000;

/// Regions that do not overlap, each cut into intervals.
///
/// Two holes of one lane never touch. When intervals are split or merged the lowest keeps its id, so
/// the id of a region's first interval names the region for good.
#[derive(Debug)]
pub(crate) struct Placement {
    intervals: Intervals,
    /// By lane; made when the lane first has a hole.
    lanes: Vec<Option<Box<LaneHoles>>>,
    /// Every lane but the open one that has holes, and some that no longer do.
    listed: Vec<Lane>,
    /// For the caller of [`open`](Self::open), to note how much of the lanes' progress it has told.
    pub(crate) advances_seen: u64,
}

impl Placement {
    pub(crate) const fn new() -> Self {
        Self {
            intervals: Intervals::new(),
            lanes: Vec::new(),
            listed: Vec::new(),
            advances_seen: 0,
        }
    }

    /// Adds a region as one taken interval, ready to be split or released.
    pub(crate) fn add_region(&mut self, offset: u64, size: u64) -> IntervalId {
        debug_assert!(size > 0 && offset.checked_add(size).is_some());
        self.intervals
            .add(offset, size, IntervalId::NONE, IntervalId::NONE)
    }

    /// Removes a region, whatever is in it.
    pub(crate) fn remove_region(&mut self, first: IntervalId) {
        let mut next = Some(first);
        while let Some(interval) = next {
            next = self.above(interval);
            if self[interval].mark().is_some() {
                self.unfile(interval);
            }
            self.intervals.remove(interval);
        }
    }

    /// The intervals of a region, in address order.
    pub(crate) fn region(&self, first: IntervalId) -> impl Iterator<Item = IntervalId> {
        iter::successors(Some(first), |&interval| self.above(interval))
    }

    /// The smallest hole that `lane` may take and that has `size` bytes, the lowest on a tie.
    ///
    /// If alignment rules that hole out, this gives the smallest that fits wherever it starts.
    #[inline(always)]
    pub(crate) fn best_fit(&self, lane: Lane, size: u64, align: u64) -> Option<IntervalId> {
        let best = self.first_from(lane, (size, 0))?;
        if lowest_start(&self[best], size, align).is_some() {
            return Some(best);
        }
        self.fits(lane, size.checked_add(align - 1)?).next()
    }

    /// The holes that `lane` may take and that have `size` bytes, best first.
    pub(crate) fn fits(&self, lane: Lane, size: u64) -> impl Iterator<Item = IntervalId> {
        iter::successors(self.first_from(lane, (size, 0)), move |&hole| {
            self.first_from(lane, (self[hole].size, self[hole].offset + 1))
        })
    }

    /// The largest hole that `lane` may take.
    pub(crate) fn largest(&self, lane: Lane) -> Option<IntervalId> {
        let last = |lane| self.bins(lane)?.last(&self.intervals);
        last(lane)
            .into_iter()
            .chain(last(Lane::OPEN))
            .max_by_key(|&hole| self[hole].rank())
    }

    /// Takes `size` bytes at `offset` out of a hole. What is left keeps the hole's mark.
    #[inline(always)]
    pub(crate) fn take(&mut self, hole: IntervalId, offset: u64, size: u64) -> IntervalId {
        let Interval { lane, epoch, .. } = self[hole];
        let mark = Mark { lane, epoch };
        let [low, high] = self[hole].clean.map(u64::from);
        let (start, end) = (self[hole].offset, self[hole].end());
        self.unfile(hole);
        let mut taken = hole;
        if offset > start {
            taken = self.split(hole, offset);
            self.file(hole, mark, [low, high.saturating_sub(end - offset)]);
        }
        if size < self[taken].size {
            let rest = self.split(taken, offset + size);
            self.file(
                rest,
                mark,
                [low.saturating_sub(offset + size - start), high],
            );
        }
        taken
    }

    /// Cuts a taken interval in two at `offset`, and returns the upper part.
    #[inline(always)]
    pub(crate) fn split(&mut self, interval: IntervalId, offset: u64) -> IntervalId {
        let whole = self[interval];
        debug_assert!(whole.lane == Lane::TAKEN && whole.offset < offset && offset < whole.end());
        let upper = self
            .intervals
            .add(offset, whole.end() - offset, interval, whole.above);
        if let Some(above) = whole.above.get() {
            self.intervals[above].below = upper;
        }
        self.intervals[interval].size = offset - whole.offset;
        self.intervals[interval].above = upper;
        upper
    }

    /// Turns a taken interval into a hole, and returns that hole.
    ///
    /// It swallows the holes beside it that its lane may take, open ones too: a lane must be able
    /// to use all its adjacent room for one request.
    #[inline(always)]
    pub(crate) fn release(&mut self, interval: IntervalId, mark: Mark) -> IntervalId {
        self.swallow(interval, mark, [0; 2])
    }

    /// The same, for addresses that nothing has used.
    pub(crate) fn release_clean(&mut self, interval: IntervalId, mark: Mark) -> IntervalId {
        self.swallow(interval, mark, [self[interval].size; 2])
    }

    /// `low` and `high` are the interval's clean ends.
    #[inline(always)]
    fn swallow(
        &mut self,
        mut interval: IntervalId,
        mut mark: Mark,
        [mut low, mut high]: [u64; 2],
    ) -> IntervalId {
        debug_assert!(self[interval].lane == Lane::TAKEN);
        while let Some(above) = self
            .above(interval)
            .filter(|&id| self[id].is_free_for(mark.lane))
        {
            mark.epoch = mark.epoch.max(self[above].epoch);
            let upper = (self[above].size, self[above].clean_ends());
            [low, high] = joined_ends((self[interval].size, [low, high]), upper);
            self.unfile(above);
            self.merge(interval, above);
        }
        while let Some(below) = self
            .below(interval)
            .filter(|&id| self[id].is_free_for(mark.lane))
        {
            mark.epoch = mark.epoch.max(self[below].epoch);
            let lower = (self[below].size, self[below].clean_ends());
            [low, high] = joined_ends(lower, (self[interval].size, [low, high]));
            self.unfile(below);
            self.merge(below, interval);
            interval = below;
        }
        self.file(interval, mark, [low, high]);
        interval
    }

    /// Gives a hole another mark, and returns the hole that it has become part of.
    pub(crate) fn remark(&mut self, hole: IntervalId, mark: Mark) -> IntervalId {
        self.unfile(hole);
        self.release(hole, mark)
    }

    /// Panics unless the regions that begin with `firsts` are whole, and an interval is in a lane's
    /// bins if and only if it is a hole of that lane.
    pub(crate) fn check_invariants(&self, firsts: impl Iterator<Item = IntervalId>) {
        let mut holes = Vec::new();
        for first in firsts {
            assert_eq!(self.below(first), None);
            for id in self.region(first) {
                let interval = &self[id];
                assert!(interval.size > 0);
                if let Some(above) = self.above(id) {
                    assert_eq!(self.below(above), Some(id));
                    assert_eq!(self[above].offset, interval.end());
                    assert!(interval.mark().is_none() || interval.lane != self[above].lane);
                }
                holes.extend(interval.mark().map(|mark| (mark.lane, interval.rank())));
            }
        }
        holes.sort_unstable();
        let filed = (0..self.lanes.len() as u32).map(Lane).flat_map(|lane| {
            let next = move |&hole: &IntervalId| {
                self.first_in(lane, (self[hole].size, self[hole].offset + 1))
            };
            let holes = iter::successors(self.first_in(lane, (0, 0)), next);
            holes.map(move |hole| (lane, self[hole].rank()))
        });
        assert_eq!(Vec::from_iter(filed), holes);
        self.check_listing();
    }

    #[inline]
    pub(crate) fn below(&self, interval: IntervalId) -> Option<IntervalId> {
        self[interval].below.get()
    }

    #[inline]
    pub(crate) fn above(&self, interval: IntervalId) -> Option<IntervalId> {
        self[interval].above.get()
    }

    #[inline]
    fn bins(&self, lane: Lane) -> Option<&Bins> {
        Some(&self.lanes.get(lane.index())?.as_ref()?.bins)
    }

    #[inline(always)]
    fn first_from(&self, lane: Lane, rank: Rank) -> Option<IntervalId> {
        match (self.first_in(lane, rank), self.first_in(Lane::OPEN, rank)) {
            (Some(own), Some(open)) if self[open].rank() < self[own].rank() => Some(open),
            (own, open) => own.or(open),
        }
    }

    #[inline(always)]
    fn first_in(&self, lane: Lane, rank: Rank) -> Option<IntervalId> {
        let bins = self.bins(lane).filter(|bins| !bins.is_empty())?;
        bins.first_from(&self.intervals, rank)
    }

    /// Makes a taken interval a hole, without merging.
    #[inline(always)]
    fn file(&mut self, interval: IntervalId, mark: Mark, clean: [u64; 2]) {
        let hole = &mut self.intervals[interval];
        (hole.lane, hole.epoch) = (mark.lane, mark.epoch);
        hole.clean = clean.map(|bytes| u32::try_from(bytes).unwrap_or(MOST_CLEAN));
        match self.lanes.get_mut(mark.lane.index()) {
            Some(Some(holes)) if holes.listed_at.is_some() => {
                holes.bins.insert(&mut self.intervals, interval)
            }
            _ => self.file_first(interval, mark.lane),
        }
    }

    /// Makes a hole a taken interval.
    #[inline(always)]
    fn unfile(&mut self, hole: IntervalId) {
        let lane = core::mem::replace(&mut self.intervals[hole].lane, Lane::TAKEN);
        let holes = self.lanes[lane.index()]
            .as_mut()
            .expect("a hole's lane has bins");
        holes.bins.remove(&mut self.intervals, hole);
    }

    /// Joins two taken intervals that touch.
    #[inline(always)]
    fn merge(&mut self, lower: IntervalId, upper: IntervalId) {
        let Interval { size, above, .. } = self[upper];
        self.intervals[lower].size += size;
        self.intervals[lower].above = above;
        if let Some(above) = above.get() {
            self.intervals[above].below = lower;
        }
        self.intervals.remove(upper);
    }
}

impl Index<IntervalId> for Placement {
    type Output = Interval;

    #[inline]
    fn index(&self, id: IntervalId) -> &Interval {
        &self.intervals[id]
    }
}

/// The clean ends of two intervals together, from the size and the clean ends of each.
#[inline(always)]
fn joined_ends((lower, below): (u64, [u64; 2]), (upper, above): (u64, [u64; 2])) -> [u64; 2] {
    [
        below[0] + if below[0] == lower { above[0] } else { 0 },
        above[1] + if above[1] == upper { below[1] } else { 0 },
    ]
}

/// `offset` rounded up to a multiple of `align`, which is a power of two.
#[inline]
pub(crate) fn align_up(offset: u64, align: u64) -> Option<u64> {
    Some(offset.checked_add(align - 1)? & !(align - 1))
}

/// The lowest aligned offset at which `size` bytes fit in `interval`.
#[inline]
pub(crate) fn lowest_start(interval: &Interval, size: u64, align: u64) -> Option<u64> {
    align_up(interval.offset, align)
        .filter(|&start| start <= interval.end() && interval.end() - start >= size)
}

/// The highest aligned offset at which `size` bytes fit in `interval`.
pub(crate) fn highest_start(interval: &Interval, size: u64, align: u64) -> Option<u64> {
    Some(interval.end().checked_sub(size)? & !(align - 1)).filter(|&start| start >= interval.offset)
}
