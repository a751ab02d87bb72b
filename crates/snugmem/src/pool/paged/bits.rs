//! A set of slots, for which a run of 64 costs one operation.

use alloc::vec::Vec;
use core::iter;
use core::ops::Range;

#[derive(Debug, Default)]
pub(super) struct Bits(Vec<u64>);

impl Bits {
    pub(super) fn resize(&mut self, slots: usize) {
        self.0.resize(slots.div_ceil(64), 0);
    }

    #[inline]
    pub(super) fn contains(&self, slot: usize) -> bool {
        self.0[slot / 64] >> (slot % 64) & 1 == 1
    }

    #[inline]
    pub(super) fn set(&mut self, slot: usize, value: bool) {
        let word = &mut self.0[slot / 64];
        *word = *word & !(1 << (slot % 64)) | u64::from(value) << (slot % 64);
    }

    #[inline]
    pub(super) fn contains_all(&self, run: Range<usize>) -> bool {
        words(run).all(|(word, mask)| self.0[word] & mask == mask)
    }

    #[inline]
    pub(super) fn insert_all(&mut self, run: Range<usize>) {
        words(run).for_each(|(word, mask)| self.0[word] |= mask);
    }

    #[inline]
    pub(super) fn remove_all(&mut self, run: Range<usize>) {
        words(run).for_each(|(word, mask)| self.0[word] &= !mask);
    }

    /// How many slots are in both sets.
    pub(super) fn count_common(&self, other: &Self) -> u64 {
        let words = iter::zip(&self.0, &other.0);
        words.map(|(a, b)| u64::from((a & b).count_ones())).sum()
    }

    /// The slots in the set, lowest first.
    #[cfg(feature = "std")]
    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        self.runs().flatten()
    }

    /// The slots of `run` that are not in the set, lowest first.
    pub(super) fn missing(&self, run: Range<usize>) -> impl Iterator<Item = usize> {
        words(run).flat_map(|(word, mask)| {
            let mut bits = mask & !self.0[word];
            iter::from_fn(move || {
                let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
                bits &= bits - 1;
                Some(word * 64 + lowest as usize)
            })
        })
    }

    /// The runs of slots in the set, lowest first.
    #[cfg(feature = "std")]
    pub(super) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (end, mut start) = (self.0.len() * 64, 0);
        let gaps = (end > 0)
            .then(|| self.missing(0..end))
            .into_iter()
            .flatten();
        gaps.chain([end])
            .map(move |gap| core::mem::replace(&mut start, gap + 1)..gap)
            .filter(|run| !run.is_empty())
    }

    /// The slots of this set that are not in `other`, highest first.
    pub(super) fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> {
        iter::zip(&self.0, &other.0)
            .enumerate()
            .rev()
            .flat_map(|(word, (ours, theirs))| {
                let mut bits = ours & !theirs;
                iter::from_fn(move || {
                    let highest = bits.checked_ilog2()?;
                    bits ^= 1 << highest;
                    Some(word * 64 + highest as usize)
                })
            })
    }
}

/// Each word that `run` touches, with a mask of the run's bits in it. The run is not empty.
#[inline]
fn words(run: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let (first, last) = (run.start, run.end - 1);
    (first / 64..last / 64 + 1).map(move |word| {
        let from = if word == first / 64 {
            !0 << (first % 64)
        } else {
            !0
        };
        let to = if word == last / 64 {
            !0 >> (63 - last % 64)
        } else {
            !0
        };
        (word, from & to)
    })
}
