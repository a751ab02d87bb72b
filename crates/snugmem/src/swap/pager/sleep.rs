//! Sleep and wake, for the spaces that swap.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use super::Pager;
use crate::storage::IoError;
use crate::swap::slot::{Rest, SlotId};
use crate::swap::state::Claim;

impl Pager {
    /// The host memory that putting `spaces` to sleep would have to pin. The flags say which are
    /// discarded.
    pub fn needed_to_sleep(&self, spaces: &[(Range<u64>, bool)]) -> u64 {
        let table = &self.shared.lock().table;
        let (discarded, frames) = table.without(spaces);
        let occupied = table.occupied - discarded;
        let pages = table.frames.count - frames + table.host_pages.count;
        let slack = u64::from(occupied > table.frames.count - frames);
        (occupied + slack).saturating_sub(pages) * self.page()
    }

    /// Takes the frames of `spaces`, on an idle device, and gives back all that no block has.
    pub fn sleep(&mut self, spaces: &[(Range<u64>, bool)]) -> Result<(), IoError> {
        for _ in 0..self.needed_to_sleep(spaces) / self.page() {
            self.shared.pin(|_| true)?;
        }
        let mut state = self.shared.lock();
        for (space, is_discarded) in spaces {
            let slots = state.table.put_to_sleep(space, *is_discarded);
            state.banished.extend(slots);
        }
        drop(state);
        while !self.shared.drive(|state| state.banished.is_empty())? {}
        self.trim(u64::MAX, &BTreeSet::new())
    }

    /// Admits the blocks of `spaces` again, and maps as many as there are frames for.
    pub fn wake(&mut self, spaces: &[Range<u64>], room: u64) -> Result<(), IoError> {
        let state = self.shared.lock();
        let slots = Vec::from_iter(spaces.iter().flat_map(|it| state.table.slots_in(it)));
        let is_discarded = |&&id: &&SlotId| state.table[id].rest == Rest::Discarded;
        let new = slots.iter().filter(is_discarded).count() as u64;
        drop(state);
        self.until_asking = 0;
        self.admit(new, slots.len() as u64, room)?;
        let mut state = self.shared.lock();
        let kept = Vec::from_iter(spaces.iter().flat_map(|it| state.table.wake(it)));
        drop(state);
        kept.into_iter().try_for_each(|it| self.gate().keep(it))?;
        let state = self.shared.lock();
        let is_away = |&id: &SlotId| state.table.get(id).is_some_and(|it| !it.is_mapped());
        let slots = slots.into_iter().filter(is_away);
        let claim = Claim::of(slots.take(state.table.frames.spare.len()));
        let claim = self.shared.hold(claim, state)?;
        self.shared.lock().release(&claim, None);
        Ok(())
    }
}
