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
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::iter;
use core::ops::Index;

use bins::Bins;
pub(crate) use interval::{Interval, IntervalId, Lane, Mark};
use interval::{Intervals, Rank};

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
}

#[derive(Debug)]
struct LaneHoles {
    bins: Bins,
    is_listed: bool,
    /// The epoch up to which this lane's holes were last opened.
    opened: u64,
}

impl Placement {
    pub(crate) const fn new() -> Self {
        Self {
            intervals: Intervals::new(),
            lanes: Vec::new(),
            listed: Vec::new(),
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

    /// Every lane but the open one that has holes, and perhaps some that have none.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.listed.iter().copied()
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
        self.unfile(hole);
        let mut taken = hole;
        if offset > self[hole].offset {
            taken = self.split(hole, offset);
            self.file(hole, mark);
        }
        if size < self[taken].size {
            let rest = self.split(taken, offset + size);
            self.file(rest, mark);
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
    pub(crate) fn release(&mut self, mut interval: IntervalId, mut mark: Mark) -> IntervalId {
        debug_assert!(self[interval].lane == Lane::TAKEN);
        while let Some(above) = self
            .above(interval)
            .filter(|&id| self[id].is_free_for(mark.lane))
        {
            mark.epoch = mark.epoch.max(self[above].epoch);
            self.unfile(above);
            self.merge(interval, above);
        }
        while let Some(below) = self
            .below(interval)
            .filter(|&id| self[id].is_free_for(mark.lane))
        {
            mark.epoch = mark.epoch.max(self[below].epoch);
            self.unfile(below);
            self.merge(below, interval);
            interval = below;
        }
        self.file(interval, mark);
        interval
    }

    /// Gives a hole another mark, and returns the hole that it has become part of.
    pub(crate) fn remark(&mut self, hole: IntervalId, mark: Mark) -> IntervalId {
        self.unfile(hole);
        self.release(hole, mark)
    }

    /// Opens every hole whose lane has passed its epoch. `passed` gives each lane's progress.
    ///
    /// A lane's holes are visited only when it has advanced, and those that stay behind were
    /// freed since its last fence. So each free pays for the visits to its hole.
    pub(crate) fn open(&mut self, passed: impl Fn(Lane) -> u64) {
        let mut listed = core::mem::take(&mut self.listed);
        listed.retain(|&lane| self.open_lane(lane, passed(lane)));
        self.listed = listed;
    }

    /// Returns whether the lane still has holes.
    fn open_lane(&mut self, lane: Lane, passed: u64) -> bool {
        if self.lane_mut(lane).opened != passed {
            let mut from = (0, 0);
            while let Some(hole) = self
                .bins(lane)
                .and_then(|b| b.first_from(&self.intervals, from))
            {
                from = (self[hole].size, self[hole].offset + 1);
                if self[hole].epoch <= passed {
                    self.remark(hole, Mark::OPEN);
                }
            }
        }
        let holes = self.lane_mut(lane);
        holes.opened = passed;
        holes.is_listed = !holes.bins.is_empty();
        holes.is_listed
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
        let is_listed = |lane| lane == Lane::OPEN || self.listed.contains(&lane);
        assert!(holes.iter().all(|&(lane, _)| is_listed(lane)));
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

    fn lane_mut(&mut self, lane: Lane) -> &mut LaneHoles {
        self.lanes[lane.index()]
            .as_mut()
            .expect("a listed lane has bins")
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
    fn file(&mut self, interval: IntervalId, mark: Mark) {
        (
            self.intervals[interval].lane,
            self.intervals[interval].epoch,
        ) = (mark.lane, mark.epoch);
        match self.lanes.get_mut(mark.lane.index()) {
            Some(Some(holes)) if holes.is_listed => {
                holes.bins.insert(&mut self.intervals, interval)
            }
            _ => self.file_first(interval, mark.lane),
        }
    }

    #[cold]
    fn file_first(&mut self, interval: IntervalId, lane: Lane) {
        if self.lanes.len() <= lane.index() {
            self.lanes.resize_with(lane.index() + 1, || None);
        }
        let holes = self.lanes[lane.index()].get_or_insert_with(|| {
            Box::new(LaneHoles {
                bins: Bins::new(),
                is_listed: false,
                opened: 0,
            })
        });
        holes.bins.insert(&mut self.intervals, interval);
        holes.is_listed = true;
        if lane != Lane::OPEN {
            self.listed.push(lane);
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
