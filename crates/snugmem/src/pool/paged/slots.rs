//! The state of each slot in one address range.

use alloc::vec::Vec;
use core::ops::Range;

use super::bits::Bits;
use super::pages::PageId;
use crate::placement::Mark;
use crate::pool::timeline::Timeline;

/// Tables by slot. A block of many slots changes counts only at its two ends.
#[derive(Debug, Default)]
pub(super) struct Slots {
    /// The page mapped at each slot, whose home may be elsewhere.
    pub(super) mapped: Vec<Option<PageId>>,
    /// The slots that are the home of their page. Only these may be used.
    pub(super) backed: Bits,
    /// The slots that a live or pending block touches. Unless they sleep, all are backed.
    pub(super) used: Bits,
    /// The slots whose mapped page is in host memory.
    pub(super) on_host: Bits,
    /// The slots in which no block has been freed since the last sweep.
    pub(super) stale: Bits,
    /// How many blocks begin or end in each slot.
    ends: Vec<u32>,
    /// The last free that touched each slot.
    last_use: Vec<Mark>,
    /// Earlier frees by other lanes, one at most for each, where lanes shared the slot.
    earlier_uses: Vec<Vec<Mark>>,
}

impl Slots {
    pub(super) fn grow_to(&mut self, count: usize) {
        if count > self.mapped.len() {
            self.mapped.resize(count, None);
            self.backed.resize(count);
            self.used.resize(count);
            self.on_host.resize(count);
            self.stale.resize(count);
            self.ends.resize(count, 0);
            self.last_use.resize(count, Mark::OPEN);
            self.earlier_uses.resize(count, Vec::new());
        }
    }

    #[inline]
    pub(super) fn occupy(&mut self, run: Range<usize>) {
        self.ends[run.start] += 1;
        self.ends[run.end - 1] += 1;
        self.used.insert_all(run);
    }

    #[inline]
    pub(super) fn vacate(&mut self, run: Range<usize>, mark: Mark, timeline: &Timeline) {
        let (first, last) = (run.start, run.end - 1);
        self.stale.remove_all(run);
        if last - first > 1 {
            // The block had these slots to itself, so no other lane's work is left on them.
            self.used.remove_all(first + 1..last);
            self.last_use[first + 1..last].fill(mark);
        }
        for slot in [first, last] {
            self.ends[slot] -= 1;
            self.used.set(slot, self.ends[slot] > 0);
            if self.last_use[slot] != mark {
                self.add_use(slot, mark, timeline);
            }
        }
    }

    fn add_use(&mut self, slot: usize, mark: Mark, timeline: &Timeline) {
        let (last, earlier) = (&mut self.last_use[slot], &mut self.earlier_uses[slot]);
        let mut newest = mark;
        if last.lane == mark.lane {
            newest.epoch = mark.epoch.max(last.epoch);
        } else if !timeline.has_passed(*last) {
            earlier.push(*last);
        }
        earlier.retain(|old| {
            if old.lane == mark.lane {
                newest.epoch = newest.epoch.max(old.epoch);
            }
            old.lane != mark.lane && !timeline.has_passed(*old)
        });
        *last = newest;
    }

    /// The marks of the work that used this slot's addresses, and its page while that was at home.
    #[inline]
    pub(super) fn uses(&self, slot: usize) -> impl Iterator<Item = Mark> {
        core::iter::once(self.last_use[slot]).chain(self.earlier_uses[slot].iter().copied())
    }

    /// Whether all the work that used this slot is known to be finished.
    pub(super) fn is_quiet(&self, slot: usize, timeline: &Timeline) -> bool {
        self.uses(slot).all(|mark| timeline.has_passed(mark))
    }

    /// The slots whose page no block is using, highest first.
    pub(super) fn idle(&self) -> impl Iterator<Item = usize> {
        self.backed.without(&self.used)
    }
}
