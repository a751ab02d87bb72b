//! The pool's side of swap. Its large blocks get their addresses here, and their memory from the
//! pager. Small blocks have ordinary pages, for which the pager gives frames back.

mod place;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use super::addresses::{ArenaId, Place};
use super::grid::{Grid, SpaceId, Tier};
use super::pages::Backed;
use super::residency::TagId;
use super::{Paged, Site, Want};
use crate::placement::{Lane, Mark};
use crate::pool::shortage::{Allowance, Need};
use crate::pool::{Config, Error, Refusal, Request, Stats, Steps};
use crate::storage::{Fence, IoError, StorageId, VirtualMemory};
use crate::swap::{Footing, Gate, LEAST_SWAPPED, Map, Pager, Setup};

/// Larger pages would take fewer driver calls, and move more bytes that are not needed.
const LARGEST_PAGE: u64 = 32 << 20;
/// A small device has smaller ones, so that it has about this many, unless the host would then have
/// more than the second number. Each plan looks at them all.
const FEWEST_PAGES: u64 = 64;
const MOST_PAGES: u64 = 1 << 13;

pub(super) struct Swap {
    pub pager: Pager,
    /// The bytes in frames that the ledger counts as held. Frames may have gone since.
    pub counted: u64,
    /// The first address and the id of each space's range.
    pub ranges: BTreeMap<SpaceId, (u64, StorageId)>,
    /// By slot and lane, the epoch of the last free. Only a shortage takes a page from under work
    /// that the gate was not told of.
    freed: Map<(u64, Lane), u64>,
}

#[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
#[allow(clippy::missing_errors_doc, reason = "`Pool` has the public forms")]
impl<D: VirtualMemory> Paged<D> {
    /// As [`new`](Self::new), with the threads that swap needs.
    pub fn with_swap(device: D, config: &Config) -> Result<Self, Error>
    where
        D: 'static,
    {
        let mut pool = Self::new(device, config)?;
        if config.swap == 0 {
            return Ok(pool);
        }
        let (device, limit) = (&pool.pages.device, pool.ledger.limit);
        let share = 1
            << (limit / FEWEST_PAGES)
                .max(config.swap / MOST_PAGES)
                .max(1)
                .ilog2();
        let page = (config.page_size).unwrap_or(LARGEST_PAGE.min(share).max(device.granularity()));
        let reason = "it cannot be used with spill, and leaves blocks on the host by itself";
        Error::check_setting(config.spill == 0, "swap", reason)?;
        let reason = "it must be zero, or at least two pages (64 MiB on most devices)";
        Error::check_setting(config.swap >= 2 * page, "swap", reason)?;
        let setup = Setup {
            page,
            allowance: config.swap,
            headroom: config.headroom,
            has_device_fences: config.device_fences,
            clock: config.clock.clone(),
        };
        pool.swap = Some(Swap {
            pager: Pager::start(device, setup)?,
            counted: 0,
            ranges: BTreeMap::new(),
            freed: Map::default(),
        });
        pool.ledger.swap_allowance = config.swap;
        pool.least_large = LEAST_SWAPPED;
        Ok(pool)
    }

    /// `None` unless it swaps.
    pub fn gate(&self) -> Option<Gate> {
        Some(self.swap.as_ref()?.pager.gate())
    }

    /// Begins to evict so that `bytes` can go back to the device. The fence passes when they have.
    pub fn give_way(&mut self, bytes: u64) -> Option<Arc<dyn Fence>> {
        self.swap.as_mut()?.pager.borrow_back(bytes)
    }

    /// Takes device memory that others have given up, for blocks that are swapped.
    pub fn regain(&mut self) -> Result<(), Error> {
        self.count_frames();
        let room = self.ledger.under_limit();
        Ok(self.with_pager(|pager| pager.regain(room))?)
    }

    /// Ends the threads of swap, which must not call a driver that is being torn down.
    pub fn stop_swap_threads(&mut self) {
        self.swap.iter_mut().for_each(|swap| swap.pager.stop());
    }

    /// Takes in the frames that have been made or given back.
    pub fn count_frames(&mut self) {
        let Some(Swap { pager, counted, .. }) = &mut self.swap else {
            return;
        };
        let (held, page, counts) = (pager.figures().held, pager.page(), &mut self.ledger.counts);
        (0..held.saturating_sub(*counted) / page).for_each(|_| counts.count_allocation(page));
        (0..counted.saturating_sub(held) / page).for_each(|_| counts.count_release(page));
        *counted = held;
    }
}

impl<D: VirtualMemory> Paged<D> {
    /// Runs `call` on the pager, if there is one.
    pub(super) fn with_pager(
        &mut self,
        call: impl FnOnce(&mut Pager) -> Result<(), IoError>,
    ) -> Result<(), IoError> {
        let outcome = (self.swap.as_mut()).map_or(Ok(()), |swap| call(&mut swap.pager));
        self.count_frames();
        outcome
    }

    /// Gives back up to `bytes` of the frames that no block has, and whose work has finished.
    pub(super) fn trim_frames(&mut self, bytes: u64) -> Result<(), IoError> {
        self.forget_finished_frees();
        let spared = self.freed_slots();
        self.with_pager(|pager| pager.trim(bytes, &spared))
    }

    /// Gives back those that were so at the last sweep too.
    pub(super) fn sweep_frames(&mut self) -> Result<(), IoError> {
        let spared = self.freed_slots();
        self.forget_finished_frees();
        self.with_pager(|pager| pager.sweep(&spared))
    }

    fn freed_slots(&self) -> BTreeSet<u64> {
        let frees = self.swap.iter().flat_map(|swap| swap.freed.keys());
        frees.map(|&(slot, _)| slot).collect()
    }

    fn forget_finished_frees(&mut self) {
        if let Some(Swap { freed, .. }) = &mut self.swap {
            let timeline = &self.ledger.timeline;
            freed.retain(|&(_, lane), &mut epoch| !timeline.has_passed(Mark { lane, epoch }));
        }
    }

    pub(super) fn pager_of(&self, space: SpaceId) -> Option<&Pager> {
        let swap = self.swap.as_ref()?;
        (self.addresses[space].purpose.tier == Tier::Large).then_some(&swap.pager)
    }

    /// Places a large block.
    #[inline(never)]
    pub(super) fn place_swapped(
        &mut self,
        arena: ArenaId,
        want: &mut Want,
    ) -> Result<Site, Refusal> {
        self.enter_space(arena, want, false)?;
        // A frozen arena never gets a page back.
        let mut is_tight = self.addresses[arena].is_frozen;
        if let Some(site) = (!is_tight).then(|| self.place_quickly(want)).flatten() {
            return Ok(site);
        }
        let mut choice = self.choose_swapped(want, is_tight);
        if !choice.as_ref().is_some_and(|it| it.is_mapped) && !self.ledger.timeline.is_finished() {
            self.poll_some();
            choice = self.choose_swapped(want, is_tight);
        }
        loop {
            match choice.map(|it| self.take_swapped(want, &it.place)) {
                Some(Err(Refusal::Short)) if !is_tight => is_tight = true,
                Some(outcome) => return outcome,
                None => want.space = self.reserve_space(arena, want.purpose(false), want)?,
            }
            choice = self.choose_swapped(want, is_tight);
        }
    }

    /// Takes a place that is known to be mapped, without a look at the pager's state.
    fn place_quickly(&mut self, want: &Want) -> Option<Site> {
        self.addresses[want.space].open_holes(&self.ledger.timeline);
        let pager = self.pager_of(want.space)?;
        let mapped = pager.mapped_slots()?;
        let footing = |id| match mapped.contains(&id) {
            true => Footing::Mapped,
            false => Footing::Bare,
        };
        let choice = place::choose(&self.addresses[want.space], want, pager.page(), footing)?;
        let start = choice.place.start;
        (choice.is_mapped && pager.add_block_quickly(start..start + want.size))
            .then(|| self.take_admitted(want, &choice.place))
    }

    fn choose_swapped(&mut self, want: &Want, is_tight: bool) -> Option<place::Choice> {
        self.addresses[want.space].open_holes(&self.ledger.timeline);
        let (pager, space) = (self.pager_of(want.space)?, &self.addresses[want.space]);
        pager.survey(|table| {
            place::choose(space, want, pager.page(), |it| table.footing(it, is_tight))
        })
    }

    /// Has the pager admit a block, and takes its place.
    pub(super) fn take_swapped(&mut self, want: &Want, place: &Place) -> Result<Site, Refusal> {
        let (addresses, room) = (
            place.start..place.start + want.size,
            self.ledger.under_limit(),
        );
        match self.with_pager(|pager| pager.add_block(&addresses, room)) {
            Err(IoError::OutOfMemory { .. }) => return Err(Refusal::Short),
            outcome => outcome?,
        }
        Ok(self.take_admitted(want, place))
    }

    fn take_admitted(&mut self, want: &Want, place: &Place) -> Site {
        let space = &mut self.addresses[want.space];
        let reach = space.grid.run(place.start, want.size).end;
        Site {
            space: want.space,
            interval: space.take(place, want.size, reach, None),
        }
    }

    /// Tells the pager of a freed block, and says whether that is all: a small one has pages here.
    #[inline(never)]
    pub(super) fn vacate_swapped(&mut self, site: Site, mark: Mark) -> bool {
        let space = &self.addresses[site.space];
        let (arena, block) = (space.arena, space.placement()[site.interval]);
        let is_large = self.swaps(space.purpose.tier);
        let Swap { pager, freed, .. } = self.swap.as_mut().expect("the pool swaps");
        let stream = self.ledger.timeline.stream_of(mark.lane);
        pager.remove_block(block.offset, self.addresses[arena].is_frozen, stream);
        if is_large {
            let page = pager.page();
            for slot in block.offset / page..(block.offset + block.size).div_ceil(page) {
                let epoch = freed.entry((slot, mark.lane)).or_default();
                *epoch = mark.epoch.max(*epoch);
            }
            self.addresses[site.space].release(site.interval, mark);
            self.addresses.remove_user(arena);
        }
        is_large
    }

    /// Reserves the range of the next space, and gives its grid and its size.
    pub(super) fn reserve_swapped(&mut self, bytes: u64) -> Result<(Grid, u64), IoError> {
        let swap = self.swap.as_mut().expect("the pool swaps");
        let (addresses, range) = swap.pager.reserve(bytes)?;
        let id = SpaceId(self.addresses.spaces().count() as u32);
        swap.ranges.insert(id, range);
        let grid = self.pages.add_foreign_range(Tier::Large, addresses.start);
        Ok((grid, addresses.end - addresses.start))
    }

    /// The addresses of a space that swaps that have blocks or pages.
    pub(super) fn swapped_segments(&self, space: SpaceId) -> Vec<Range<u64>> {
        let addresses = self.addresses[space].range();
        let pager = self.pager_of(space);
        pager.map_or(Vec::new(), |it| {
            it.survey(|table| table.segments(&addresses))
        })
    }

    /// The spaces of `tags` that swap, each with its tag.
    pub(super) fn swapped_spaces(
        &self,
        is_wanted: impl Fn(TagId) -> bool,
    ) -> Vec<(Range<u64>, TagId)> {
        let spaces = self
            .addresses
            .spaces()
            .filter(|it| self.pager_of(it.0).is_some());
        let tagged = spaces.map(|(_, space)| (space.range(), self.addresses[space.arena].tag));
        tagged.filter(|it| is_wanted(it.1)).collect()
    }

    pub(super) fn frames(&self) -> Backed {
        self.swap.as_ref().map_or(Backed::default(), |swap| Backed {
            pages: swap.counted / swap.pager.page(),
            bytes: swap.counted,
        })
    }

    /// The bytes in frames that no block needs.
    pub(super) fn idle_frames(&self) -> u64 {
        let figures = self.swap.as_ref().map(|swap| swap.pager.figures());
        figures.map_or(0, |it| it.held.saturating_sub(it.occupied))
    }

    /// Frames for a small block that the device had no room for.
    pub(super) fn relieve_small(&mut self, request: &Request) -> Option<Arc<dyn Fence>> {
        let is_small = self.tier_of(request.room(self.unit).ok()?) == Tier::Small;
        is_small.then(|| self.give_way(1)).flatten()
    }

    /// What a request lacks, and the allowance that would make up for it.
    pub(super) fn swap_need(&self, request: &Request, free: u64) -> Option<Need> {
        let pager = &self.swap.as_ref()?.pager;
        let (figures, page) = (pager.figures(), pager.page());
        let bytes = request.bytes.min(1 << 60);
        let all = figures.occupied + bytes.next_multiple_of(page) + 2 * page;
        let least = all
            .saturating_sub(figures.held)
            .max(pager.allowance().saturating_add(page));
        let room = figures.host.saturating_add(pager.host_room());
        let idle = self.idle_frames();
        Some(Need {
            growth: all.saturating_sub(figures.held + figures.host).max(page),
            free,
            idle,
            spill: match least <= room && figures.host + bytes + page > pager.allowance() {
                // What the rest of the job needs is unknown, and an allowance is only a bound.
                true => Allowance::Swap((2 * all).min(room / 4 * 3).max(least)),
                false => Allowance::HostIsFull,
            },
        })
    }

    pub(super) fn add_swap_figures(&self, stats: &mut Stats) {
        let Some(Swap { pager, counted, .. }) = &self.swap else {
            return;
        };
        let figures = pager.figures();
        stats.held_bytes = stats.held_bytes - counted + figures.held;
        stats.host_bytes += figures.host;
        stats.sleeping_bytes += figures.sleeping;
        stats.maps += figures.counts.maps;
        stats.unmaps += figures.counts.unmaps;
        stats.swapped_bytes = figures.swapped;
        stats.peak_swapped_bytes = figures.peak_swapped;
        stats.fetched_bytes = figures.counts.fetched_bytes;
        stats.evicted_bytes = figures.counts.evicted_bytes;
        stats.read_in_place_bytes = figures.counts.in_place_bytes;
        stats.stalled = figures.counts.stalled;
    }
}
