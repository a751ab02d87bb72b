//! Which page is mapped where. It makes no driver call.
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
use core::num::NonZeroU32;
use core::ops::{Index, IndexMut, Range};

use slab::Slab;

use super::idle::IdleIndex;
use super::slots::{Slot, Slots, Vacancy};
use crate::placement::Mark;
use crate::pool::paged::grid::{Grid, SpaceId, Tier};
use crate::pool::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool::paged) struct PageId(NonZeroU32);

/// A slot of one space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool::paged) struct SlotId {
    pub space: SpaceId,
    pub slot: usize,
}

/// Whose memory a page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool::paged) enum Location {
    Device,
    Host,
}

#[derive(Debug)]
pub(in crate::pool::paged) struct Page {
    pub tier: Tier,
    pub location: Location,
    pub granules: usize,
    /// The work that used the page is covered by its home's marks.
    pub home: Option<SlotId>,
    /// A slot is here if and only if it has this page.
    pub mappings: Vec<SlotId>,
    /// Whether it has the contents of a sleeping slot. Any other page with no home is idle: it was
    /// just made, its home was mapped over, the driver would not take it back, or it is a spare.
    pub is_saved: bool,
    /// The size of the block for which it last came home.
    pub came_for: u64,
}

/// The device pages of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backed {
    /// How many there are.
    pub pages: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// A slot that has become a page's home, or has ceased to be one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// Its first address.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// Whether it has memory behind it now.
    pub is_backed: bool,
}

#[derive(Debug)]
pub(in crate::pool::paged) struct PageTable {
    /// By tier. Every page is a multiple of this power of two.
    granules: [u64; 2],
    /// By space.
    slots: Vec<Slots>,
    pub(super) pages: Slab<Page>,
    pub(super) index: IdleIndex,
    /// By tier.
    pub on_device: [Backed; 2],
    /// The changes that nobody has taken yet, while somebody wants them.
    pub changes: Option<Vec<Change>>,
}

impl PageTable {
    pub(super) fn new(granules: [u64; 2]) -> Self {
        Self {
            granules,
            slots: Vec::new(),
            pages: Slab::new(),
            index: IdleIndex::default(),
            on_device: Default::default(),
            changes: None,
        }
    }

    pub fn granule(&self, tier: Tier) -> u64 {
        self.granules[tier as usize]
    }

    pub fn bytes(&self, tier: Tier, granules: usize) -> u64 {
        granules as u64 * self.granule(tier)
    }

    pub fn size_of(&self, page: PageId) -> u64 {
        self.bytes(self[page].tier, self[page].granules)
    }

    pub fn pages(&self) -> impl Iterator<Item = (PageId, &Page)> {
        self.pages.iter().map(|(id, page)| (PageId::new(id), page))
    }

    /// Counts a freed block out of its slots, which keep their pages.
    #[inline]
    pub fn vacate(
        &mut self,
        space: SpaceId,
        run: Range<usize>,
        mark: Mark,
        vacancy: Vacancy,
        timeline: &Timeline,
    ) {
        self.slots[space.index()].vacate(run, mark, vacancy, timeline, |page| {
            self.index.note_free(page)
        });
    }

    /// Lets go of the pages that a frozen arena kept in one of its spaces.
    pub fn thaw(&mut self, space: SpaceId) {
        self.slots[space.index()].change_vacancies(|slot| match slot.vacancy {
            Vacancy::Frozen => {
                slot.page.inspect(|&page| self.index.note_free(page));
                Vacancy::Fresh
            }
            other => other,
        });
    }

    /// Makes `at`, where `page` is mapped, its home.
    #[inline]
    pub fn move_home(&mut self, page: PageId, at: SlotId) {
        if let Some(old) = self.pages[page.index()].home.replace(at) {
            self.set_home(old, false);
        }
        self.index.note_change(page);
        self.set_home(at, true);
    }

    /// Notes that `at` sleeps, with its contents in a spare host page or nowhere.
    #[cfg(feature = "std")]
    pub fn begin_sleep(&mut self, at: SlotId, saved: Option<PageId>) {
        self[at].is_asleep = true;
        self.set_saved(saved, true);
    }

    /// Notes that `at` is awake, which makes its host page a spare one.
    #[cfg(feature = "std")]
    pub fn end_sleep(&mut self, at: SlotId, saved: Option<PageId>) {
        self[at].is_asleep = false;
        if self[at].page.is_none() {
            self[at.space].part(at.slot);
        }
        self.set_saved(saved, false);
    }

    pub(super) fn add_space(&mut self, tier: Tier, grid: Grid) {
        self.slots.push(Slots::new(tier, grid));
    }

    pub(super) fn add_page(&mut self, tier: Tier, location: Location, granules: usize) -> PageId {
        let page = PageId::new(self.pages.insert(Page {
            tier,
            location,
            granules,
            home: None,
            mappings: Vec::new(),
            is_saved: false,
            came_for: 0,
        }));
        if location == Location::Device {
            self.on_device[tier as usize].pages += 1;
            self.on_device[tier as usize].bytes += self.size_of(page);
        }
        self.index.add(page);
        page
    }

    /// Forgets an idle page that is mapped nowhere.
    pub(super) fn remove_page(&mut self, page: PageId) {
        let bytes = self.size_of(page);
        let Page { tier, location, .. } = self.pages.remove(page.index());
        if location == Location::Device {
            self.on_device[tier as usize].pages -= 1;
            self.on_device[tier as usize].bytes -= bytes;
        }
        self.index.note_change(page);
    }

    /// Notes that `page` is mapped from the granule of `at`, where there was none.
    pub(super) fn add_mapping(&mut self, page: PageId, at: SlotId) {
        let record = &mut self.pages[page.index()];
        record.mappings.push(at);
        self.index.note_change(page);
        let slots = &mut self.slots[at.space.index()];
        slots.join(at.slot..at.slot + record.granules);
        slots[at.slot].page = Some(page);
        slots[at.slot].is_on_host = record.location == Location::Host;
    }

    /// Notes an unmap. The slot goes too, unless it has something to wake to.
    pub(super) fn remove_mapping(&mut self, at: SlotId) {
        let page = self[at].page.take().expect("the slot has a page");
        let record = &mut self.pages[page.index()];
        record.mappings.retain(|&slot| slot != at);
        if record.home.take_if(|home| *home == at).is_some() {
            self.set_home(at, false);
        }
        self.index.note_change(page);
        self[at].is_on_host = false;
        if !self[at].is_kept() && !self[at].is_asleep {
            self[at.space].part(at.slot);
        }
    }

    #[inline]
    fn set_home(&mut self, at: SlotId, is_backed: bool) {
        let slots = &mut self.slots[at.space.index()];
        let bytes = slots.bytes(at.slot);
        slots[at.slot].is_home = is_backed;
        match is_backed {
            true => slots.backed_bytes += bytes,
            false => slots.backed_bytes -= bytes,
        }
        if let Some(changes) = &mut self.changes {
            changes.push(Change {
                address: slots.grid.address_of(at.slot),
                bytes,
                is_backed,
            });
        }
    }

    #[cfg(feature = "std")]
    fn set_saved(&mut self, page: Option<PageId>, is_saved: bool) {
        if let Some(page) = page {
            self.pages[page.index()].is_saved = is_saved;
            self.index.note_change(page);
        }
    }

    /// Panics unless pages and slots name each other. `is_saved` knows the sleepers' pages.
    pub(super) fn check_invariants(&self, is_saved: impl Fn(PageId) -> bool) {
        let (mut on_device, mut mappings) = ([Backed::default(); 2], 0);
        for (id, page) in self.pages() {
            for &at in &page.mappings {
                let (slots, slot) = (&self[at.space], &self[at]);
                assert_eq!((slot.page, slot.is_home), (Some(id), page.home == Some(at)));
                assert_eq!(
                    (slots.tier, slots.width(at.slot)),
                    (page.tier, page.granules)
                );
                assert_eq!(slot.is_on_host, page.location == Location::Host);
            }
            assert!(page.home.is_none_or(|home| page.mappings.contains(&home)));
            assert_eq!(page.is_saved, is_saved(id));
            mappings += page.mappings.len();
            if page.location == Location::Device {
                on_device[page.tier as usize].pages += 1;
                on_device[page.tier as usize].bytes += self.size_of(id);
            }
        }
        assert_eq!(on_device, self.on_device);
        self.check_index();
        let mapped = |slots: &Slots| slots.all().filter(|&at| slots[at].page.is_some()).count();
        assert_eq!(mappings, self.slots.iter().map(mapped).sum::<usize>());
    }
}

impl Index<PageId> for PageTable {
    type Output = Page;

    #[inline]
    fn index(&self, page: PageId) -> &Page {
        &self.pages[page.index()]
    }
}

impl Index<SpaceId> for PageTable {
    type Output = Slots;

    #[inline]
    fn index(&self, space: SpaceId) -> &Slots {
        &self.slots[space.index()]
    }
}

impl IndexMut<SpaceId> for PageTable {
    #[inline]
    fn index_mut(&mut self, space: SpaceId) -> &mut Slots {
        &mut self.slots[space.index()]
    }
}

impl Index<SlotId> for PageTable {
    type Output = Slot;

    #[inline]
    fn index(&self, at: SlotId) -> &Slot {
        &self[at.space][at.slot]
    }
}

impl IndexMut<SlotId> for PageTable {
    #[inline]
    fn index_mut(&mut self, at: SlotId) -> &mut Slot {
        &mut self[at.space][at.slot]
    }
}

impl PageId {
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN);
    pub(super) const LAST: Self = Self(NonZeroU32::MAX);

    pub(super) fn new(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("fewer than 2^32 pages"))
    }

    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}
