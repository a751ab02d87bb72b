//! The slots that blocks occupy, and the pages that there are for them.
//!
//! A block is admitted only when there is a page, on the device or on the host, for every slot that
//! has a block, and one more to exchange them through. So a launch never runs out of memory.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::mem;
use core::ops::{Index, Range};

use super::blocks::{Blocks, Key};
use super::slot::{HostCopy, PageId, Pieces, Place, Rest, Slot, SlotId, pieces_in, slots_of};
use super::{Map, Work};
use crate::storage::Stream;

/// The pages of the device, which are frames, or those of the host.
#[derive(Debug, Default)]
pub(super) struct Stock {
    pub count: u64,
    /// Those that no slot has.
    pub spare: Vec<PageId>,
}

/// What a slot offers a new block, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Footing {
    Mapped,
    /// It must be mapped.
    Bare,
    /// Its other blocks must be fetched.
    Swapped,
    /// Unfinished work may read what a freed block had there, and must fault.
    Barred,
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    /// The size of every slot and page.
    pub(super) page: u64,
    pub(super) blocks: Blocks,
    /// A slot is here if and only if it has a live piece, a page or a hold.
    slots: Map<SlotId, Slot>,
    /// A slot is here if and only if it is unsaved.
    pub(super) unsaved: BTreeSet<SlotId>,
    /// The slots that take no block until a launch has finished.
    pub(super) barred: Map<SlotId, (Stream, Work)>,
    pub(super) frames: Stock,
    pub(super) host_pages: Stock,
    /// How many slots are occupied, asleep, and swapped.
    pub(super) occupied: u64,
    pub(super) sleeping: u64,
    pub(super) swapped: u64,
    pub(super) peak_swapped: u64,
    /// How many are not mapped on the device.
    unmapped: u64,
}

impl Stock {
    pub fn add(&mut self, page: PageId) {
        self.count += 1;
        self.spare.push(page);
    }
}

impl Table {
    pub(super) fn new(page: u64) -> Self {
        Self {
            page,
            ..Self::default()
        }
    }

    pub(super) fn get(&self, id: SlotId) -> Option<&Slot> {
        self.slots.get(&id)
    }

    /// In no order.
    pub(super) fn slots(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        self.slots.iter().map(|(&id, slot)| (id, slot))
    }

    /// The slots within `addresses`, in order.
    pub(super) fn slots_in(&self, addresses: &Range<u64>) -> Vec<SlotId> {
        let all = slots_of(addresses, self.page);
        let mut found = Vec::from_iter(self.slots.keys().copied().filter(|id| all.contains(id)));
        found.sort_unstable();
        found
    }

    /// For a change to its holds or its uses alone, after which it still has a live piece, a page or a hold.
    pub(super) fn get_mut(&mut self, id: SlotId) -> &mut Slot {
        self.slots.get_mut(&id).expect("it is held, or live")
    }

    /// Every other change to a slot goes through this, which takes back the pages that it has no use for.
    pub(super) fn change<T>(&mut self, id: SlotId, change: impl FnOnce(&mut Slot) -> T) -> T {
        let slot = self.slots.entry(id).or_insert_with(|| {
            self.unmapped += 1;
            Slot::default()
        });
        self.unmapped -= u64::from(slot.place != Place::Mapped);
        self.occupied -= u64::from(slot.is_occupied());
        self.sleeping -= u64::from(slot.rest != Rest::Awake);
        self.swapped -= u64::from(slot.is_swapped());
        if slot.place == Place::Unsaved {
            self.unsaved.remove(&id);
        }
        let result = change(slot);
        if slot.live == 0 {
            slot.rest = Rest::Awake;
        }
        if !slot.is_occupied() {
            slot.contents = 0;
        }
        if slot.place == Place::Unsaved && slot.contents == 0 {
            slot.place = Place::Standby;
        }
        let is_at_rest = matches!(slot.place, Place::Away | Place::Standby | Place::Unsaved);
        if is_at_rest && slot.live == 0 {
            slot.place = Place::Away;
            self.frames.spare.extend(slot.frame.take());
        }
        if is_at_rest && slot.contents == 0 || slot.place == Place::Mapped && slot.live == 0 {
            (self.host_pages.spare).extend(slot.copy.take().map(|copy| copy.page));
        }
        if slot.place == Place::Unsaved {
            self.unsaved.insert(id);
        }
        self.occupied += u64::from(slot.is_occupied());
        self.sleeping += u64::from(slot.rest != Rest::Awake);
        self.swapped += u64::from(slot.is_swapped());
        self.peak_swapped = self.peak_swapped.max(self.swapped);
        if slot.place == Place::Away && slot.live == 0 && slot.holds == 0 {
            self.slots.remove(&id);
        } else {
            self.unmapped += u64::from(slot.place != Place::Mapped);
        }
        result
    }

    pub(super) fn is_all_mapped(&self) -> bool {
        self.unmapped == 0 && self.sleeping == 0 && self.barred.is_empty()
    }

    /// Whether there would be pages enough if every mapped slot had a block.
    pub(super) fn can_fill_mapped(&self) -> bool {
        self.sleeping == 0 && (self.unmapped == 0 || self.unmapped < self.host_pages.count)
    }

    pub(super) fn add_block(&mut self, addresses: &Range<u64>, is_small: bool) -> Key {
        let key = self.blocks.add(addresses, is_small);
        for id in slots_of(addresses, self.page).filter(|_| !is_small) {
            let pieces = self.pieces(id, addresses);
            self.change(id, |slot| slot.live |= pieces);
        }
        key
    }

    /// In a frozen arena the block's contents are kept, since a graph may use them again.
    ///
    /// `last` is the last launch on its stream, if that is unfinished. Any up to there may reach the
    /// block unannounced, and must find its bytes or a fault. So a slot stays as it is until then,
    /// or if it has lost those bytes, takes no block.
    pub(super) fn remove_block(
        &mut self,
        address: u64,
        is_frozen: bool,
        last: Option<(Stream, Work)>,
    ) -> Option<(Key, Range<u64>)> {
        let block = self.blocks.remove(address, is_frozen)?;
        let addresses = address..block.end;
        for id in slots_of(&addresses, self.page).filter(|_| !block.is_small) {
            let own = self.pieces(id, &addresses);
            let others = self.pieces_beside(id, &addresses);
            let is_held = block.is_kept && self[id].rest == Rest::Awake;
            let is_lost = self.change(id, |slot| {
                slot.frozen |= if is_frozen { own } else { 0 };
                slot.live = others | slot.frozen;
                slot.holds -= u32::from(is_held);
                match last {
                    Some(launch) => slot.uses.add(launch),
                    None => slot.contents &= slot.live,
                }
                if last.is_some() && slot.place == Place::Changing {
                    slot.contents |= own;
                }
                slot.live == 0 && !slot.is_mapped()
            });
            if is_lost {
                self.barred.extend(last.map(|launch| (id, launch)));
            }
        }
        Some((block.key, addresses))
    }

    /// Drops the contents of the freed blocks within `addresses`, and returns the slots there.
    pub(super) fn thaw(&mut self, addresses: &Range<u64>) -> Vec<SlotId> {
        self.blocks.thaw(addresses);
        let slots = self.slots_in(addresses);
        for &id in &slots {
            let live = self.pieces_of_blocks(id);
            self.change(id, |slot| {
                (slot.frozen, slot.live, slot.contents) = (0, live, slot.contents & live)
            });
        }
        slots
    }

    /// Has a block hold its slots until its free, unless it does so or has been freed.
    pub(super) fn keep(&mut self, address: u64) {
        let is_awake = |id| self.get(id).is_some_and(|it| it.rest == Rest::Awake);
        if is_awake(address / self.page)
            && let Some(block) = self.blocks.get_mut(address).filter(|it| !it.is_kept)
        {
            block.is_kept = true;
            for id in slots_of(&(address..block.end), self.page) {
                self.change(id, |slot| slot.holds += 1);
            }
        }
    }

    /// Puts the slots of `space` to sleep, and returns them. Kept blocks let go meanwhile.
    pub(super) fn put_to_sleep(&mut self, space: &Range<u64>, is_discarded: bool) -> Vec<SlotId> {
        for block in self.kept_in(space, Rest::Awake) {
            slots_of(&block, self.page).for_each(|id| self.change(id, |slot| slot.holds -= 1));
        }
        let slots = self.slots_in(space);
        for &id in &slots {
            self.change(id, |slot| {
                let is_discarded = is_discarded || slot.rest == Rest::Discarded;
                slot.rest = if is_discarded {
                    Rest::Discarded
                } else {
                    Rest::Saved
                };
            });
        }
        slots
    }

    /// Wakes the slots of `space`, and returns the addresses of the blocks to keep again.
    pub(super) fn wake(&mut self, space: &Range<u64>) -> Vec<u64> {
        let kept = [Rest::Saved, Rest::Discarded].map(|rest| self.kept_in(space, rest));
        let kept = Vec::from_iter(kept.into_iter().flatten().map(|it| it.start));
        for &address in &kept {
            self.blocks.get_mut(address).expect("it is live").is_kept = false;
        }
        for id in self.slots_in(space) {
            self.change(id, |slot| slot.rest = Rest::Awake);
        }
        kept
    }

    fn kept_in(&self, space: &Range<u64>, rest: Rest) -> Vec<Range<u64>> {
        let kept = self
            .blocks
            .touching(space.clone())
            .filter(|it| it.1.is_kept);
        let kept = kept.map(|(extent, _)| extent);
        Vec::from_iter(kept.filter(|it| self[it.start / self.page].rest == rest))
    }

    /// How many occupied slots and how many frames there would be less, once `spaces` slept and
    /// idle frames had gone. The flags say which are discarded.
    pub(super) fn without(&self, spaces: &[(Range<u64>, bool)]) -> (u64, u64) {
        let (mut discarded, mut frames) = (0, self.frames.spare.len() as u64);
        for (id, slot) in self.slots() {
            let space = spaces.iter().find(|it| it.0.contains(&(id * self.page)));
            discarded += u64::from(slot.is_occupied() && space.is_some_and(|it| it.1));
            frames += u64::from(slot.frame.is_some() && (space.is_some() || slot.live == 0));
        }
        (discarded, frames)
    }

    /// The slots that would have no frame, with `more` that are occupied and `fewer` frames.
    pub(super) fn frames_lacking(&self, more: u64, fewer: u64) -> u64 {
        (self.occupied + more + fewer).saturating_sub(self.frames.count)
    }

    /// The host pages that would then be lacking.
    pub(super) fn pages_lacking(&self, more: u64, fewer: u64) -> u64 {
        match self.frames_lacking(more, fewer) {
            0 => 0,
            beyond => (beyond + 1).saturating_sub(self.host_pages.count),
        }
    }

    /// Takes a host page out of the stock, if the blocks can do without one and `fewer` frames.
    pub(super) fn take_needless_host_page(&mut self, fewer: u64) -> Option<PageId> {
        self.host_pages.count = self.host_pages.count.checked_sub(1)?;
        let page = (self.pages_lacking(0, fewer) == 0)
            .then(|| self.take_host_page())
            .flatten();
        self.host_pages.count += u64::from(page.is_none());
        page
    }

    /// Every page, on the device or on the host.
    pub(super) fn pages(&self) -> impl Iterator<Item = PageId> {
        let copies = self
            .slots
            .values()
            .filter_map(|it| Some(it.copy.as_ref()?.page));
        let spare = self.frames.spare.iter().chain(&self.host_pages.spare);
        (self.slots.values().filter_map(|it| it.frame))
            .chain(copies)
            .chain(spare.copied())
    }

    /// The addresses within `space` that are awake and have a block or a page, with neighbours joined.
    pub fn segments(&self, space: &Range<u64>) -> Vec<Range<u64>> {
        let mut slots = self.slots_in(space);
        slots.retain(|&id| self[id].rest == Rest::Awake);
        let runs = slots.chunk_by(|a, b| a + 1 == *b);
        runs.map(|run| run[0] * self.page..(run[run.len() - 1] + 1) * self.page)
            .collect()
    }

    /// With `is_tight`, all that counts is whether the slot needs one page more.
    pub fn footing(&self, id: SlotId, is_tight: bool) -> Footing {
        match self.get(id) {
            _ if self.barred.contains_key(&id) => Footing::Barred,
            Some(slot) if is_tight && slot.live != 0 => Footing::Mapped,
            _ if is_tight => Footing::Bare,
            Some(slot) if slot.is_swapped() => Footing::Swapped,
            Some(slot) if slot.place == Place::Mapped => Footing::Mapped,
            _ => Footing::Bare,
        }
    }

    /// Gives a slot a host page, unless it has one. Says whether it has one now.
    pub(super) fn give_copy(&mut self, id: SlotId) -> bool {
        if self[id].copy.is_some() {
            return true;
        }
        let Some(page) = self.take_host_page() else {
            return false;
        };
        let (saved, digests) = (0, None);
        let slot = self.slots.get_mut(&id).expect("it was just read");
        slot.copy = Some(HostCopy {
            page,
            saved,
            digests,
        });
        true
    }

    /// A spare host page, or else that of the mapped slot which gains least from its copy.
    fn take_host_page(&mut self) -> Option<PageId> {
        self.host_pages.spare.pop().or_else(|| {
            let donors = self
                .slots()
                .filter(|(_, it)| it.place == Place::Mapped && it.copy.is_some());
            let (id, _) =
                donors.min_by_key(|&(id, it)| (it.was_clean, Reverse(it.last_use), id))?;
            self.change(id, |slot| slot.copy.take().map(|copy| copy.page))
        })
    }

    /// Takes the frame of a slot on standby.
    pub(super) fn take_frame(&mut self, id: SlotId) {
        let frame = self.change(id, |slot| {
            assert_eq!(mem::replace(&mut slot.place, Place::Away), Place::Standby);
            slot.frame.take()
        });
        self.frames.spare.extend(frame);
    }

    pub(super) fn check_invariants(&self) {
        let (mut frames, mut copies) = (self.frames.spare.clone(), self.host_pages.spare.clone());
        for (id, slot) in self.slots() {
            slot.check_invariants();
            assert_eq!(slot.live, self.pieces_of_blocks(id) | slot.frozen);
            frames.extend(slot.frame);
            copies.extend(slot.copy.as_ref().map(|copy| copy.page));
        }
        for (mut pages, stock) in [(frames, &self.frames), (copies, &self.host_pages)] {
            pages.sort_unstable();
            assert!(pages.is_sorted_by(|a, b| a < b), "a page has one owner");
            assert_eq!(pages.len() as u64, stock.count);
        }
        let count = |is: fn(&Slot) -> bool| self.slots.values().filter(|it| is(it)).count() as u64;
        assert_eq!(self.occupied, count(Slot::is_occupied));
        assert_eq!(self.sleeping, count(|slot| slot.rest != Rest::Awake));
        assert_eq!(self.swapped, count(Slot::is_swapped));
        assert_eq!(self.unmapped, count(|slot| slot.place != Place::Mapped));
        assert_eq!(
            self.unsaved.len() as u64,
            count(|it| it.place == Place::Unsaved)
        );
        for (extent, block) in (self.blocks.touching(0..u64::MAX)).filter(|it| !it.1.is_small) {
            let is_awake = self[extent.start / self.page].rest == Rest::Awake;
            let least = u32::from(block.is_kept && is_awake);
            assert!(slots_of(&extent, self.page).all(|id| self[id].holds >= least));
        }
    }

    /// The pieces of a slot that `addresses` touch, which must be some.
    fn pieces(&self, id: SlotId, addresses: &Range<u64>) -> Pieces {
        let base = id * self.page;
        let within = addresses.start.saturating_sub(base)..self.page.min(addresses.end - base);
        pieces_in(within, self.page)
    }

    /// As [`pieces_of_blocks`](Self::pieces_of_blocks), just after the block at `addresses` has gone.
    fn pieces_beside(&self, id: SlotId, addresses: &Range<u64>) -> Pieces {
        let was_whole = addresses.start <= id * self.page && (id + 1) * self.page <= addresses.end;
        if was_whole {
            0
        } else {
            self.pieces_of_blocks(id)
        }
    }

    fn pieces_of_blocks(&self, id: SlotId) -> Pieces {
        let touching = self.blocks.touching(id * self.page..(id + 1) * self.page);
        touching.fold(0, |all, (extent, _)| all | self.pieces(id, &extent))
    }
}

impl Index<SlotId> for Table {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[&id]
    }
}
