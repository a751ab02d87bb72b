//! Which pages are idle, at a cost that does not grow with the pool.
//!
//! The warm path cannot afford to keep an ordered list. So a free only notes its pages, and only
//! if the index does not know them already, and an allocation tells it nothing. The index files the
//! noted pages when it is asked, and drops those that it then finds in use.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::table::{Location, PageId, PageTable};
use crate::placement::{Lane, Mark};
use crate::pool::paged::grid::{SpaceId, Tier};
use crate::pool::timeline::Timeline;

/// What a block that takes an idle page would find on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pool::paged) enum Leftover {
    Nothing,
    /// Unfinished work of the block's own stream, which runs first.
    OwnWork,
}

/// A page that no block is using.
#[derive(Clone, Copy, Debug)]
pub(in crate::pool::paged) struct Idle {
    pub page: PageId,
    pub granules: usize,
    pub location: Location,
    pub leftover: Leftover,
    pub turn: Turn,
}

/// The order in which idle pages are borrowed or given back: first those that are the least
/// likely to be wanted where they are. Best fit avoids high addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool::paged) enum Turn {
    Homeless,
    AtHome {
        mappings: usize,
        slot: Reverse<usize>,
        space: SpaceId,
    },
}

/// Pages that are alike, and that one lane may have. The open lane stands for anyone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    heir: Lane,
    tier: Tier,
    location: Location,
    granules: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// It is not idle.
    Unknown,
    /// It is among the noted pages, so its filing may be out of date.
    Noted,
    /// It is filed, though a block may have used it since.
    Filed,
}

/// A page's entries in the two ordered sets.
#[derive(Clone, Copy, Debug, Default)]
struct Filing {
    /// `None` while several lanes have work on it.
    offered: Option<(Kind, Turn)>,
    waits_for: Option<Mark>,
}

#[derive(Debug, Default)]
pub(super) struct IdleIndex {
    /// By page, like the filings.
    standings: Vec<Standing>,
    filings: Vec<Filing>,
    /// It has room for every page, so that a free needs no heap.
    noted: Vec<PageId>,
    offered: BTreeSet<(Kind, Turn, PageId)>,
    /// The pages to file again when a lane passes an epoch.
    waiting: BTreeSet<(Lane, u64, PageId)>,
    advances_seen: u64,
}

impl IdleIndex {
    pub(super) fn add(&mut self, page: PageId) {
        if page.index() == self.standings.len() {
            self.standings.push(Standing::Unknown);
            self.filings.push(Filing::default());
            self.noted.reserve(self.standings.len() - self.noted.len());
        }
        self.note_change(page);
    }

    #[inline]
    pub(super) fn note_free(&mut self, page: PageId) {
        if self.standings[page.index()] == Standing::Unknown {
            self.note_change(page);
        }
    }

    pub(super) fn note_change(&mut self, page: PageId) {
        if core::mem::replace(&mut self.standings[page.index()], Standing::Noted) != Standing::Noted
        {
            self.noted.push(page);
        }
    }

    fn note_finished(&mut self, timeline: &Timeline) {
        let of_lane = |lane| {
            self.waiting
                .range((lane, 0, PageId::FIRST)..=(lane, timeline.passed(lane), PageId::LAST))
        };
        let finished: Vec<_> = match timeline.advanced_since(&mut self.advances_seen) {
            Some(lanes) => lanes.iter().copied().flat_map(of_lane).copied().collect(),
            None => timeline.lanes().flat_map(of_lane).copied().collect(),
        };
        finished
            .into_iter()
            .for_each(|(.., page)| self.note_change(page));
    }

    fn file(&mut self, page: PageId, filing: Option<Filing>) {
        let (new, standing) = filing.map_or((Filing::default(), Standing::Unknown), |it| {
            (it, Standing::Filed)
        });
        let old = core::mem::replace(&mut self.filings[page.index()], new);
        self.standings[page.index()] = standing;
        old.offered
            .map(|(kind, turn)| self.offered.remove(&(kind, turn, page)));
        old.waits_for
            .map(|mark| self.waiting.remove(&(mark.lane, mark.epoch, page)));
        self.offered
            .extend(new.offered.map(|(kind, turn)| (kind, turn, page)));
        self.waiting
            .extend(new.waits_for.map(|mark| (mark.lane, mark.epoch, page)));
    }

    /// The entries from the first of `kind` on.
    fn offered_from(&self, kind: Kind) -> impl Iterator<Item = (Kind, Turn, PageId)> {
        self.offered
            .range((kind, Turn::Homeless, PageId::FIRST)..)
            .copied()
    }
}

impl PageTable {
    /// Whether `page` is idle and `heir` may have it now. The open lane stands for anyone.
    #[inline]
    pub fn offer(&self, page: PageId, heir: Lane, timeline: &Timeline) -> Option<Leftover> {
        let Some(home) = self[page].home else {
            return Some(Leftover::Nothing);
        };
        if self[home].is_kept() {
            return None;
        }
        let mut unfinished = self[home].uses().filter(|&mark| !timeline.has_passed(mark));
        unfinished.try_fold(Leftover::Nothing, |_, mark| {
            (mark.lane == heir).then_some(Leftover::OwnWork)
        })
    }

    /// The idle pages of a tier that `heir` may have now. Of each size it gives only the first few
    /// in turn, which would cover `granules` with two to spare.
    pub fn idle(
        &mut self,
        tier: Tier,
        heir: Lane,
        granules: usize,
        timeline: &Timeline,
    ) -> Vec<Idle> {
        self.refile(timeline);
        let mut idle = Vec::new();
        for lane in [Lane::OPEN]
            .into_iter()
            .chain((heir != Lane::OPEN).then_some(heir))
        {
            let mut from = Kind {
                heir: lane,
                tier,
                location: Location::Device,
                granules: 0,
            };
            let is_wanted =
                |(kind, ..): &(Kind, Turn, PageId)| (kind.heir, kind.tier) == (lane, tier);
            while let Some((kind, ..)) = { self.index.offered_from(from).next().filter(is_wanted) }
            {
                let count = granules.div_ceil(kind.granules).saturating_add(2);
                self.gather(kind, heir, count, timeline, &mut idle);
                from = Kind {
                    granules: kind.granules + 1,
                    ..kind
                };
            }
        }
        idle
    }

    /// A tier's idle pages whose work has finished, in the order in which to part with them.
    pub fn finished(&mut self, tier: Tier, location: Location, timeline: &Timeline) -> Vec<Idle> {
        let mut pages = self.idle(tier, Lane::OPEN, usize::MAX, timeline);
        pages.retain(|idle| idle.location == location);
        pages.sort_unstable_by_key(|idle| idle.turn);
        pages
    }

    /// The device bytes of a tier that `heir` may have now.
    pub fn idle_bytes(&mut self, tier: Tier, heir: Lane, timeline: &Timeline) -> u64 {
        let idle = self.idle(tier, heir, usize::MAX, timeline).into_iter();
        let on_device = idle.filter(|idle| idle.location == Location::Device);
        self.bytes(tier, on_device.map(|idle| idle.granules).sum())
    }

    /// The same, summed over the tiers but `spared`.
    pub fn idle_in_others(&mut self, spared: Option<Tier>, heir: Lane, timeline: &Timeline) -> u64 {
        let tiers = Tier::except(spared);
        tiers.map(|it| self.idle_bytes(it, heir, timeline)).sum()
    }

    /// The idle pages in `location` that would fit `at`, and are mapped nowhere.
    #[cfg(feature = "std")]
    pub fn spares(
        &mut self,
        location: Location,
        at: super::SlotId,
        timeline: &Timeline,
    ) -> impl Iterator<Item = PageId> {
        self.refile(timeline);
        let (tier, granules) = (self[at.space].tier, self[at.space].width(at.slot));
        let kind = Kind {
            heir: Lane::OPEN,
            tier,
            location,
            granules,
        };
        let homeless = (self.index.offered_from(kind))
            .take_while(move |it| (it.0, it.1) == (kind, Turn::Homeless));
        homeless
            .map(|(.., page)| page)
            .filter(|&page| self[page].mappings.is_empty())
    }

    /// Adds up to `count` pages of one kind to `idle`, and notes those that are no longer of it.
    fn gather(
        &mut self,
        kind: Kind,
        heir: Lane,
        count: usize,
        timeline: &Timeline,
        idle: &mut Vec<Idle>,
    ) {
        let (
            Kind {
                granules, location, ..
            },
            mut stale,
        ) = (kind, Vec::new());
        let alike = self.index.offered_from(kind).take_while(|it| it.0 == kind);
        let offers = alike.filter_map(|(_, turn, page)| {
            let leftover = self.offer(page, heir, timeline);
            stale.extend(leftover.is_none().then_some(page));
            Some(Idle {
                page,
                granules,
                location,
                leftover: leftover?,
                turn,
            })
        });
        idle.extend(offers.take(count));
        stale.into_iter().for_each(|it| self.index.note_change(it));
    }

    fn refile(&mut self, timeline: &Timeline) {
        self.index.note_finished(timeline);
        while let Some(page) = self.index.noted.pop() {
            self.index.file(page, self.filing(page, timeline));
        }
    }

    fn is_idle(&self, page: PageId) -> bool {
        let page = self.pages.get(page.index());
        page.is_some_and(|it| it.home.map_or(!it.is_saved, |home| !self[home].is_kept()))
    }

    /// How a page should be filed, if it is idle.
    fn filing(&self, id: PageId, timeline: &Timeline) -> Option<Filing> {
        let page = self.is_idle(id).then(|| &self[id])?;
        let uses = page.home.into_iter().flat_map(|home| self[home].uses());
        let mut unfinished = uses.filter(|&mark| !timeline.has_passed(mark));
        let waits_for = unfinished.next();
        let kind = Kind {
            heir: waits_for.map_or(Lane::OPEN, |mark| mark.lane),
            tier: page.tier,
            location: page.location,
            granules: page.granules,
        };
        let turn = page.home.map_or(Turn::Homeless, |home| Turn::AtHome {
            mappings: page.mappings.len(),
            slot: Reverse(home.slot),
            space: home.space,
        });
        let is_offered = unfinished.all(|mark| mark.lane == kind.heir);
        Some(Filing {
            offered: is_offered.then_some((kind, turn)),
            waits_for,
        })
    }

    /// Panics unless every idle page is noted or filed, and the ordered sets have just the filings.
    pub(super) fn check_index(&self) {
        let index = &self.index;
        let (mut offered, mut waiting) = (BTreeSet::new(), BTreeSet::new());
        let noted = BTreeSet::from_iter(index.noted.iter().copied());
        assert_eq!(noted.len(), index.noted.len());
        for (at, (&standing, filing)) in index.standings.iter().zip(&index.filings).enumerate() {
            let page = PageId::new(at);
            assert!(standing != Standing::Unknown || !self.is_idle(page));
            assert_eq!(standing == Standing::Noted, noted.contains(&page));
            offered.extend(filing.offered.map(|(kind, turn)| (kind, turn, page)));
            waiting.extend(filing.waits_for.map(|mark| (mark.lane, mark.epoch, page)));
        }
        assert!(offered == index.offered && waiting == index.waiting);
    }
}
