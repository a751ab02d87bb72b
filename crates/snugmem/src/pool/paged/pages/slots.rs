//! How one space is cut into slots, and the state of each.
//!
//! ```text
//! granules  | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
//! slots     | 0             | 4 | 5 | 6     |    each is numbered by its first granule
//! pages       A               -   -   B
//! ```
//!
//! Mapping a page joins granules into one slot of its size, and unmapping parts them again.

use alloc::vec::Vec;
use core::iter;
use core::ops::{Index, IndexMut, Range};

use super::table::PageId;
use crate::placement::Mark;
use crate::pool::paged::grid::{Grid, Tier};
use crate::pool::timeline::Timeline;

/// Where one page is mapped, or a single granule that has none.
#[derive(Debug)]
pub(in crate::pool::paged) struct Slot {
    /// The granule after its last, where the next slot begins.
    end: u32,
    /// Each live or pending block adds one for each of its ends that is here, or one if it passes through.
    users: u32,
    /// The page mapped here, whose home may be elsewhere.
    pub page: Option<PageId>,
    /// Whether this is its page's home. Unless it sleeps, a slot in use always is.
    pub is_home: bool,
    pub is_on_host: bool,
    /// Whether waking must give it a page.
    pub is_asleep: bool,
    pub vacancy: Vacancy,
    /// The last free that touched it.
    last_use: Mark,
    /// Earlier frees by other lanes, one at most for each, where lanes shared the slot.
    earlier_uses: Vec<Mark>,
}

/// What becomes of a slot's page while no block is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pool::paged) enum Vacancy {
    /// It is idle.
    Fresh,
    /// It is idle, and no block has been freed here since the last sweep.
    #[cfg_attr(not(feature = "std"), expect(dead_code, reason = "only `Pool` sweeps"))]
    Stale,
    /// It stays: a block was freed here while its arena was frozen.
    Frozen,
}

// Records lie a power of two apart. If their size were one too, they would share few cache sets.
const _: () = assert!(!size_of::<Slot>().is_power_of_two());

impl Slot {
    fn bare(end: usize) -> Self {
        Self {
            end: u32::try_from(end).expect("a range has fewer than 2^32 granules"),
            users: 0,
            page: None,
            is_home: false,
            is_on_host: false,
            is_asleep: false,
            vacancy: Vacancy::Fresh,
            last_use: Mark::OPEN,
            earlier_uses: Vec::new(),
        }
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.end as usize
    }

    pub fn is_used(&self) -> bool {
        self.users > 0
    }

    /// Whether its contents must stay.
    pub fn is_kept(&self) -> bool {
        self.is_used() || self.vacancy == Vacancy::Frozen
    }

    /// The marks of the work that used these addresses, and the page while that was at home.
    pub fn uses(&self) -> impl Iterator<Item = Mark> {
        iter::once(self.last_use).chain(self.earlier_uses.iter().copied())
    }

    /// Whether all the work that used this slot is known to be finished.
    pub fn is_quiet(&self, timeline: &Timeline) -> bool {
        self.uses().all(|mark| timeline.has_passed(mark))
    }

    #[inline]
    fn vacate(&mut self, mark: Mark, vacancy: Vacancy, timeline: &Timeline) {
        self.users -= 1;
        self.vacancy = vacancy;
        if self.last_use != mark {
            self.add_use(mark, timeline);
        }
    }

    fn add_use(&mut self, mark: Mark, timeline: &Timeline) {
        let (last, mut newest) = (self.last_use, mark);
        if last.lane == mark.lane {
            newest.epoch = mark.epoch.max(last.epoch);
        } else if !timeline.has_passed(last) {
            self.earlier_uses.push(last);
        }
        self.earlier_uses.retain(|old| {
            if old.lane == mark.lane {
                newest.epoch = newest.epoch.max(old.epoch);
            }
            old.lane != mark.lane && !timeline.has_passed(*old)
        });
        self.last_use = newest;
    }
}

/// Both tables are by granule, and reach only as far as the range has been used.
#[derive(Debug)]
pub(in crate::pool::paged) struct Slots {
    pub tier: Tier,
    pub grid: Grid,
    /// The bytes of the slots that are their page's home.
    pub backed_bytes: u64,
    /// The slot that each granule is in.
    slot_of: Vec<u32>,
    /// Only the record of a slot's first granule counts.
    records: Vec<Slot>,
}

impl Slots {
    pub fn new(tier: Tier, grid: Grid) -> Self {
        Self {
            tier,
            grid,
            backed_bytes: 0,
            slot_of: Vec::new(),
            records: Vec::new(),
        }
    }

    /// The size of a slot, in granules.
    pub fn width(&self, slot: usize) -> usize {
        self[slot].end() - slot
    }

    pub fn bytes(&self, slot: usize) -> u64 {
        self.grid.bytes(self.width(slot))
    }

    /// The bytes of host memory that the slots which `run` touches must keep.
    pub fn spilled_bytes(&self, run: Range<usize>) -> u64 {
        let is_spilled = |slot: &Slot| slot.is_on_host && slot.is_home && slot.is_kept();
        let slots = self.touching(run).filter(|&at| is_spilled(&self[at]));
        slots.map(|at| self.bytes(at)).sum()
    }

    fn grow_to(&mut self, granules: usize) {
        for granule in self.records.len()..granules {
            self.records.push(Slot::bare(granule + 1));
            self.slot_of.push(granule as u32);
        }
    }

    #[inline]
    fn slot_of(&self, granule: usize) -> usize {
        self.slot_of[granule] as usize
    }

    /// The slots that a run of granules touches, lowest first.
    pub fn touching(&self, run: Range<usize>) -> impl Iterator<Item = usize> {
        let first = self.slot_of.get(run.start).map(|&slot| slot as usize);
        let end = run.end.min(self.records.len());
        let next = move |&slot: &usize| Some(self[slot].end()).filter(|&next| next < end);
        iter::successors(first.filter(|_| !run.is_empty()), next)
    }

    /// Every slot, lowest first.
    pub fn all(&self) -> impl Iterator<Item = usize> {
        self.touching(0..usize::MAX)
    }

    /// The slots that are their page's home, lowest first.
    pub fn homes(&self) -> impl Iterator<Item = usize> {
        self.all().filter(|&slot| self[slot].is_home)
    }

    /// Makes one slot of granules that have no page.
    pub fn join(&mut self, run: Range<usize>) {
        self.grow_to(run.end);
        self.records[run.start].end = run.end as u32;
        self.slot_of[run.clone()].fill(run.start as u32);
    }

    /// Undoes [`join`](Self::join), for a quiet slot that has neither a page nor a block.
    pub fn part(&mut self, slot: usize) {
        debug_assert!(self[slot].page.is_none() && !self[slot].is_used());
        for granule in slot..self[slot].end() {
            self.slot_of[granule] = granule as u32;
        }
        self.records[slot] = Slot::bare(slot + 1);
    }

    /// Counts a block in, if every slot that it touches is its page's home.
    #[inline(always)]
    pub fn occupy(&mut self, run: Range<usize>) -> bool {
        let (first, last) = (self.slot_of(run.start), self.slot_of(run.end - 1));
        let inside = self[first].end()..last;
        let are_homes = self[first].is_home && self[last].is_home;
        if !are_homes || !inside.is_empty() && !self.occupy_whole(inside) {
            return false;
        }
        self[first].users += 1;
        self[last].users += 1;
        true
    }

    fn occupy_whole(&mut self, run: Range<usize>) -> bool {
        let mut slot = run.start;
        while slot < run.end && self[slot].is_home {
            self[slot].users = 1;
            slot = self[slot].end();
        }
        if slot < run.end {
            self.change_each(run.start..slot, |slot| slot.users = 0);
        }
        slot == run.end
    }

    /// Counts a block out, and calls `note` with the page of each of its slots.
    #[inline]
    pub(super) fn vacate(
        &mut self,
        run: Range<usize>,
        mark: Mark,
        vacancy: Vacancy,
        timeline: &Timeline,
        mut note: impl FnMut(PageId),
    ) {
        let (first, last) = (self.slot_of(run.start), self.slot_of(run.end - 1));
        self[first].vacate(mark, vacancy, timeline);
        self[last].vacate(mark, vacancy, timeline);
        self[first].page.map(&mut note);
        self[last].page.map(&mut note);
        // The block had these slots to itself, so no other lane's work is left on them.
        self.change_each(self[first].end()..last, |slot| {
            (slot.users, slot.last_use, slot.vacancy) = (0, mark, vacancy);
            slot.page.map(&mut note);
        });
    }

    /// Gives every slot the vacancy that `change` says.
    pub fn change_vacancies(&mut self, mut change: impl FnMut(&Slot) -> Vacancy) {
        self.change_each(0..self.records.len(), |slot| slot.vacancy = change(slot));
    }

    /// Panics unless the slots tile the granules, and their users are the blocks on `runs`.
    pub fn check_invariants(&self, runs: impl Iterator<Item = Range<usize>>) {
        let mut users = alloc::vec![0; self.records.len()];
        for run in runs {
            let (first, last) = (self.slot_of(run.start), self.slot_of(run.end - 1));
            let inside = self.touching(self[first].end()..last);
            inside.chain([first, last]).for_each(|at| users[at] += 1);
        }
        for at in self.all() {
            let slot = &self[at];
            assert!((at..slot.end()).all(|granule| self.slot_of(granule) == at));
            assert_eq!(slot.users, users[at]);
            assert!(slot.is_home || slot.is_asleep || !slot.is_kept());
            assert!(slot.page.is_some() || slot.is_asleep || self.width(at) == 1);
            assert!(slot.page.is_some() || !slot.is_home && !slot.is_on_host);
        }
        let homes = self.homes().map(|at| self.bytes(at));
        assert_eq!(self.backed_bytes, homes.sum::<u64>());
    }

    /// `run` begins where a slot does.
    #[inline]
    fn change_each(&mut self, mut run: Range<usize>, mut change: impl FnMut(&mut Slot)) {
        while !run.is_empty() {
            let slot = &mut self[run.start];
            change(slot);
            run.start = slot.end();
        }
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, slot: usize) -> &Slot {
        &self.records[slot]
    }
}

impl IndexMut<usize> for Slots {
    #[inline]
    fn index_mut(&mut self, slot: usize) -> &mut Slot {
        &mut self.records[slot]
    }
}
