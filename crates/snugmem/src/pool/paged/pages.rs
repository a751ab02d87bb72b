//! The pages of one size, the spaces that they back, and every driver call on them.
//!
//! A page stays mapped at each slot that it has served, until that slot needs another page. Only
//! one of those slots, its home, may use it. Moving a page's home between them is bookkeeping, so
//! a step that repeats makes no driver call.
//!
//! ```text
//! slots   | 0 | 1 | 2 | 3 | 4 |       == home
//!           ‖   |   ‖       ‖         -- mapped, but not to be used
//! pages     A   B   C       B
//! ```

use alloc::vec::Vec;

use slab::Slab;

use super::ArenaId;
use super::space::Space;
use crate::placement::Lane;
use crate::pool::Stats;
use crate::pool::timeline::Timeline;
use crate::storage::{IoError, VirtualMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageId(u32);

/// A slot of one arena's space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotId {
    pub(super) arena: ArenaId,
    pub(super) slot: usize,
}

#[derive(Debug)]
struct Page<P> {
    memory: P,
    /// The work that used the page is covered by its home's marks. A page with none is idle.
    home: Option<SlotId>,
    mappings: Vec<SlotId>,
}

/// All the pages of one size. An idle one can back any slot of any of the tier's spaces.
pub(super) struct Tier<D: VirtualMemory> {
    pub(super) page_size: u64,
    /// By arena; reserved at the arena's first request.
    pub(super) spaces: Vec<Option<Space<D::Range>>>,
    pages: Slab<Page<D::Page>>,
    /// The pages with no home: those just made, and those that the driver would not take back.
    homeless: Vec<PageId>,
}

/// What a block that takes an idle page would find on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leftover {
    Nothing,
    /// Unfinished work of the block's own stream, which runs first.
    OwnWork,
}

impl<D: VirtualMemory> Tier<D> {
    pub(super) fn new(page_size: u64) -> Self {
        Self {
            page_size,
            spaces: Vec::new(),
            pages: Slab::new(),
            homeless: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn space(&self, arena: ArenaId) -> &Space<D::Range> {
        self.spaces[arena.index()]
            .as_ref()
            .expect("the arena has a space")
    }

    #[inline]
    pub(super) fn space_mut(&mut self, arena: ArenaId) -> &mut Space<D::Range> {
        self.spaces[arena.index()]
            .as_mut()
            .expect("the arena has a space")
    }

    #[inline]
    pub(super) fn home(&self, page: PageId) -> Option<SlotId> {
        self.pages[page.index()].home
    }

    /// Whether `page` is idle and `heir` may have it now. The open lane stands for anyone.
    #[inline]
    pub(super) fn offer(&self, page: PageId, heir: Lane, timeline: &Timeline) -> Option<Leftover> {
        let Some(home) = self.home(page) else {
            return Some(Leftover::Nothing);
        };
        let space = self.space(home.arena);
        if space.is_frozen || space.slots.used.contains(home.slot) {
            return None;
        }
        let mut unfinished = space
            .slots
            .uses(home.slot)
            .filter(|&mark| !timeline.has_passed(mark));
        unfinished.try_fold(Leftover::Nothing, |_, mark| {
            (mark.lane == heir).then_some(Leftover::OwnWork)
        })
    }

    /// The idle pages that `heir` may have now, those at high addresses first: best fit favours
    /// low addresses, so these are the least likely to be wanted where they are.
    pub(super) fn idle(
        &self,
        heir: Lane,
        timeline: &Timeline,
    ) -> impl Iterator<Item = (PageId, Leftover)> {
        let spaces = self
            .spaces
            .iter()
            .flatten()
            .filter(|space| !space.is_frozen);
        let at_home = spaces.flat_map(|s| s.slots.idle().filter_map(|slot| s.slots.mapped[slot]));
        let pages = self.homeless.iter().copied().chain(at_home);
        pages.filter_map(move |page| Some((page, self.offer(page, heir, timeline)?)))
    }

    /// Makes `slot`, where `page` is mapped, its home.
    #[inline]
    pub(super) fn move_home(&mut self, page: PageId, slot: SlotId) {
        match self.pages[page.index()].home.replace(slot) {
            Some(old) => self.space_mut(old.arena).slots.backed.set(old.slot, false),
            None => self.forget_homeless(page),
        }
        self.space_mut(slot.arena).slots.backed.set(slot.slot, true);
    }

    fn forget_homeless(&mut self, page: PageId) {
        if let Some(at) = self.homeless.iter().rposition(|&other| other == page) {
            self.homeless.swap_remove(at);
        }
    }

    pub(super) fn create(&mut self, device: &mut D, counts: &mut Stats) -> Result<PageId, IoError> {
        let memory = device.create_page(self.page_size)?;
        counts.count_allocation(self.page_size);
        let page = PageId(self.pages.insert(Page {
            memory,
            home: None,
            mappings: Vec::new(),
        }) as u32);
        self.homeless.push(page);
        Ok(page)
    }

    /// Maps `page` at a slot that is quiet and not backed, in place of what was there.
    pub(super) fn map(
        &mut self,
        page: PageId,
        at: SlotId,
        device: &mut D,
        counts: &mut Stats,
    ) -> Result<(), IoError> {
        self.unmap(at, device, counts)?;
        let space = self.spaces[at.arena.index()]
            .as_mut()
            .expect("the arena has a space");
        let (offset, record) = (space.offset_of(at.slot), &mut self.pages[page.index()]);
        device.map(&mut space.range, offset, &record.memory)?;
        counts.maps += 1;
        space.slots.mapped[at.slot] = Some(page);
        record.mappings.push(at);
        Ok(())
    }

    /// Unmaps what a quiet slot has, if anything.
    fn unmap(&mut self, at: SlotId, device: &mut D, counts: &mut Stats) -> Result<(), IoError> {
        let page_size = self.page_size;
        let space = self.space_mut(at.arena);
        let Some(page) = space.slots.mapped[at.slot] else {
            return Ok(());
        };
        let offset = space.offset_of(at.slot);
        device.unmap(&mut space.range, offset, page_size)?;
        counts.unmaps += 1;
        space.slots.mapped[at.slot] = None;
        space.slots.backed.set(at.slot, false);
        let record = &mut self.pages[page.index()];
        record.mappings.retain(|&slot| slot != at);
        if record.home.take_if(|home| *home == at).is_some() {
            self.homeless.push(page);
        }
        Ok(())
    }

    /// Gives back an idle page whose work has finished.
    ///
    /// Its other slots are quiet too: it left each of them either quiet, or for a block whose
    /// stream would finish that slot's work first.
    pub(super) fn release(
        &mut self,
        page: PageId,
        device: &mut D,
        counts: &mut Stats,
    ) -> Result<(), IoError> {
        while let Some(&slot) = self.pages[page.index()].mappings.last() {
            self.unmap(slot, device, counts)?;
        }
        device.release_page(&mut self.pages[page.index()].memory)?;
        counts.count_release(self.page_size);
        self.pages.remove(page.index());
        self.forget_homeless(page);
        Ok(())
    }

    /// Gives back every page, of a pool whose work has all finished. What fails is leaked.
    pub(super) fn release_all(&mut self, device: &mut D, counts: &mut Stats) {
        let pages: Vec<PageId> = self.pages.iter().map(|(id, _)| PageId(id as u32)).collect();
        for page in pages {
            _ = self.release(page, device, counts);
        }
    }
}

impl PageId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}
