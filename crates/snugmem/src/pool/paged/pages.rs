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

use super::SpaceId;
use super::space::Space;
use crate::placement::Lane;
use crate::pool::Stats;
use crate::pool::timeline::Timeline;
use crate::storage::{IoError, VirtualMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageId(u32);

/// A slot of one space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotId {
    pub(super) space: SpaceId,
    pub(super) slot: usize,
}

/// Whose memory a page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    Device,
    Host,
}

#[derive(Debug)]
struct Page<P> {
    memory: P,
    location: Location,
    /// The work that used the page is covered by its home's marks. A page with none is idle.
    home: Option<SlotId>,
    mappings: Vec<SlotId>,
}

/// All the pages of one size. An idle one can back any slot of any of the tier's spaces.
pub(super) struct Tier<D: VirtualMemory> {
    pub(super) page_size: u64,
    /// By id; each is reserved at its first request.
    pub(super) spaces: Vec<Option<Space<D::Range>>>,
    pages: Slab<Page<D::Page>>,
    /// The idle pages with no home: those just made, those that the driver would not take back,
    /// and spare host pages. A page that has the contents of a sleeping slot is not idle.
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
    pub(super) fn space(&self, id: SpaceId) -> &Space<D::Range> {
        self.spaces[id.index()]
            .as_ref()
            .expect("the space is reserved")
    }

    #[inline]
    pub(super) fn space_mut(&mut self, id: SpaceId) -> &mut Space<D::Range> {
        self.spaces[id.index()]
            .as_mut()
            .expect("the space is reserved")
    }

    /// The spaces that have been reserved.
    pub(super) fn reserved(&self) -> impl Iterator<Item = (SpaceId, &Space<D::Range>)> {
        let spaces = (0..).map(SpaceId).zip(&self.spaces);
        spaces.filter_map(|(id, space)| Some((id, space.as_ref()?)))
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
        let space = self.space(home.space);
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

    /// The idle pages in `location` that `heir` may have now, those at high addresses first: best
    /// fit favours low addresses, so these are the least likely to be wanted where they are.
    pub(super) fn idle(
        &self,
        location: Location,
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
        let pages = pages.filter(move |page| self.pages[page.index()].location == location);
        pages.filter_map(move |page| Some((page, self.offer(page, heir, timeline)?)))
    }

    /// Makes `slot`, where `page` is mapped, its home.
    #[inline]
    pub(super) fn move_home(&mut self, page: PageId, slot: SlotId) {
        match self.pages[page.index()].home.replace(slot) {
            Some(old) => self.space_mut(old.space).slots.backed.set(old.slot, false),
            None => self.forget_homeless(page),
        }
        self.space_mut(slot.space).slots.backed.set(slot.slot, true);
    }

    fn forget_homeless(&mut self, page: PageId) {
        if let Some(at) = self.homeless.iter().rposition(|&other| other == page) {
            self.homeless.swap_remove(at);
        }
    }

    pub(super) fn create(
        &mut self,
        location: Location,
        device: &mut D,
        counts: &mut Stats,
    ) -> Result<PageId, IoError> {
        let size = self.page_size;
        let memory = match location {
            Location::Device => device
                .create_page(size)
                .inspect(|_| counts.count_allocation(size)),
            Location::Host => device
                .create_host_page(size)
                .inspect(|_| counts.host_bytes += size),
        }?;
        let page = PageId(self.pages.insert(Page {
            memory,
            location,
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
        let space = self.spaces[at.space.index()]
            .as_mut()
            .expect("the space is reserved");
        let (offset, record) = (space.offset_of(at.slot), &mut self.pages[page.index()]);
        device.map(&mut space.range, offset, &record.memory)?;
        counts.maps += 1;
        space.slots.mapped[at.slot] = Some(page);
        space
            .slots
            .on_host
            .set(at.slot, record.location == Location::Host);
        record.mappings.push(at);
        Ok(())
    }

    /// Unmaps what a quiet slot has, if anything.
    fn unmap(&mut self, at: SlotId, device: &mut D, counts: &mut Stats) -> Result<(), IoError> {
        let page_size = self.page_size;
        let space = self.space_mut(at.space);
        let Some(page) = space.slots.mapped[at.slot] else {
            return Ok(());
        };
        let offset = space.offset_of(at.slot);
        device.unmap(&mut space.range, offset, page_size)?;
        counts.unmaps += 1;
        space.slots.mapped[at.slot] = None;
        space.slots.backed.set(at.slot, false);
        space.slots.on_host.set(at.slot, false);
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
        self.unmap_everywhere(page, device, counts)?;
        device.release_page(&mut self.pages[page.index()].memory)?;
        match self.pages.remove(page.index()).location {
            Location::Device => counts.count_release(self.page_size),
            Location::Host => counts.host_bytes -= self.page_size,
        }
        self.forget_homeless(page);
        Ok(())
    }

    /// Unmaps a quiet page. It leaves its home last, so after a failure it is still there.
    pub(super) fn unmap_everywhere(
        &mut self,
        page: PageId,
        device: &mut D,
        counts: &mut Stats,
    ) -> Result<(), IoError> {
        loop {
            let Page { mappings, home, .. } = &self.pages[page.index()];
            let away = mappings.iter().copied().rfind(|&slot| Some(slot) != *home);
            match away.or(*home) {
                Some(slot) => self.unmap(slot, device, counts)?,
                None => return Ok(()),
            }
        }
    }

    /// Gives back every page, of a pool whose work has all finished. What fails is leaked.
    pub(super) fn release_all(&mut self, device: &mut D, counts: &mut Stats) {
        let pages: Vec<PageId> = self.pages.iter().map(|(id, _)| PageId(id as u32)).collect();
        for page in pages {
            _ = self.release(page, device, counts);
        }
    }
}

#[cfg(feature = "std")]
impl<D: VirtualMemory> Tier<D> {
    /// The idle pages in `location` that are mapped nowhere.
    pub(super) fn spares(&self, location: Location) -> impl Iterator<Item = PageId> {
        self.homeless.iter().copied().rev().filter(move |page| {
            let page = &self.pages[page.index()];
            page.location == location && page.mappings.is_empty()
        })
    }

    /// Notes that `at` sleeps, with its contents in a spare host page or nowhere.
    pub(super) fn begin_sleep(&mut self, at: SlotId, saved: Option<PageId>, counts: &mut Stats) {
        self.space_mut(at.space).sleeping.insert(at.slot, saved);
        counts.sleeping_bytes += self.page_size;
        if let Some(page) = saved {
            self.forget_homeless(page);
        }
    }

    /// Notes that `at` is awake, which makes its host page a spare one.
    pub(super) fn end_sleep(&mut self, at: SlotId, counts: &mut Stats) {
        if let Some(saved) = self.space_mut(at.space).sleeping.remove(&at.slot) {
            counts.sleeping_bytes -= self.page_size;
            self.homeless.extend(saved);
        }
    }

    /// Queues `copy` between a backed slot and a host page.
    pub(super) fn copy(
        &mut self,
        at: SlotId,
        page: PageId,
        copy: impl FnOnce(&mut D::Range, u64, &mut D::Page) -> Result<(), IoError>,
    ) -> Result<(), IoError> {
        let space = self.spaces[at.space.index()].as_mut();
        let space = space.expect("the space is reserved");
        let offset = space.offset_of(at.slot);
        copy(
            &mut space.range,
            offset,
            &mut self.pages[page.index()].memory,
        )
    }
}

impl PageId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}
