//! Finding the past launch that stands for the newest one, and keeping up with it.
//!
//! Kernels change with shapes, and a step may have a few launches more than the last. Anchors tie
//! the two moments together: blocks that lived then and live still, such as weights.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::{Entry, Log, Twin};

/// How far the cursor moves to meet an anchor.
const DRIFT: usize = 24;
/// How far it moves to meet the same kernel, where a launch names no anchor.
const SLIP: usize = 3;
/// A kernel that does not match adds one to the doubt, and an anchor that is out of reach this
/// many. At that doubt the log is searched.
const LOST: u32 = 4;
/// No step has fewer launches, and no two searches are closer.
const SHORTEST_STEP: usize = 8;

/// A search starts from this many of the oldest blocks that the last launches name, and as many of
/// the newest launch's. It tries so many of the last uses of each.
const ANCHORS: usize = 2;
const LATELY: usize = 128;
const TRIED: usize = 24;
/// A block that more of those launches name, such as a workspace, says little.
const RARE: usize = 4;

/// A score compares this many launches, and so many of the oldest blocks of each. The same kernel
/// counts one. An anchor counts more, for the match if it was used within a few launches, and else
/// against it.
const COMPARED: usize = 48;
const OLDEST: usize = 4;
const ANCHOR_SCORE: i64 = 4;
const NEAR: usize = 4;
/// The score that a first match needs, and that by which a match must beat a more recent one.
const CONVINCING: i64 = 16;
const BETTER: i64 = 8;

#[derive(Debug, Default)]
pub(super) struct Cursor {
    launch: Option<usize>,
    doubt: u32,
    /// No search is made before this launch.
    next_search: usize,
}

impl Cursor {
    pub fn launch(&self) -> Option<usize> {
        self.launch
    }

    pub fn forget_before(&mut self, first: usize) {
        self.launch.take_if(|launch| *launch < first);
    }

    /// Takes in the newest launch, which is not yet among its blocks' uses.
    pub fn follow(&mut self, log: &mut Log) {
        let now = log.end() - 1;
        let advanced = self.launch.map(|then| self.advance(log, then + 1));
        self.launch = advanced.filter(|&then| then < now);
        if (self.launch.is_none() || self.doubt >= LOST) && now >= self.next_search {
            self.search(log);
        }
        if let Some(then) = self.launch {
            pair_twins(log, then);
        }
    }

    /// The launch near `expected` that the newest one is most like.
    fn advance(&mut self, log: &Log, expected: usize) -> usize {
        let (now, newest) = (log.end() - 1, log.at(log.end() - 1));
        let uses = newest
            .blocks
            .iter()
            .filter_map(|key| nearest(&log.blocks[key].uses, expected));
        match uses.max_by_key(|launch| launch.abs_diff(expected)) {
            Some(launch) if launch.abs_diff(expected) <= DRIFT => {
                self.doubt = self.doubt.saturating_sub(1);
                launch
            }
            Some(_) => {
                self.doubt += LOST;
                expected
            }
            None => {
                let near = (0..=SLIP).flat_map(|by| [expected + by, expected.saturating_sub(by)]);
                let mut near = near.filter(|launch| (log.forgotten..now).contains(launch));
                let found = near.find(|&launch| is_alike(log.at(launch), newest));
                self.doubt += u32::from(found.is_none());
                found.unwrap_or(expected)
            }
        }
    }

    /// Moves to the best match, or to none if even its own has stopped being one.
    fn search(&mut self, log: &Log) {
        let now = log.end() - 1;
        let own = self.launch.map(|then| score(log, then));
        self.launch.take_if(|_| own < Some(0));
        let mut least = own
            .filter(|&it| it >= 0)
            .map_or(CONVINCING, |it| it + BETTER / 2);
        for then in likely_steps(log).into_iter().map(|step| now - step) {
            if let found = score(log, then)
                && found > least
            {
                (self.launch, least) = (Some(then), found + BETTER);
            }
        }
        (self.doubt, self.next_search) = (0, now + SHORTEST_STEP);
    }
}

fn is_alike(then: &Entry, now: &Entry) -> bool {
    then.kernel == now.kernel && then.blocks.len() == now.blocks.len()
}

/// The numbers of launches after which some anchors have come round again, shortest first.
fn likely_steps(log: &Log) -> Vec<usize> {
    let now = log.end() - 1;
    let named = |at| log.at(at).blocks.iter().map(move |&key| (key, Reverse(at)));
    let mut lately =
        Vec::from_iter((now.saturating_sub(LATELY).max(log.forgotten)..=now).flat_map(named));
    lately.sort_unstable();
    let rare = lately
        .chunk_by(|a, b| a.0 == b.0)
        .filter(|uses| uses.len() <= RARE);
    let anchors = rare.map(|uses| uses[0]).take(ANCHORS);

    let mut steps = Vec::new();
    for (key, Reverse(at)) in anchors.chain(named(now).take(ANCHORS)) {
        let uses = log.blocks[&key].uses.iter().rev();
        steps.extend(
            uses.filter(|&&it| it + SHORTEST_STEP <= at)
                .take(TRIED)
                .map(|it| at - it),
        );
    }
    steps.sort_unstable();
    steps.dedup();
    steps
}

/// How well the launches up to `then` match those up to the newest.
fn score(log: &Log, then: usize) -> i64 {
    let now = log.end() - 1;
    let pair = |back: usize| {
        let (old, new) = (then - back, log.at(now - back));
        let uses = new
            .blocks
            .iter()
            .take(OLDEST)
            .filter_map(|key| nearest(&log.blocks[key].uses, old));
        let anchors = uses.map(|launch| if launch.abs_diff(old) <= NEAR { 1 } else { -1 });
        i64::from(log.at(old).kernel == new.kernel) + ANCHOR_SCORE * anchors.sum::<i64>()
    };
    (0..COMPARED.min(then - log.forgotten + 1)).map(pair).sum()
}

/// The one of a block's uses that is nearest to `launch`, if it had been used by then.
fn nearest(uses: &[usize], launch: usize) -> Option<usize> {
    let next = uses.partition_point(|&it| it <= launch);
    let around = uses[next.checked_sub(1)?..].iter().take(2).copied();
    around.min_by_key(|it| it.abs_diff(launch))
}

/// Gives each large block of the newest launch the one that had its place at `then`.
fn pair_twins(log: &mut Log, then: usize) {
    let (now, old, new) = (log.end() - 1, log.at(then), log.at(log.end() - 1));
    let (is_sure, back) = (is_alike(old, new), now - then);
    let only_in = |one: &Entry, other: &Entry| {
        let own = one
            .blocks
            .iter()
            .filter(|key| other.blocks.binary_search(key).is_err());
        Vec::from_iter(
            own.copied()
                .filter(|key| !log.blocks[key].addresses.is_empty()),
        )
    };
    let (twins, keys) = (only_in(old, new), only_in(new, old));
    // The newest blocks are the outputs, which the two launches have in common if anything.
    for (twin, key) in twins.into_iter().rev().zip(keys.into_iter().rev()) {
        let block = log.blocks.get_mut(&key).expect("it is live");
        if is_sure || block.twin.is_none() {
            block.twin = Some(Twin { key: twin, back });
        }
    }
}
