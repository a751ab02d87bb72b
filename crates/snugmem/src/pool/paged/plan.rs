//! The policy: where a block goes when the best fit is not simply backed, and which pages it gets.
//!
//! Nothing here changes the pool or calls the driver.

use alloc::vec::Vec;
use core::ops::Range;

use super::pages::{Leftover, Location, PageId, Tier};
use super::space::{Room, Space};
use super::{SpaceId, Want};
use crate::placement::{Lane, SpanId, align_up, highest_start, lowest_start};
use crate::pool::timeline::Timeline;
use crate::storage::{AddressRange, VirtualMemory};

/// What a map and an unmap cost, relative to each other.
const MAP_COST: usize = 8;
const UNMAP_COST: usize = 5;

/// Both ends of this many best-fitting holes are compared. More would save little driver time,
/// and fit worse.
const HOLES_COMPARED: usize = 3;
/// While unfinished work rules out every place so far, this many holes are tried. A place beside
/// another block wastes less than one in the middle of a hole.
const HOLES_TRIED: usize = 16;

/// A place for a block.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub(super) room: Room,
    pub(super) start: u64,
}

/// How to back the place that was last surveyed. It is kept between requests for its buffers.
#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Slots whose mapped page is idle, and only has to come home.
    pub(super) claims: Vec<(usize, PageId)>,
    /// Slots that need a page mapped.
    pub(super) gaps: Vec<usize>,
    /// The pages found for the gaps so far.
    pub(super) supply: Vec<PageId>,
    /// Those of them that are new.
    pub(super) made: Vec<PageId>,
    /// Whether any of these pages has unfinished work of the block's own stream.
    pub(super) inherits_work: bool,
    /// The place's slots.
    run: Range<usize>,
    /// By page, the number of the last survey that claimed it.
    claimed_in: Vec<u64>,
    surveys: u64,
}

impl Plan {
    /// Finds the cheapest of a few good places, and leaves the plan for it.
    ///
    /// With `may_map` false, only a place that needs no driver call will do.
    pub(super) fn choose<D: VirtualMemory>(
        &mut self,
        tier: &mut Tier<D>,
        want: &Want,
        timeline: &Timeline,
        may_map: bool,
    ) -> Option<Place> {
        let space = tier.space(want.space);
        let mut best: Option<(usize, Place)> = None;
        let holes = space.placement.fits(want.lane, want.size).take(HOLES_TRIED);
        for (tried, hole) in holes.enumerate() {
            if tried >= HOLES_COMPARED && best.is_some() {
                break;
            }
            for place in ends(space, hole, want) {
                let Ok(cost) = self.survey(tier, want, &place, timeline) else {
                    continue;
                };
                if cost == 0 {
                    return Some(place);
                }
                if best.as_ref().is_none_or(|(least, _)| cost < *least) {
                    best = Some((cost, place));
                }
            }
        }
        if !may_map {
            return None;
        }
        if let Some((_, place)) = best {
            return self
                .survey(tier, want, &place, timeline)
                .ok()
                .map(|_| place);
        }
        let largest = space
            .placement
            .largest(want.lane)
            .map(|hole| space.room_of(hole));
        let top = space.room_at_top(want.lane);
        largest
            .into_iter()
            .chain([top])
            .find_map(|room| self.slide(tier, want, room, timeline))
    }

    /// Finds the place that needs the fewest pages, if that is fewer than `refused` needs, and
    /// leaves the plan for it.
    ///
    /// This looks at every hole that fits, so it is only for a request that would otherwise wait
    /// or fail.
    pub(super) fn choose_tighter<D: VirtualMemory>(
        &mut self,
        tier: &mut Tier<D>,
        want: &Want,
        refused: &Place,
        timeline: &Timeline,
    ) -> Option<Place> {
        let top = tier.space(want.space).room_at_top(want.lane);
        let top = self.slide(tier, want, top, timeline);
        let space = tier.space(want.space);
        let holes = space.placement.fits(want.lane, want.size);
        let (mut fewest, mut best) = (space.pages_needed(refused.start, want.size), None);
        for place in holes.flat_map(|hole| ends(space, hole, want)).chain(top) {
            let needed = space.pages_needed(place.start, want.size);
            if needed < fewest && self.survey(tier, want, &place, timeline).is_ok() {
                (fewest, best) = (needed, Some(place));
            }
        }
        best.filter(|place| self.survey(tier, want, place, timeline).is_ok())
    }

    /// The lowest place in `room` that no unfinished work is in the way of.
    fn slide<D: VirtualMemory>(
        &mut self,
        tier: &mut Tier<D>,
        want: &Want,
        room: Room,
        timeline: &Timeline,
    ) -> Option<Place> {
        let mut place = Place {
            start: room.addresses.start,
            room,
        };
        loop {
            place.start = align_up(place.start, want.align)?;
            if place.start.checked_add(want.size)? > place.room.addresses.end {
                return None;
            }
            let space = tier.space_mut(want.space);
            space.slots.grow_to(space.run(place.start, want.size).end);
            match self.survey(tier, want, &place, timeline) {
                Ok(_) => return Some(place),
                Err(slot) => place.start = tier.space(want.space).address_of(slot + 1),
            }
        }
    }

    /// Plans the backing of `place`. Returns its cost in driver time, or a slot that is in the way.
    fn survey<D: VirtualMemory>(
        &mut self,
        tier: &Tier<D>,
        want: &Want,
        place: &Place,
        timeline: &Timeline,
    ) -> Result<usize, usize> {
        let space = tier.space(want.space);
        self.start_survey(space.run(place.start, want.size));
        let mut cost = 0;
        for slot in space.slots.backed.missing(self.run.clone()) {
            // Part of a slot may be a hole of another lane, which must not find our work there.
            let is_ours = space.is_within(slot, &place.room);
            let heir = if is_ours {
                heir(tier, want)
            } else {
                Lane::OPEN
            };
            let mapped = space.slots.mapped[slot];
            if let Some(page) = mapped
                && let Some(leftover) = tier.offer(page, heir, timeline)
                && self.claim(tier, want.space, page, leftover)
            {
                self.claims.push((slot, page));
                continue;
            }
            // The driver unmaps at once, whatever work is still using the address.
            if !is_ours || mapped.is_some() && !space.slots.is_quiet(slot, timeline) {
                return Err(slot);
            }
            self.gaps.push(slot);
            cost += MAP_COST + mapped.map_or(0, |_| UNMAP_COST);
        }
        Ok(cost)
    }

    fn start_survey(&mut self, run: Range<usize>) {
        self.claims.clear();
        self.gaps.clear();
        self.supply.clear();
        self.made.clear();
        self.inherits_work = false;
        self.run = run;
        self.surveys += 1;
    }

    /// Finds idle pages for as many gaps as it can, and returns how many are left.
    pub(super) fn borrow<D: VirtualMemory>(
        &mut self,
        tier: &Tier<D>,
        want: &Want,
        location: Location,
        timeline: &Timeline,
    ) -> usize {
        let mut idle = tier.idle(location, heir(tier, want), timeline);
        while self.supply.len() < self.gaps.len()
            && let Some((page, leftover)) = idle.next()
        {
            if self.claim(tier, want.space, page, leftover) {
                self.supply.push(page);
            }
        }
        self.gaps.len() - self.supply.len()
    }

    /// Adds as gaps the slots of `place` whose idle host page could give way to a device page.
    pub(super) fn add_host_slots<D: VirtualMemory>(
        &mut self,
        tier: &Tier<D>,
        want: &Want,
        place: &Place,
        timeline: &Timeline,
    ) {
        let space = tier.space(want.space);
        let slots = &space.slots;
        let idle = slots.used.missing(self.run.clone()).filter(|&slot| {
            !space.is_frozen && slots.on_host.contains(slot) && slots.backed.contains(slot)
        });
        let claimed = self.claims.iter().map(|&(slot, _)| slot);
        let claimed = claimed.filter(|&slot| slots.on_host.contains(slot));
        self.gaps.extend(
            idle.chain(claimed).filter(|&slot| {
                space.is_within(slot, &place.room) && slots.is_quiet(slot, timeline)
            }),
        );
    }

    /// Lets the gaps after the first `needed` keep their host page, unless they got another.
    pub(super) fn keep_host_slots(&mut self, needed: usize) {
        self.gaps.truncate(needed.max(self.supply.len()));
        let replaced = &mut self.gaps[needed..];
        replaced.sort_unstable();
        self.claims
            .retain(|(slot, _)| replaced.binary_search(slot).is_err());
    }

    /// How many more host pages will be behind blocks, if the gaps that are left get such pages.
    pub(super) fn host_pages<D: VirtualMemory>(&self, tier: &Tier<D>, want: &Want) -> usize {
        let space = tier.space(want.space);
        let new_slots = space.kept().missing(self.run.clone());
        let on_host = new_slots.filter(|&slot| space.slots.on_host.contains(slot));
        let replaced = self
            .gaps
            .iter()
            .filter(|&&at| space.slots.on_host.contains(at));
        on_host.count() - replaced.count() + self.gaps.len() - self.supply.len()
    }

    /// Counts an idle page in, unless another slot of the place already relies on it.
    fn claim<D: VirtualMemory>(
        &mut self,
        tier: &Tier<D>,
        space: SpaceId,
        page: PageId,
        leftover: Leftover,
    ) -> bool {
        if self.claimed_in.len() <= page.index() {
            self.claimed_in.resize(page.index() + 1, 0);
        }
        let is_inside = tier
            .home(page)
            .is_some_and(|at| at.space == space && self.run.contains(&at.slot));
        if is_inside || self.claimed_in[page.index()] == self.surveys {
            return false;
        }
        self.claimed_in[page.index()] = self.surveys;
        self.inherits_work |= leftover == Leftover::OwnWork;
        true
    }
}

/// The places at the low and the high end of a hole.
fn ends<R: AddressRange>(
    space: &Space<R>,
    hole: SpanId,
    want: &Want,
) -> impl Iterator<Item = Place> {
    let span = &space.placement[hole];
    let starts = [lowest_start, highest_start].map(|end| end(span, want.size, want.align));
    starts.into_iter().flatten().map(move |start| Place {
        room: space.room_of(hole),
        start,
    })
}

/// The lane whose unfinished work a borrowed page may have. A frozen arena accepts none, because
/// its graph can be replayed on any stream.
fn heir<D: VirtualMemory>(tier: &Tier<D>, want: &Want) -> Lane {
    if tier.space(want.space).is_frozen {
        Lane::OPEN
    } else {
        want.lane
    }
}
