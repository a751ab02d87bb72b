//! The policy: where a block goes when its best fit is not simply backed, and the driver calls
//! that this takes. It reads the other owners, changes neither, and returns a [`Plan`].

mod loads;
mod scene;
mod sizing;
mod stock;
mod survey;
mod thrift;

use alloc::vec::Vec;

use loads::Loads;
pub(super) use scene::Scene;
pub(super) use sizing::Job;
use sizing::{FIRST_BYTES, Sizing};
use survey::{Obstacle, Survey};
use thrift::Thrift;

use super::Want;
use super::addresses::{Place, Room};
use super::grid::Tier;
use super::pages::{Backing, Idle, Location, PageTable};
use crate::pool::{Error, Stats};

/// This many best-fitting holes are compared. More would save little driver time,
/// and fit worse.
const HOLES_COMPARED: usize = 8;
/// So many are looked at for a place that is mapped already, which is on the way of warm requests.
const MAPPED_HOLES: usize = 3;
/// While unfinished work rules out every place so far, this many holes are tried. A place beside
/// another block wastes less than one in the middle of a hole.
const HOLES_TRIED: usize = 16;
/// Up to this fraction past the live peak, memory may be spent to save driver calls. Beyond it,
/// calls are spent to save memory.
const FAIR_WASTE: u64 = 64;
/// A peak is usually made by a block with this many pages to map, and beside those calls a few
/// more are little.
const MANY_FILLS: usize = 16;
/// Each byte of a new page excuses this many that are borrowed.
const BORROWED_FOR_NEW: u64 = 4;
/// A request that could wait instead compares this many holes for the tightest place.
const HOLES_SQUEEZED: usize = 256;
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
    /// Whether the block shares no page with another, but for a single granule at each end.
    is_apart: bool,
    /// A gap gets new pages rather than borrowed ones if they add up to no more than this.
    leeway: usize,
    /// How far the pool can grow without a wasteful new peak.
    fair_growth: usize,
    /// How much the device can make, if the host is to supply the rest.
    device_room: Option<usize>,
    /// How much of the idle host memory in the place is to give way.
    host_to_replace: usize,
    /// A space that spreads over this many bytes goes higher only if it must.
    most_spread: u64,
}

#[derive(Debug)]
pub(super) struct Planner {
    pub loads: Loads,
    pub thrift: Thrift,
    /// By tier.
    sizing: [Sizing; 2],
    survey: Survey,
    /// The bytes of borrowed pages that no growth excuses. A pool with nothing idle to spare may
    /// borrow, for each request, the very pages that the next needs. A little more memory ends that.
    churn: u64,
}

impl Planner {
    pub fn new(granularity: u64, page_size: Option<u64>, limit: u64) -> Result<Self, Error> {
        let small = Sizing::for_small_blocks(granularity);
        let large = Sizing::for_large_blocks(granularity, page_size, limit)?;
        Ok(Self {
            loads: Loads::new(!large.is_fixed()),
            thrift: Thrift::default(),
            sizing: [small, large],
            survey: Survey::default(),
            churn: 0,
        })
    }

    /// The unit of each tier's pages.
    pub fn granules(&self) -> [u64; 2] {
        Tier::BOTH.map(|tier| self.sizing[tier as usize].granule)
    }

    /// The usual sources for a request that needs the driver.
    pub fn sources(&mut self, want: &Want, job: &Job) -> Sources {
        let sizing = &mut self.sizing[want.tier as usize];
        sizing.observe(want.size, job.held);
        let fair = job.peak_live + job.peak_live / FAIR_WASTE;
        let growth_to = |bytes: u64| (bytes.saturating_sub(job.held) / sizing.granule) as usize;
        let [page, inner_page] = (sizing.page_sizes(job)).map(|it| (it / sizing.granule) as usize);
        Sources {
            page,
            inner_page,
            is_tight: false,
            is_apart: false,
            leeway: if self.churn > job.held {
                growth_to(fair)
            } else {
                0
            },
            fair_growth: growth_to(fair.max(job.peak_held)),
            device_room: None,
            host_to_replace: 0,
            most_spread: job.held.saturating_mul(MOST_SPREAD),
        }
    }

    /// Notes a trim that has left `held` bytes, after which the next job may be of any size.
    pub fn restart(&mut self, held: u64) {
        if held < FIRST_BYTES {
            self.sizing.iter_mut().for_each(Sizing::restart);
            self.loads = Loads::new(!self.sizing[Tier::Large as usize].is_fixed());
            (self.thrift, self.churn) = (Thrift::default(), 0);
        }
    }

    /// Whether the next large block should have pages of its own.
    #[inline]
    pub fn keeps_apart(&self) -> bool {
        self.loads.is_loading() || self.thrift.is_on()
    }

    /// Notes that the pool has grown, and has `unused` bytes that no block uses.
    pub fn note_growth(&mut self, unused: u64, stats: &Stats) {
        let sizing = &mut self.sizing[Tier::Large as usize];
        let peak = stats.peak_live_bytes + stats.pending_bytes;
        if !sizing.is_fixed() && stats.held_bytes >= peak {
            let waste = unused.min(stats.held_bytes - peak);
            sizing.note_waste(waste, peak);
            self.thrift.note_waste(waste, peak, stats.live_blocks);
        }
    }

    /// Notes that a plan was carried out. Its buffers are kept, so that the next needs no heap.
    pub fn note_taken(&mut self, want: &Want, plan: Plan) {
        let granule = self.sizing[want.tier as usize].granule;
        for fill in &plan.backing.fills {
            let bytes = granule * fill.granules.len() as u64;
            self.churn = if fill.is_new {
                self.churn.saturating_sub(BORROWED_FOR_NEW * bytes)
            } else {
                self.churn + bytes
            };
        }
        self.survey.backing = plan.backing;
    }

    /// Tells it the idle pages that the next plans may borrow.
    pub fn restock(&mut self, idle: Vec<Idle>) {
        self.survey.stock.refill(idle);
    }

    /// A good place that needs no driver call.
    pub fn mapped(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        let mut places = scene.places().take(MAPPED_HOLES).flatten();
        places.find_map(|place| self.settle(scene, place))
    }

    /// The cheapest of a few good places.
    pub fn cheapest(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        let mut best = None;
        for (tried, place) in scene.places().take(HOLES_TRIED).enumerate() {
            if tried >= HOLES_COMPARED && best.is_some() {
                break;
            }
            if let Some(place) = place {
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

    /// The last plan, or if that would make a wasteful peak, one whose pages end with the block.
    /// Where unfinished work has narrowed the choice, it looks at more places too.
    pub fn cut_if_wasteful(&mut self, scene: &Scene<'_>, plan: Plan) -> Plan {
        let growth = |plan: &Plan| plan.backing.new_granules(Location::Device);
        let is_wasteful =
            |it: &Sources| growth(&plan) > it.fair_growth && plan.backing.fills.len() >= MANY_FILLS;
        let cut = scene.sources.filter(is_wasteful).and_then(|sources| {
            let sources = Some(sources.tight());
            let scene = &Scene { sources, ..*scene };
            match scene.timeline.is_finished() {
                true => self.settle(scene, plan.place.clone()),
                false => self.tightest(scene),
            }
        });
        cut.filter(|cut| growth(cut) < growth(&plan))
            .unwrap_or(plan)
    }

    /// The place that needs the least new memory.
    ///
    /// This looks at many holes, or as a last resort at all, so it is only for a request that would
    /// otherwise wait, fail or make a wasteful peak. At the top of the space idle pages of any size fit.
    pub fn tightest(&mut self, scene: &Scene<'_>) -> Option<Plan> {
        let mut best = None;
        let consider = |survey: &mut Survey, best: &mut Option<_>, place| {
            let surveyed = survey.survey(scene, &place).ok();
            let score = surveyed.map(|_| (survey.made(Location::Device), survey.used));
            keep_best(best, score, place);
        };
        let is_last_resort = scene.sources.is_some_and(|it| it.most_spread == u64::MAX);
        let holes = scene.holes().take(if is_last_resort {
            usize::MAX
        } else {
            HOLES_SQUEEZED
        });
        for place in holes.flat_map(|hole| scene.ends(hole)) {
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
            leeway: 0,
            ..self
        }
    }

    /// The same, but the block gets pages of its own. They waste nothing, so they can be larger.
    pub fn apart(self) -> Self {
        Self {
            is_apart: true,
            page: 2 * self.page,
            ..self.tight()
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
