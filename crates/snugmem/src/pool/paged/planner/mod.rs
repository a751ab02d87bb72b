//! The policy: where a block goes when its best fit is not simply backed, and the driver calls
//! that this takes. It reads the other owners, changes neither, and returns a [`Plan`].

mod sizing;
mod stock;
mod survey;

use core::ops::Range;

pub(super) use sizing::Job;
use sizing::Sizing;
use survey::{Obstacle, Survey};

use super::Want;
use super::addresses::{Place, Room, Space};
use super::grid::Tier;
use super::pages::{Backing, Location, PageTable, Slots};
use crate::placement::{IntervalId, Lane, align_up, highest_start, lowest_start};
use crate::pool::Error;
use crate::pool::timeline::Timeline;

/// Both ends of this many best-fitting holes are compared. More would save little driver time,
/// and fit worse.
const HOLES_COMPARED: usize = 3;
/// While unfinished work rules out every place so far, this many holes are tried. A place beside
/// another block wastes less than one in the middle of a hole.
const HOLES_TRIED: usize = 16;
/// To save memory, a space may spread to this many times what the pool holds.
const MOST_SPREAD: u64 = 2;

/// A place, and how to back it. Sizes are in granules.
#[derive(Debug)]
pub(super) struct Plan {
    pub place: Place,
    pub backing: Backing,
    /// Whether any of the pages has unfinished work of the block's own stream.
    pub inherits_work: bool,
    /// The granule after the last that the backing covers.
    pub reach: usize,
    /// The host memory that will be behind blocks, and is not now.
    pub spilled: usize,
    /// The pages that will be in use, and are not now.
    pub used: usize,
}

/// What the planner looks at.
#[derive(Clone, Copy)]
pub(super) struct Scene<'a> {
    pub want: &'a Want,
    pub space: &'a Space,
    pub is_frozen: bool,
    pub table: &'a PageTable,
    pub timeline: &'a Timeline,
    /// `None` if only a place that needs no driver call will do.
    pub sources: Option<Sources>,
}

/// Where the pages for gaps may come from, beyond the idle ones on the device. Sizes are in
/// granules.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sources {
    /// The size of a whole new page.
    pub page: usize,
    /// That of one that is deep inside its block.
    inner_page: usize,
    /// Whether a new page ends where the block does, in place of leaving room for the next.
    is_tight: bool,
    /// How much the device can make, if the host is to supply the rest.
    device_room: Option<usize>,
    /// How much of the idle host memory in the place is to give way.
    host_to_replace: usize,
    /// A space that spreads over this many bytes goes higher only if it must.
    most_spread: u64,
}

#[derive(Debug)]
pub(super) struct Planner {
    /// By tier.
    sizing: [Sizing; 2],
    survey: Survey,
}

impl Planner {
    pub fn new(granularity: u64, page_size: Option<u64>, limit: u64) -> Result<Self, Error> {
        let small = Sizing::for_small_blocks(granularity);
        let large = Sizing::for_large_blocks(granularity, page_size, limit)?;
        Ok(Self {
            sizing: [small, large],
            survey: Survey::default(),
        })
    }

    /// The unit of each tier's pages.
    pub fn granules(&self) -> [u64; 2] {
        Tier::BOTH.map(|tier| self.sizing[tier as usize].granule)
    }

    /// The usual sources for a request that needs the driver, in a pool that holds `held` bytes.
    pub fn sources(&mut self, want: &Want, held: u64, job: &Job) -> Sources {
        let sizing = &mut self.sizing[want.tier as usize];
        sizing.observe(want.size, held);
        let [page, inner_page] = (sizing.page_sizes(job)).map(|it| (it / sizing.granule) as usize);
        Sources {
            page,
            inner_page,
            is_tight: false,
            device_room: None,
            host_to_replace: 0,
            most_spread: held.saturating_mul(MOST_SPREAD),
        }
    }

    /// Notes a trim that has left `held` bytes, after which the next job may be of any size.
    pub fn restart(&mut self, held: u64) {
        self.sizing.iter_mut().for_each(|it| it.restart(held));
    }

    /// Takes back a plan's buffers, so that the next needs no heap.
    pub fn recycle(&mut self, plan: Plan) {
        self.survey.backing = plan.backing;
    }

    /// A good place that needs no driver call.
    pub fn mapped(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        let holes = scene.holes().take(HOLES_COMPARED);
        let mut places = holes.flat_map(|hole| scene.ends(hole));
        places.find_map(|place| self.settle(scene, place))
    }

    /// The cheapest of a few good places.
    pub fn cheapest(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        self.take_stock(scene);
        let mut best = None;
        for (tried, hole) in scene.holes().take(HOLES_TRIED).enumerate() {
            if tried >= HOLES_COMPARED && best.is_some() {
                break;
            }
            for place in scene.ends(hole) {
                keep_best(&mut best, self.survey.survey(scene, &place).ok(), place);
            }
        }
        let (space, lane) = (scene.space, scene.want.lane);
        let top = || space.room_at_top(lane);
        let lowest_at_top = || scene.lowest(top().addresses.start, top());
        (best.and_then(|(_, place)| self.settle(scene, place)))
            .or_else(|| self.settle(scene, lowest_at_top().filter(|_| scene.may_climb())?))
            .or_else(|| self.slide(scene, space.room_of(space.placement().largest(lane)?)))
            .or_else(|| self.slide(scene, top()))
    }

    /// The place that needs the least new memory.
    ///
    /// This looks at every hole that fits, so it is only for a request that would otherwise wait
    /// or fail. At the top of the space idle pages of any size fit.
    pub fn tightest(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        self.take_stock(scene);
        let mut best = None;
        let consider = |survey: &mut Survey, best: &mut Option<_>, place| {
            let surveyed = survey.survey(scene, &place).ok();
            let score = surveyed.map(|_| (survey.made(Location::Device), survey.used));
            keep_best(best, score, place);
        };
        for place in scene.holes().flat_map(|hole| scene.ends(hole)) {
            consider(&mut self.survey, &mut best, place);
        }
        if (scene.may_climb() || best.is_none())
            && let Some(top) = self.slide(scene, scene.space.room_at_top(scene.want.lane))
        {
            consider(&mut self.survey, &mut best, top.place);
        }
        self.settle(scene, best?.1)
    }

    /// The plan for this very place.
    #[cfg(feature = "std")]
    pub fn exactly(&mut self, scene: &Scene<'_>, place: Place) -> Option<Plan> {
        self.take_stock(scene);
        self.settle(scene, place)
    }

    /// Improves the last plan, which is a spill's. The device memory that its gaps leave over takes
    /// the place of host pages from an earlier spill, if it fits there.
    pub fn replace_host_pages(&mut self, scene: &Scene<'_>, plan: Plan) -> Plan {
        let made = |plan: &Plan, location| plan.backing.new_granules(location);
        let left = self.survey.stock.left(Location::Device);
        let sources = scene.sources.map(|sources| {
            let unmade = sources.device_room.unwrap_or(usize::MAX) - made(&plan, Location::Device);
            let host_to_replace = unmade.saturating_add(left);
            Sources {
                host_to_replace,
                ..sources
            }
        });
        match self.settle(&Scene { sources, ..*scene }, plan.place.clone()) {
            Some(other) if made(&other, Location::Host) <= made(&plan, Location::Host) => other,
            _ => plan,
        }
    }

    fn take_stock(&mut self, scene: &Scene<'_>) {
        let idle = (scene.table).idle(scene.want.tier, scene.heir(), scene.timeline);
        self.survey.stock.refill(idle);
    }

    fn settle(&mut self, scene: &Scene<'_>, place: Place) -> Option<Plan> {
        self.survey.survey(scene, &place).ok()?;
        Some(self.survey.plan(place))
    }

    /// The lowest place in `room` that no unfinished work is in the way of.
    fn slide(&mut self, scene: &Scene<'_>, room: Room) -> Option<Plan> {
        let mut place = scene.lowest(room.addresses.start, room)?;
        while let Err(Obstacle(granule)) = self.survey.survey(scene, &place) {
            place = scene.lowest(scene.space.grid.address_of(granule), place.room)?;
        }
        Some(self.survey.plan(place))
    }

    pub fn check_invariants(&self, table: &PageTable) {
        assert_eq!(self.granules(), Tier::BOTH.map(|tier| table.granule(tier)));
        assert!(self.granules().iter().all(|it| it.is_power_of_two()));
    }
}

/// Keeps the first place with the lowest score.
fn keep_best<S: Ord>(best: &mut Option<(S, Place)>, score: Option<S>, place: Place) {
    if let Some(score) = score.filter(|it| best.as_ref().is_none_or(|(least, _)| it < least)) {
        *best = Some((score, place));
    }
}

impl Sources {
    /// The same, but a new page ends where the block does.
    pub fn tight(self) -> Self {
        Self {
            is_tight: true,
            ..self
        }
    }

    /// The same, however far the space has to spread.
    pub fn anywhere(self) -> Self {
        Self {
            most_spread: u64::MAX,
            ..self
        }
    }

    /// The same, but the device makes at most `room` granules, and the host the rest.
    pub fn spilling(self, room: usize) -> Self {
        Self {
            device_room: Some(room),
            ..self.tight()
        }
    }
}

impl Scene<'_> {
    /// A run of quiet slots that has room for the block, in a hole of another lane.
    ///
    /// A hole takes the mark of each free beside it, so the large hole of a stream that always
    /// lags never opens as a whole. Other streams would climb the space without end.
    pub fn quiet_part(&self) -> Option<(IntervalId, Range<u64>)> {
        let placement = self.space.placement();
        (placement.lanes())
            .filter_map(|lane| placement.largest(lane))
            .filter(|&hole| !placement[hole].is_free_for(self.want.lane))
            .find_map(|hole| Some((hole, self.quiet_addresses(hole)?)))
    }

    /// The lowest run of whole, quiet slots in `hole` that has room, to the run's end.
    fn quiet_addresses(&self, hole: IntervalId) -> Option<Range<u64>> {
        let (slots, grid) = (self.slots(), self.space.grid);
        let inside = grid.within(&self.space.room_of(hole).addresses);
        let has_room = |run: &Range<usize>| grid.bytes(run.len()) >= self.want.size;
        let mut quiet = inside.start..inside.start;
        for at in slots.touching(inside.clone()) {
            let slot = &slots[at];
            if inside.start <= at && slot.end() <= inside.end && slot.is_quiet(self.timeline) {
                quiet.end = slot.end();
            } else if has_room(&quiet) {
                break;
            } else {
                quiet = slot.end()..slot.end();
            }
        }
        has_room(&quiet).then(|| grid.address_of(quiet.start)..grid.address_of(quiet.end))
    }

    fn slots(&self) -> &Slots {
        &self.table[self.want.space]
    }

    /// The lane whose unfinished work a borrowed page may have. A frozen arena accepts none,
    /// because its graph can be replayed on any stream.
    fn heir(&self) -> Lane {
        match self.is_frozen {
            true => Lane::OPEN,
            false => self.want.lane,
        }
    }

    /// Whether the block may go to the top of the space although it has a place lower down.
    fn may_climb(&self) -> bool {
        (self.sources).is_some_and(|sources| self.space.spread() < sources.most_spread)
    }

    /// Whether a slot's page may be unmapped. The driver does that at once, whatever work is
    /// still using the address.
    fn may_clear(&self, slot: usize) -> bool {
        let slot = &self.slots()[slot];
        !slot.is_kept() && slot.is_quiet(self.timeline)
    }

    /// The holes that the block fits in, best first.
    fn holes(&self) -> impl Iterator<Item = IntervalId> {
        self.space.placement().fits(self.want.lane, self.want.size)
    }

    /// The places at the low and the high end of a hole. The topmost hole has only the first, so
    /// that it stays at the top, where it can grow.
    fn ends(&self, hole: IntervalId) -> impl Iterator<Item = Place> {
        let (interval, want) = (&self.space.placement()[hole], self.want);
        let starts = [lowest_start, highest_start].map(|end| end(interval, want.size, want.align));
        let count = if self.space.is_at_top(interval) { 1 } else { 2 };
        let starts = starts.into_iter().take(count).flatten();
        starts.map(move |start| Place {
            room: self.space.room_of(hole),
            start,
        })
    }

    /// The lowest place in `room` that starts at `address` or above.
    fn lowest(&self, address: u64, room: Room) -> Option<Place> {
        let start = align_up(address, self.want.align)?;
        let fits = start.checked_add(self.want.size)? <= room.addresses.end;
        fits.then_some(Place { room, start })
    }
}
