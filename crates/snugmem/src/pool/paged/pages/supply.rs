//! Backing a place within the limit, and giving idle pages back.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Idle, Location, PageId, Pages, SlotId};
use crate::placement::Lane;
use crate::pool::Refusal;
use crate::pool::paged::grid::Tier;
use crate::pool::paged::{Ledger, Want};
use crate::storage::{IoError, VirtualMemory};

/// Growth past the live peak plus this fraction of it is paid for with the other tier's idle pages.
const TOLERATED_WASTE: u64 = 100;
/// Short of the limit, a tier keeps idle this fraction of the live peak, and at least
/// [`KEPT_BYTES`]. Otherwise two tiers would take the same memory from each other on every step.
const KEPT_FRACTION: u64 = 256;
const KEPT_BYTES: u64 = 8 << 20;
/// Before this many pages are made, the driver is asked whether it has room.
const PAGES_WORTH_ASKING: usize = 32;

/// The pages that a place needs.
#[derive(Debug, Default)]
pub(in crate::pool::paged) struct Backing {
    /// The granules that the block touches.
    pub run: Range<usize>,
    /// Slots whose mapped page is idle, and only has to come home.
    pub claims: Vec<(usize, PageId)>,
    pub fills: Vec<Fill>,
}

/// A page to map.
#[derive(Clone, Debug)]
pub(in crate::pool::paged) struct Fill {
    pub granules: Range<usize>,
    pub location: Location,
    /// `None` until a new page has been made.
    pub page: Option<PageId>,
    pub is_new: bool,
}

impl Backing {
    /// The fills that need a new page in `location`.
    pub fn new_fills(&self, location: Location) -> impl Iterator<Item = &Fill> {
        let fills = self.fills.iter();
        fills.filter(move |fill| fill.is_new && fill.location == location)
    }

    /// Their granules.
    pub fn new_granules(&self, location: Location) -> usize {
        let fills = self.new_fills(location);
        fills.map(|fill| fill.granules.len()).sum()
    }
}

impl<D: VirtualMemory> Pages<D> {
    /// Makes the new pages that are to be on the device.
    pub fn make_device_pages(
        &mut self,
        want: &Want,
        backing: &mut Backing,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        self.make_room(want, backing, ledger)?;
        let is_wanted = |fill: &&mut Fill| fill.is_new && fill.location == Location::Device;
        for fill in backing.fills.iter_mut().filter(is_wanted) {
            let bytes = self.table.bytes(want.tier, fill.granules.len());
            loop {
                match self.make_page(want.tier, fill, ledger) {
                    // Something else has the memory, so the pool is at its limit.
                    Err(Refusal::Short)
                        if self.shed_others(Some(want.tier), bytes, 0, ledger)? > 0 => {}
                    outcome => break outcome?,
                }
            }
        }
        Ok(())
    }

    pub fn make_page(
        &mut self,
        tier: Tier,
        fill: &mut Fill,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        let made = self.create(tier, fill.location, fill.granules.len(), &mut ledger.counts);
        fill.page = Some(short_if_full(made)?);
        Ok(())
    }

    /// Maps the fills, whose pages have all been made.
    pub fn map_fills(
        &mut self,
        want: &Want,
        backing: &Backing,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        for fill in &backing.fills {
            let page = fill.page.expect("the new pages have been made");
            let (space, slot) = (want.space, fill.granules.start);
            // Page tables take device memory too.
            short_if_full(self.map(page, SlotId { space, slot }, &mut ledger.counts))?;
        }
        Ok(())
    }

    /// Undoes a backing that has failed. No page has a new home yet, so only the new pages must go
    /// back: a mapping that nothing uses is harmless.
    pub fn unmake_pages(&mut self, backing: &mut Backing, ledger: &mut Ledger) {
        let fills = backing.fills.iter_mut().rev().filter(|fill| fill.is_new);
        for page in fills.filter_map(|fill| fill.page.take()) {
            // A page that the driver will not take back stays idle, and counted.
            _ = self.release(page, &mut ledger.counts);
        }
    }

    /// Brings home the pages of a backing whose fills are all mapped.
    pub fn bring_home(&mut self, want: &Want, backing: &Backing) {
        let fills = backing.fills.iter().rev();
        let fills = fills.filter_map(|fill| Some((fill.granules.start, fill.page?)));
        for (slot, page) in backing.claims.iter().copied().chain(fills) {
            let space = want.space;
            self.table.move_home(page, SlotId { space, slot });
            self.table.pages[page.index()].came_for = want.size;
        }
    }

    /// Gives back idle pages in exchange for the new ones, as far as is worthwhile to stay within
    /// the tolerated waste, and then as far as the limit demands.
    ///
    /// In that order, a limit changes nothing until the pool would pass it.
    fn make_room(
        &mut self,
        want: &Want,
        backing: &Backing,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        let granules = backing.new_granules(Location::Device);
        let (bytes, counts) = (self.table.bytes(want.tier, granules), ledger.counts);
        if bytes == 0 {
            return Ok(());
        }
        let mut most = ledger.limit;
        // Making many pages only to give them all back would starve others for nothing.
        let is_many = backing.new_fills(Location::Device).count() >= PAGES_WORTH_ASKING;
        if is_many || ledger.watches_device() {
            most = most.min(
                counts
                    .held_bytes
                    .saturating_add(ledger.free_on(&self.device)),
            );
        }
        let peak_live = counts.peak_live_bytes.max(counts.live_bytes + want.size);
        let tolerated = (counts.peak_held_bytes).max(peak_live + peak_live / TOLERATED_WASTE);
        let over =
            |bound: u64, ledger: &Ledger| (ledger.counts.held_bytes + bytes).saturating_sub(bound);
        if over(most.min(tolerated), ledger) == 0 {
            return Ok(());
        }

        let (spared, misfits) = (Some(want.tier), self.misfits(want, backing, ledger));
        let own = (self.table).bytes(want.tier, misfits.iter().map(|it| it.granules).sum());
        let short = over(most, ledger).saturating_sub(own);
        if short > 0 && short > (self.table).idle_in_others(spared, Lane::OPEN, &ledger.timeline) {
            return Err(Refusal::Short);
        }
        let kept = KEPT_BYTES.max(peak_live / KEPT_FRACTION);
        self.shed_others(spared, over(tolerated, ledger), kept, ledger)?;
        let mut misfits = misfits.iter();
        for bound in [tolerated, most] {
            if bound == most {
                self.shed_others(spared, over(most, ledger), 0, ledger)?;
            }
            while over(bound, ledger) > 0
                && let Some(idle) = misfits.next()
            {
                self.release(idle.page, &mut ledger.counts)?;
            }
        }
        Ok(())
    }

    /// Finished pages of the block's own tier that its backing has no use for, as they are too large.
    fn misfits(&mut self, want: &Want, backing: &Backing, ledger: &Ledger) -> Vec<Idle> {
        let planned = self.planned(want, backing);
        let mut idle = (self.table).idle(
            want.tier,
            Lane::OPEN,
            2 * backing.run.len(),
            &ledger.timeline,
        );
        idle.retain(|it| it.location == Location::Device && !planned.contains(&it.page));
        idle.sort_unstable_by_key(|it| (it.granules, it.turn));
        idle
    }

    /// The pages that exist, and that a backing may rely on.
    pub fn planned(&self, want: &Want, backing: &Backing) -> BTreeSet<PageId> {
        let slots = &self.table[want.space];
        let in_place = slots.touching(backing.run.clone());
        let at_home = in_place.filter_map(|at| slots[at].page.filter(|_| slots[at].is_home));
        let claimed = backing.claims.iter().map(|&(_, page)| page);
        let borrowed = backing.fills.iter().filter_map(|fill| fill.page);
        BTreeSet::from_iter(at_home.chain(claimed).chain(borrowed))
    }

    /// How many granules a tier could make, if the other gave back its idle pages.
    pub fn granules_in_room(&mut self, tier: Tier, ledger: &Ledger) -> usize {
        let others = (self.table).idle_in_others(Some(tier), Lane::OPEN, &ledger.timeline);
        let bytes = ledger.room(&self.device).saturating_add(others);
        usize::try_from(bytes / self.table.granule(tier)).unwrap_or(usize::MAX)
    }

    /// The device bytes of a tier that `heir` could have now, idle or new.
    pub fn bytes_on_offer(&mut self, tier: Tier, heir: Lane, ledger: &Ledger) -> u64 {
        let granules = self.granules_in_room(tier, ledger);
        let new = self.table.bytes(tier, granules);
        (self.table.idle_bytes(tier, heir, &ledger.timeline)).saturating_add(new)
    }

    /// Gives back at least `bytes` from the tiers but `spared`, or else nothing.
    pub fn shed_or_refuse(
        &mut self,
        spared: Option<Tier>,
        bytes: u64,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        if (self.table).idle_in_others(spared, Lane::OPEN, &ledger.timeline) < bytes {
            return Err(Refusal::Short);
        }
        self.shed_others(spared, bytes, 0, ledger)?;
        Ok(())
    }

    /// Gives back about `bytes` from the tiers but `spared`, leaving each `kept` bytes idle.
    /// Returns how many bytes went back.
    pub fn shed_others(
        &mut self,
        spared: Option<Tier>,
        bytes: u64,
        kept: u64,
        ledger: &mut Ledger,
    ) -> Result<u64, IoError> {
        let mut shed = 0;
        for tier in Tier::except(spared) {
            if shed < bytes {
                let pages = (self.table).finished(tier, Location::Device, &ledger.timeline);
                let idle = (self.table).bytes(tier, pages.iter().map(|it| it.granules).sum());
                shed += self.shed(&pages, bytes - shed, idle.saturating_sub(kept), ledger)?;
            }
        }
        Ok(shed)
    }

    /// Gives back all the idle pages in `location` whose work has finished.
    pub fn shed_all(&mut self, location: Location, ledger: &mut Ledger) -> Result<(), IoError> {
        for tier in Tier::BOTH {
            let pages = self.table.finished(tier, location, &ledger.timeline);
            self.shed(&pages, u64::MAX, u64::MAX, ledger)?;
        }
        Ok(())
    }

    /// Gives back `pages` until `enough` bytes have gone, but no more than `most`. Returns how
    /// many went.
    pub fn shed(
        &mut self,
        pages: &[Idle],
        enough: u64,
        most: u64,
        ledger: &mut Ledger,
    ) -> Result<u64, IoError> {
        self.complete_copies()?;
        let mut shed = 0;
        for idle in pages {
            let bytes = self.table.size_of(idle.page);
            if shed < enough && shed + bytes <= most {
                self.release(idle.page, &mut ledger.counts)?;
                shed += bytes;
            }
        }
        Ok(shed)
    }
}

fn short_if_full<T>(outcome: Result<T, IoError>) -> Result<T, Refusal> {
    outcome.map_err(|error| match error {
        IoError::OutOfMemory { .. } => Refusal::Short,
        error => error.into(),
    })
}
