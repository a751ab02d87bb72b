//! How holes leave their lanes: when their work has finished, or where they never had any.
//!
//! ```text
//! a hole of lane 1    |   clean   | freed on lane 1 |      clean      |
//!                       was open                      was open, or new
//! ```

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::bins::{BINS, Bins};
use super::{IntervalId, Lane, Mark, Placement};

/// A full set of bins takes 4 KiB, so any lane after this many keeps its holes in one tree.
const LANES_WITH_BINS: usize = 64;
/// A request looks into the holes of this many other lanes.
const LANES_LOOKED_AT: usize = 64;
/// It opens the clean ends of this many holes of each.
const HOLES_LOOKED_AT: usize = 4;

#[derive(Debug)]
pub(super) struct LaneHoles<Roots: ?Sized = [IntervalId]> {
    /// Its place in the list of lanes. That of the open lane, which is not in it, means nothing.
    pub(super) listed_at: Option<u32>,
    /// The epoch up to which this lane's holes were last opened.
    opened: u64,
    pub(super) bins: Bins<Roots>,
}

impl LaneHoles {
    fn with_bins<const N: usize>() -> Box<Self> {
        Box::new(LaneHoles {
            listed_at: None,
            opened: 0,
            bins: Bins::<[IntervalId; N]>::new(),
        })
    }
}

impl Placement {
    /// Opens every hole whose lane has passed its epoch. `passed` gives each lane's progress, which
    /// has changed only for the `advanced` lanes if those are known.
    ///
    /// A lane's holes are visited only when it has advanced, and those that stay behind were
    /// freed since its last fence. So each free pays for the visits to its hole.
    pub(crate) fn open(&mut self, advanced: Option<&[Lane]>, passed: impl Fn(Lane) -> u64) {
        match advanced.filter(|lanes| lanes.len() <= self.listed.len()) {
            Some(lanes) => lanes.iter().for_each(|&it| self.open_lane(it, passed(it))),
            None => (0..self.listed.len()).rev().for_each(|at| {
                let lane = self.listed[at];
                self.open_lane(lane, passed(lane));
            }),
        }
    }

    /// Opens the clean ends of some holes of the lanes other than `asker`. Without this, each busy
    /// stream would keep all the free room that it ever touched.
    pub(crate) fn open_clean_ends(&mut self, asker: Lane) {
        for lane in Vec::from_iter(self.lanes().filter(|&lane| lane != asker)) {
            for _ in 0..HOLES_LOOKED_AT {
                let largest = self.bins(lane).and_then(|it| it.last(&self.intervals));
                if !largest.is_some_and(|hole| self.open_ends_of(hole)) {
                    break;
                }
            }
        }
    }

    /// The smallest hole of `lane` itself that fits, and the start in it that uses the least of
    /// its clean ends.
    pub(crate) fn own_fit(&self, lane: Lane, size: u64, align: u64) -> Option<(IntervalId, u64)> {
        let id = self.first_in(lane, (size, 0))?;
        let hole = &self[id];
        let start = (hole.offset + hole.clean_ends()[0]).min(hole.end() - size) & !(align - 1);
        (start >= hole.offset).then_some((id, start))
    }

    /// Opens the clean ends of a lane's hole, and says whether it had any.
    pub(crate) fn open_ends_of(&mut self, hole: IntervalId) -> bool {
        let (whole, [low, high]) = (self[hole], self[hole].clean_ends());
        if high > 0 {
            self.open_part(hole, whole.end() - high, high);
        }
        if low > 0 && low < whole.size {
            self.open_part(hole, whole.offset, low);
        }
        low > 0 || high > 0
    }

    /// Lets every lane have a part of a hole that no unfinished work has used.
    pub(crate) fn open_part(&mut self, hole: IntervalId, offset: u64, size: u64) {
        let taken = self.take(hole, offset, size);
        self.release(taken, Mark::OPEN);
    }

    /// Lanes but the open one that may have holes: all, or if they are many, the latest to get any.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.listed.iter().rev().take(LANES_LOOKED_AT).copied()
    }

    fn open_lane(&mut self, lane: Lane, passed: u64) {
        let Some(Some(holes)) = self.lanes.get_mut(lane.index()) else {
            return;
        };
        if core::mem::replace(&mut holes.opened, passed) != passed {
            let mut from = (0, 0);
            while let Some(hole) = self.first_in(lane, from) {
                from = (self[hole].size, self[hole].offset + 1);
                if self[hole].epoch <= passed {
                    self.remark(hole, Mark::OPEN);
                }
            }
        }
        let holes = self.lane_mut(lane);
        if let Some(at) = holes.listed_at.take_if(|_| holes.bins.is_empty()) {
            self.listed.swap_remove(at as usize);
            if let Some(&moved) = self.listed.get(at as usize) {
                self.lane_mut(moved).listed_at = Some(at);
            }
        }
    }

    #[cold]
    pub(super) fn file_first(&mut self, interval: IntervalId, lane: Lane) {
        if self.lanes.len() <= lane.index() {
            self.lanes.resize_with(lane.index() + 1, || None);
        }
        let holes = self.lanes[lane.index()].get_or_insert_with(|| match lane.index() {
            ..LANES_WITH_BINS => LaneHoles::with_bins::<BINS>(),
            _ => LaneHoles::with_bins::<1>(),
        });
        holes.bins.insert(&mut self.intervals, interval);
        holes.listed_at = Some(self.listed.len() as u32);
        if lane != Lane::OPEN {
            self.listed.push(lane);
        }
    }

    fn lane_mut(&mut self, lane: Lane) -> &mut LaneHoles {
        let holes = self.lanes[lane.index()].as_mut();
        holes.expect("a listed lane has bins")
    }

    pub(super) fn check_listing(&self) {
        let mut listed = 0;
        for (lane, holes) in (0..).map(Lane).zip(&self.lanes).skip(1) {
            if let Some(at) = holes.as_ref().and_then(|holes| holes.listed_at) {
                assert_eq!(self.listed[at as usize], lane);
                listed += 1;
            } else {
                assert!(self.bins(lane).is_none_or(Bins::is_empty));
            }
        }
        assert_eq!(listed, self.listed.len());
    }
}
