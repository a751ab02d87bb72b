//! One lane's holes, in order of size and then offset.
//!
//! ```text
//! summary  ..0100..          a bit for each word that is not zero
//! words    0010..01..        a bit for each bin that is not empty
//! roots      |     |         16 bins for each doubling of size
//!           hole  hole       each bin is a tree by (size, offset)
//!                 /  \
//!              hole  hole
//! ```
//!
//! The bitmaps find a bin in constant time, and most bins have one hole at most. The tree makes
//! the fit exact, which matters because tensor sizes repeat. It is a treap whose priorities are
//! hashed from the interval's id, so its depth is logarithmic in whatever order holes arrive.

use super::interval::{IntervalId, Intervals, Rank};

const STEP_BITS: u32 = 4;
pub(super) const BINS: usize = 64 << STEP_BITS;

#[derive(Debug)]
pub(super) struct Bins<Roots: ?Sized = [IntervalId]> {
    summary: u32,
    words: [u64; BINS / 64],
    /// With fewer than [`BINS`], the last bin has all the larger sizes too.
    roots: Roots,
}

/// A size's exponent, followed by the bits after its leading one. Monotonic in `size`.
#[inline]
fn bin_of(size: u64) -> usize {
    let zeros = (size | 1).leading_zeros();
    let step = (size << zeros << 1) >> (64 - STEP_BITS);
    ((63 - zeros as usize) << STEP_BITS) | step as usize
}

impl<const N: usize> Bins<[IntervalId; N]> {
    pub(super) const fn new() -> Self {
        Self {
            summary: 0,
            words: [0; BINS / 64],
            roots: [IntervalId::NONE; N],
        }
    }
}

impl Bins {
    #[inline(always)]
    fn bin_of(&self, size: u64) -> usize {
        bin_of(size).min(self.roots.len() - 1)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.summary == 0
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, intervals: &mut Intervals, hole: IntervalId) {
        let interval = &mut intervals[hole];
        (interval.smaller, interval.larger) = (IntervalId::NONE, IntervalId::NONE);
        let bin = self.bin_of(interval.size);
        self.words[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
        self.roots[bin] = match self.roots[bin].get() {
            None => hole,
            Some(root) => insert(intervals, root, hole),
        };
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, intervals: &mut Intervals, hole: IntervalId) {
        let interval = &intervals[hole];
        let bin = self.bin_of(interval.size);
        let root = self.roots[bin];
        if root != hole
            || interval.smaller != IntervalId::NONE
            || interval.larger != IntervalId::NONE
        {
            self.roots[bin] = remove(intervals, root, hole);
            return;
        }
        self.roots[bin] = IntervalId::NONE;
        self.words[bin / 64] &= !(1 << (bin % 64));
        self.summary &= !(u32::from(self.words[bin / 64] == 0) << (bin / 64));
    }

    /// The first hole whose rank is at least `rank`.
    #[inline(always)]
    pub(super) fn first_from(&self, intervals: &Intervals, rank: Rank) -> Option<IntervalId> {
        let bin = self.bin_of(rank.0);
        let (mut node, mut found) = (self.roots[bin], None);
        while node != IntervalId::NONE {
            if intervals[node].rank() >= rank {
                found = Some(node);
                node = intervals[node].smaller;
            } else {
                node = intervals[node].larger;
            }
        }
        if found.is_some() {
            return found;
        }
        let mut first = self.roots[self.next_bin(bin)?];
        while let Some(smaller) = intervals[first].smaller.get() {
            first = smaller;
        }
        Some(first)
    }

    /// The largest hole.
    pub(super) fn last(&self, intervals: &Intervals) -> Option<IntervalId> {
        let word = self.summary.checked_ilog2()? as usize;
        let mut last = self.roots[word * 64 + self.words[word].ilog2() as usize];
        while let Some(larger) = intervals[last].larger.get() {
            last = larger;
        }
        Some(last)
    }

    /// The first bin after `bin` that is not empty.
    #[inline(always)]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let later_bins = self.words[word] & (!1 << (bin % 64));
        if later_bins != 0 {
            return Some(word * 64 + later_bins.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << word)).trailing_zeros() as usize;
        Some(word * 64 + self.words.get(word)?.trailing_zeros() as usize)
    }
}

/// A parent's priority is never below its children's.
fn priority(id: IntervalId) -> u32 {
    let mixed = id.0.wrapping_mul(0x9e37_79b1);
    (mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b)
}

/// Adds `hole` to a tree, and returns the new root.
fn insert(intervals: &mut Intervals, root: IntervalId, hole: IntervalId) -> IntervalId {
    let rank = intervals[hole].rank();
    if root == IntervalId::NONE || priority(hole) > priority(root) {
        (intervals[hole].smaller, intervals[hole].larger) = divide(intervals, root, rank);
        return hole;
    }
    if rank < intervals[root].rank() {
        intervals[root].smaller = insert(intervals, intervals[root].smaller, hole);
    } else {
        intervals[root].larger = insert(intervals, intervals[root].larger, hole);
    }
    root
}

/// Takes `hole` out of a tree that has it, and returns the new root.
fn remove(intervals: &mut Intervals, root: IntervalId, hole: IntervalId) -> IntervalId {
    if root == hole {
        return join(intervals, intervals[hole].smaller, intervals[hole].larger);
    }
    if intervals[hole].rank() < intervals[root].rank() {
        intervals[root].smaller = remove(intervals, intervals[root].smaller, hole);
    } else {
        intervals[root].larger = remove(intervals, intervals[root].larger, hole);
    }
    root
}

/// Divides a tree into the holes below `rank` and the rest.
fn divide(intervals: &mut Intervals, root: IntervalId, rank: Rank) -> (IntervalId, IntervalId) {
    if root == IntervalId::NONE {
        (root, root)
    } else if intervals[root].rank() < rank {
        let (low, high) = divide(intervals, intervals[root].larger, rank);
        intervals[root].larger = low;
        (root, high)
    } else {
        let (low, high) = divide(intervals, intervals[root].smaller, rank);
        intervals[root].smaller = high;
        (low, root)
    }
}

/// Joins two trees, where all of `low` ranks below all of `high`.
fn join(intervals: &mut Intervals, low: IntervalId, high: IntervalId) -> IntervalId {
    if low == IntervalId::NONE {
        high
    } else if high == IntervalId::NONE {
        low
    } else if priority(low) > priority(high) {
        intervals[low].larger = join(intervals, intervals[low].larger, high);
        low
    } else {
        intervals[high].smaller = join(intervals, low, intervals[high].smaller);
        high
    }
}
