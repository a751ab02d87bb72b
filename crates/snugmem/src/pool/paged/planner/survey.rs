//! How one place would be backed: which pages come home, which are borrowed and which are made.
//!
//! ```text
//! block        |=================================|
//! slots     | home  | claim |       gap          :    |
//! fills                     | borrowed | new page     |   the last may pass the block's end
//! ```
//!
//! Sizes are in granules. A gap's *slack* is how far its last page may pass it.

use alloc::vec::Vec;
use core::ops::Range;

use super::stock::Stock;
use super::{Plan, Scene, Sources};
use crate::placement::Lane;
use crate::pool::paged::addresses::Place;
use crate::pool::paged::pages::{Backing, Fill, Idle, Leftover, Location, Slots};

/// What driver calls cost, in microseconds on an H200. Only their proportions matter.
const CREATE_COST: u64 = 16;
const MAP_COST: u64 = 42;
const UNMAP_COST: u64 = 26;
const HOST_BYTES_PER_COST: u64 = 4000;
/// A page is deep inside a block when this many come before it and this many after.
const DEEP: usize = 16;

/// Something is in the way of a place, and of every other that starts below this granule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Obstacle(pub usize);

/// The backing of the place that was last surveyed. It is kept between requests for its buffers.
#[derive(Debug, Default)]
pub(super) struct Survey {
    pub stock: Stock,
    pub backing: Backing,
    inherits_work: bool,
    reach: usize,
    spilled: usize,
    /// As in a [`Plan`], like the three above.
    pub used: usize,
    /// The granules of the new pages, by location.
    made: [usize; 2],
    gaps: Vec<Range<usize>>,
}

impl Sources {
    /// The size of a new page that comes after `fills` others, when `needed` granules are left.
    fn new_page(&self, fills: usize, needed: usize, slack: usize) -> usize {
        // Powers of two fit together best when they are borrowed later.
        let most = 1 << (needed + slack).ilog2();
        if self.is_tight {
            self.page.min(needed)
        } else if fills >= DEEP && needed >= DEEP * self.page {
            self.inner_page
        } else if needed + slack >= self.page {
            self.page
        } else {
            most
        }
    }
}

impl Survey {
    /// The granules of the new pages in `location`.
    pub fn made(&self, location: Location) -> usize {
        self.made[location as usize]
    }

    /// The plan for `place`, which must be the last that was surveyed.
    pub fn plan(&mut self, place: Place) -> Plan {
        Plan {
            place,
            backing: core::mem::take(&mut self.backing),
            inherits_work: self.inherits_work,
            reach: self.reach,
            spilled: self.spilled,
            used: self.used,
        }
    }

    /// Plans the backing of `place`, and returns its cost in driver time.
    pub fn survey(&mut self, scene: &Scene<'_>, place: &Place) -> Result<u64, Obstacle> {
        let slots = scene.slots();
        let run = slots.grid.run(place.start, scene.want.size);
        // Part of a granule may be a hole of another lane, which must not find our work there.
        let own = slots.grid.within(&place.room.addresses);
        self.start_survey(&run);
        self.keep_homes(scene, &run);
        let inside = slots
            .grid
            .within(&(place.start..place.start + scene.want.size));
        let mut cost = self.claim_or_clear(scene, [&run, &inside, &own])?;
        let (Some(first), Some(last)) = (self.gaps.first(), self.gaps.last()) else {
            return Ok(cost);
        };
        let sources = scene.sources.ok_or(Obstacle(first.end))?;
        if last.end > own.end {
            return Err(Obstacle(last.end));
        } else if first.start < own.start {
            return Err(Obstacle(own.start));
        }
        for gap in 0..self.gaps.len() {
            let gap = self.gaps[gap].clone();
            if sources.is_apart {
                let start = inside.start.clamp(gap.start, gap.end);
                let end = inside.end.clamp(start, gap.end);
                for part in [gap.start..start, start..end, end..gap.end] {
                    self.tile(part.clone(), part, sources);
                }
                continue;
            }
            let bounds = widen(
                scene,
                &gap,
                &run,
                &own,
                sources.page.max(self.stock.largest()),
            );
            let covered = self.tile(gap.clone(), bounds, sources);
            cost += UNMAP_COST * pages_beyond(slots, &gap, &covered);
        }
        let made = self.backing.fills.iter().filter(|fill| fill.is_new).count() as u64;
        let on_host = slots.grid.bytes(self.made(Location::Host)) / HOST_BYTES_PER_COST;
        Ok(cost + MAP_COST * self.backing.fills.len() as u64 + CREATE_COST * made + on_host)
    }

    fn start_survey(&mut self, run: &Range<usize>) {
        self.stock.start_survey();
        self.backing.run = run.clone();
        self.backing.claims.clear();
        self.backing.fills.clear();
        self.gaps.clear();
        (self.inherits_work, self.reach) = (false, run.end);
        (self.spilled, self.used, self.made) = (0, 0, [0; 2]);
    }

    /// Takes the idle pages that are at home in the place, so that no other slot relies on them.
    fn keep_homes(&mut self, scene: &Scene<'_>, run: &Range<usize>) {
        let slots = scene.slots();
        for slot in slots.touching(run.clone()).map(|slot| &slots[slot]) {
            if let Some(page) = slot.page.filter(|_| slot.is_home) {
                self.stock.take(page);
            }
        }
    }

    /// Finds the claims and the gaps, and returns the cost of unmapping what is in the gaps. The
    /// granules are those that the block touches, those that it fills, and those of its room.
    fn claim_or_clear(
        &mut self,
        scene: &Scene<'_>,
        [run, inside, own]: [&Range<usize>; 3],
    ) -> Result<u64, Obstacle> {
        let (slots, mut cost, mut seen) = (scene.slots(), 0, run.start);
        let mut obstacle = None;
        let is_apart = scene.sources.is_some_and(|sources| sources.is_apart);
        let mut to_replace = scene.sources.map_or(0, |sources| sources.host_to_replace);
        for at in slots.touching(run.clone()) {
            let slot = &slots[at];
            let (granules, is_own) = (slot.end() - at, own.start <= at && slot.end() <= own.end);
            let heir = if is_own { scene.heir() } else { Lane::OPEN };
            seen = slot.end();
            let is_inside = granules == 1 || inside.start <= at && slot.end() <= inside.end;
            if is_apart && !is_inside && !slot.is_kept() {
                if !scene.may_clear(at) {
                    obstacle = Some(Obstacle(slot.end()));
                }
            } else if slot.is_on_host && granules <= to_replace && is_own && scene.may_clear(at) {
                to_replace -= granules;
            } else if slot.is_home {
                self.count(granules * usize::from(!slot.is_kept()), slot.is_on_host);
                continue;
            } else if let Some(page) = slot.page
                && let Some(leftover) = scene.table.offer(page, heir, scene.timeline)
                && self.stock.take(page)
            {
                self.backing.claims.push((at, page));
                self.count(granules, slot.is_on_host);
                self.inherits_work |= leftover == Leftover::OwnWork;
                self.reach = self.reach.max(slot.end());
                continue;
            } else if scene.sources.is_none() {
                return Err(Obstacle(slot.end()));
            } else if !scene.may_clear(at) {
                obstacle = Some(Obstacle(slot.end()));
            }
            cost += slot.page.map_or(0, |_| UNMAP_COST);
            self.add_gap(at.max(run.start)..slot.end().min(run.end));
        }
        if seen < run.end {
            self.add_gap(seen..run.end);
        }
        obstacle.map_or(Ok(cost), Err)
    }

    fn add_gap(&mut self, gap: Range<usize>) {
        match self.gaps.last_mut() {
            Some(last) if last.end == gap.start => last.end = gap.end,
            _ => self.gaps.push(gap),
        }
    }

    fn count(&mut self, granules: usize, is_on_host: bool) {
        self.used += granules;
        self.spilled += if is_on_host { granules } else { 0 };
    }

    /// Covers a gap with pages that stay within `bounds`, and returns what they cover. It works
    /// from an end that has no slack.
    fn tile(&mut self, gap: Range<usize>, bounds: Range<usize>, sources: Sources) -> Range<usize> {
        let is_upwards = bounds.start == gap.start;
        let (mut covered, slack) = if is_upwards {
            (gap.start..gap.start, bounds.end - gap.end)
        } else {
            (gap.end..gap.end, gap.start - bounds.start)
        };
        while covered.len() < gap.len() {
            let (granules, location, idle) =
                self.next_page(gap.len() - covered.len(), slack, sources);
            let start = if is_upwards {
                covered.end
            } else {
                covered.start - granules
            };
            covered = covered.start.min(start)..covered.end.max(start + granules);
            self.count(granules, location == Location::Host);
            match idle {
                Some(idle) => self.inherits_work |= idle.leftover == Leftover::OwnWork,
                None => self.made[location as usize] += granules,
            }
            self.backing.fills.push(Fill {
                granules: start..start + granules,
                location,
                page: idle.map(|idle| idle.page),
                is_new: idle.is_none(),
            });
        }
        self.reach = self.reach.max(covered.end);
        covered
    }

    /// The order is: an idle device page, a new one, an idle host page, a new one.
    fn next_page(
        &mut self,
        needed: usize,
        slack: usize,
        sources: Sources,
    ) -> (usize, Location, Option<Idle>) {
        let new = sources.new_page(self.backing.fills.len(), needed, slack);
        let room = sources.device_room.unwrap_or(usize::MAX) - self.made(Location::Device);
        let is_affordable = self.made(Location::Device) + needed.max(new) <= sources.leeway;
        if !is_affordable && let Some(idle) = self.borrow(needed, slack, sources.page) {
            (idle.granules, Location::Device, Some(idle))
        } else if room > 0 {
            (new.min(room), Location::Device, None)
        } else if let Some(idle) = self.stock.take_largest(Location::Host, 0..needed + 1) {
            // It does not pass the block, since all of it counts against the allowance.
            (idle.granules, Location::Host, Some(idle))
        } else {
            (new, Location::Host, None)
        }
    }

    /// Takes a device page that passes the gap by at most a `page`, else the largest that fits
    /// in the gap, else any that ends it.
    fn borrow(&mut self, needed: usize, slack: usize, page: usize) -> Option<Idle> {
        let (stock, enough) = (&mut self.stock, |over: usize| needed..needed + over + 1);
        (stock.take_smallest(Location::Device, enough(slack.min(page))))
            .or_else(|| stock.take_largest(Location::Device, 0..needed))
            .or_else(|| stock.take_smallest(Location::Device, enough(slack)))
    }
}

/// A gap with the granules round it that its pages may cover too: up to `most` past the block's
/// end, or else below its start.
fn widen(
    scene: &Scene<'_>,
    gap: &Range<usize>,
    run: &Range<usize>,
    own: &Range<usize>,
    most: usize,
) -> Range<usize> {
    let (slots, mut bounds) = (scene.slots(), gap.clone());
    if gap.end == run.end {
        let above = gap.end..own.end.min(gap.end + most);
        let obstacle = slots
            .touching(above.clone())
            .find(|&at| !scene.may_clear(at));
        bounds.end = obstacle.unwrap_or(above.end);
    }
    if gap.start == run.start && bounds.end == gap.end {
        let below = own.start.max(gap.start.saturating_sub(most))..gap.start;
        let obstacles = slots
            .touching(below.clone())
            .filter(|&at| !scene.may_clear(at));
        bounds.start = obstacles.last().map_or(below.start, |at| slots[at].end());
    }
    bounds
}

/// How many mapped slots lie in `covered` without touching `gap`.
fn pages_beyond(slots: &Slots, gap: &Range<usize>, covered: &Range<usize>) -> u64 {
    let beyond = [covered.start..gap.start, gap.end..covered.end];
    let touched = beyond.into_iter().flat_map(|run| slots.touching(run));
    let apart = touched.filter(|&at| slots[at].end() <= gap.start || at >= gap.end);
    apart.filter(|&at| slots[at].page.is_some()).count() as u64
}
