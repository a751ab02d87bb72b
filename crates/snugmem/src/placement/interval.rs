//! The records that placement keeps, in one table, linked by index.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

/// Names one interval for as long as it is neither merged away nor removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IntervalId(pub(super) u32);

impl IntervalId {
    /// The end of a list, or an empty tree.
    pub(super) const NONE: Self = Self(u32::MAX);

    /// Small, and unique among the intervals that exist, so it can index a table.
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }

    pub(super) fn get(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

/// Who may take a hole. The pools give each stream a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Lane(pub(crate) u32);

impl Lane {
    /// The lane of the holes that anyone may take.
    pub(crate) const OPEN: Self = Self(0);
    /// Stands in for the lane of an interval that is no hole.
    pub(super) const TAKEN: Self = Self(u32::MAX);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Who last used some memory, and when. It belongs to `lane` until that lane has passed `epoch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) lane: Lane,
    pub(crate) epoch: u64,
}

impl Mark {
    /// The mark of memory that no one is using.
    pub(crate) const OPEN: Self = Self {
        lane: Lane::OPEN,
        epoch: 0,
    };
}

/// A run of bytes that is either taken or a hole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval {
    pub(crate) offset: u64,
    /// Never zero.
    pub(crate) size: u64,
    /// For a hole, the latest epoch of all that was merged into it.
    pub(super) epoch: u64,
    pub(super) lane: Lane,
    /// For a hole, how many bytes at its low and its high end no unfinished work has used, though
    /// they carry its mark. It may be too few, and means nothing beyond the hole's size.
    pub(super) clean: [u32; 2],
    /// The intervals that touch this one in its region.
    pub(super) below: IntervalId,
    pub(super) above: IntervalId,
    /// For a hole, its children in its bin's tree.
    pub(super) smaller: IntervalId,
    pub(super) larger: IntervalId,
}

impl Interval {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }

    /// A hole's mark, or `None` for a taken interval.
    pub(crate) fn mark(&self) -> Option<Mark> {
        (self.lane != Lane::TAKEN).then_some(Mark {
            lane: self.lane,
            epoch: self.epoch,
        })
    }

    /// Whether this is a hole that `lane` may take.
    pub(crate) fn is_free_for(&self, lane: Lane) -> bool {
        self.lane == lane || self.lane == Lane::OPEN
    }

    /// The clean bytes at a hole's two ends. Both are its size if it is all clean.
    #[inline]
    pub(super) fn clean_ends(&self) -> [u64; 2] {
        let [low, high] = self.clean.map(u64::from);
        match self.lane == Lane::OPEN || low.max(high) >= self.size {
            true => [self.size; 2],
            false => [low, high],
        }
    }

    /// The order of holes: smaller first, then lower.
    pub(super) fn rank(&self) -> Rank {
        (self.size, self.offset)
    }
}

pub(super) type Rank = (u64, u64);

/// The table of intervals. Records are recycled, so it grows only with the most intervals at one time.
#[derive(Debug)]
pub(super) struct Intervals {
    records: Vec<Interval>,
    /// The unused records, linked through `above`.
    unused: IntervalId,
}

impl Intervals {
    pub(super) const fn new() -> Self {
        Self {
            records: Vec::new(),
            unused: IntervalId::NONE,
        }
    }

    /// Adds a taken interval. The caller links its neighbours to it.
    #[inline]
    pub(super) fn add(
        &mut self,
        offset: u64,
        size: u64,
        below: IntervalId,
        above: IntervalId,
    ) -> IntervalId {
        let (smaller, larger) = (IntervalId::NONE, IntervalId::NONE);
        let interval = Interval {
            offset,
            size,
            epoch: 0,
            lane: Lane::TAKEN,
            clean: [0; 2],
            below,
            above,
            smaller,
            larger,
        };
        if let Some(id) = self.unused.get() {
            self.unused = self[id].above;
            self[id] = interval;
            return id;
        }
        let id = u32::try_from(self.records.len())
            .ok()
            .and_then(|id| IntervalId(id).get());
        self.records.push(interval);
        id.expect("fewer than 2^32 intervals")
    }

    #[inline]
    pub(super) fn remove(&mut self, id: IntervalId) {
        self[id].above = self.unused;
        self.unused = id;
    }
}

impl Index<IntervalId> for Intervals {
    type Output = Interval;

    #[inline]
    fn index(&self, id: IntervalId) -> &Interval {
        &self.records[id.0 as usize]
    }
}

impl IndexMut<IntervalId> for Intervals {
    #[inline]
    fn index_mut(&mut self, id: IntervalId) -> &mut Interval {
        &mut self.records[id.0 as usize]
    }
}
