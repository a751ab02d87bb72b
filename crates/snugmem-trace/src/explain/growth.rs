//! Memory that grows step after step and is never freed.
//!
//! A source's *floor* at some time is the least that it has live from then to the end. Weights
//! raise it once, at the start. Activations raise it only in the last step. A leak never stops:
//!
//! ```text
//!     weights          activations              a leak
//!    ___________                                     _/\_
//!   /               /\  /\  /\  /\  /           _/\_/
//!  /               /  \/  \/  \/  \/       _/\_/
//! ```

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::job::{Job, Key, Source};
use crate::Op;
use crate::trace::recording::LineId;

/// A line that leaves more blocks behind in this many steps is growing.
const FEW_STEPS: usize = 3;
/// Bytes rise and fall by chance, and one size has many uses, so these need more evidence.
const MANY_STEPS: usize = 8;

/// A source that keeps growing.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Growth {
    #[serde(flatten)]
    pub(super) source: Source,
    /// What it has live at the end, with the like blocks from before the history.
    pub(super) bytes: u64,
    pub(super) blocks: u64,
    /// The steps in which it grew for good.
    pub(super) steps: usize,
}

/// The growing sources, largest first.
///
/// A list is often dropped just before the dump, as the function that has it returns. So the end is
/// also taken to be the last allocation.
pub(super) fn find(job: &Job<'_>) -> Vec<Growth> {
    let events = job.trace.events();
    let last = events
        .iter()
        .rposition(|it| matches!(it.op, Op::Allocate { .. }));
    let mut found = find_within(job, events.len());
    if let Some(end) = last.map(|at| at + 1).filter(|&end| end < events.len()) {
        let known = HashSet::from_iter(found.iter().filter_map(|it| it.source.line.clone()));
        let is_new = |it: &Growth| {
            it.source
                .line
                .as_ref()
                .is_some_and(|line| !known.contains(line))
        };
        found.extend(find_within(job, end).into_iter().filter(is_new));
    }
    found.sort_by_key(|growth| Reverse(growth.bytes));
    found
}

/// The sources that grow in the first `count` events.
fn find_within(job: &Job<'_>, count: usize) -> Vec<Growth> {
    let mut is_early_and_live = vec![true; job.first_blocks];
    let mut accounts = HashMap::<Key, Account>::default();
    let (mut stackless, mut steps) = (Account::default(), Steps::new(job));
    for (_, op) in job.ops().take(count) {
        let (block, step) = match op {
            Op::Allocate { block, .. } => (block, Some(steps.allocate(job, block))),
            Op::Free { block } => {
                steps.has_freed = true;
                if let Some(is_live) = is_early_and_live.get_mut(block) {
                    *is_live = false;
                }
                (block, None)
            }
            _ => continue,
        };
        if block >= job.first_blocks && !job.origin(block).ends_pending {
            let (key, bytes) = (job.key(block), job.sizes[block]);
            accounts.entry(key).or_default().book(block, step, bytes);
            if let Key::Size(_) = key {
                stackless.book(block, step, bytes);
            }
        }
    }

    let judge = |(key, account): (Key, Account)| Some((key, account.judge(job, Some(key))?));
    let mut found = Vec::from_iter(accounts.into_iter().filter_map(judge));
    found.sort_by_key(|&(key, _)| key);
    add_early_blocks(job, &is_early_and_live, &mut found);
    // Blocks of every size may pile up, though no one size does.
    let has_size = found.iter().any(|(key, _)| matches!(key, Key::Size(_)));
    let mixed = stackless.judge(job, None).filter(|_| !has_size);
    found.into_iter().map(|(_, it)| it).chain(mixed).collect()
}

/// A history that has wrapped lacks most of a leak, but those blocks still have their stacks. Weights
/// may come from the same line, so only a size that the line has allocated since then counts.
fn add_early_blocks(job: &Job<'_>, is_live: &[bool], found: &mut [(Key, Growth)]) {
    let place = |block| {
        let key @ Key::Line(_) = job.key(block) else {
            return None;
        };
        let at = found.binary_search_by_key(&key, |it| it.0).ok()?;
        Some((at, job.sizes[block]))
    };
    let later = HashSet::from_iter((job.first_blocks..job.sizes.len()).filter_map(place));
    let early = (0..job.first_blocks)
        .filter(|&block| is_live[block])
        .filter_map(place);
    for (at, bytes) in Vec::from_iter(early.filter(|it| later.contains(it))) {
        let (_, growth) = &mut found[at];
        (growth.bytes, growth.blocks) = (growth.bytes + bytes, growth.blocks + 1);
    }
}

/// Counts steps, which no file marks.
///
/// A new step can start only at an allocation that follows a free. One call of a model or an
/// optimizer lies within one step, or each layer would count as a step. Where nothing is ever
/// freed, each allocation that a line makes for itself is a step.
struct Steps {
    count: usize,
    has_freed: bool,
    has_stacks: bool,
    never_frees: bool,
    /// The call that the last allocation was in. The backward pass is a call from no line.
    call: Option<Option<LineId>>,
}

impl Steps {
    fn new(job: &Job<'_>) -> Self {
        let mut blocks = job.first_blocks..job.sizes.len();
        Self {
            count: 0,
            has_freed: false,
            has_stacks: blocks.any(|block| job.origin(block).stack.is_some()),
            never_frees: job.trace.events().len() == job.sizes.len(),
            call: None,
        }
    }

    /// The step in which `block` is allocated.
    fn allocate(&mut self, job: &Job<'_>, block: usize) -> usize {
        let stack = job.origin(block).stack;
        let call = match stack {
            Some(stack) => stack.caller.map(Some),
            None => self.has_stacks.then_some(None),
        };
        let is_own = stack.is_some_and(|it| it.caller.or(it.through).is_none());
        let is_new_call = call.is_none() || call != self.call;
        if self.has_freed && is_new_call || self.never_frees && is_own {
            self.count += 1;
            self.has_freed = false;
        }
        self.call = call;
        self.count
    }
}

/// What one source has live.
#[derive(Default)]
struct Account {
    bytes: Floor,
    blocks: Floor,
}

impl Account {
    /// Counts an allocation in `step`, or with no step, a free.
    fn book(&mut self, block: usize, step: Option<usize>, bytes: u64) {
        for (floor, amount) in [(&mut self.bytes, bytes), (&mut self.blocks, 1)] {
            match step {
                Some(step) => floor.raise(amount, block, step),
                None => floor.lower(amount),
            }
        }
    }

    fn judge(&self, job: &Job<'_>, key: Option<Key>) -> Option<Growth> {
        let (end, is_line) = (job.sizes.len(), matches!(key, Some(Key::Line(_))));
        let leaves_blocks = |it: &Climb| {
            let goes_on = it.tail <= (it.span / 4).max(it.longest_gap * 3 / 2);
            is_line && it.is_new && goes_on && it.longest_gap <= 2 * it.span / it.steps
        };
        let is_steady = |it: &Climb| {
            let is_long = it.span >= (end - job.first_blocks) / 2;
            it.steps >= MANY_STEPS
                && it.longest_gap.max(it.tail) <= it.span / 4
                && (is_long || is_line && it.is_new)
        };
        let climb = self.blocks.climb(end).filter(leaves_blocks);
        let climb = climb.or_else(|| self.bytes.climb(end).filter(is_steady))?;
        (self.bytes.level > 0).then(|| Growth {
            source: key.map_or_else(Source::default, |key| job.source(key)),
            bytes: self.bytes.level,
            blocks: self.blocks.level,
            steps: climb.steps,
        })
    }
}

/// An amount that goes up and down, and the rises that no fall has undone.
#[derive(Default)]
struct Floor {
    level: u64,
    peak: u64,
    rises: Vec<Rise>,
}

struct Rise {
    /// The level that it started from, and that the amount has stayed above.
    base: u64,
    earlier_peak: u64,
    /// The block that made it. Blocks are numbered in order, so this serves as a time.
    block: usize,
    step: usize,
}

/// The shape of a floor, from its first rise to the end. Lengths are in allocations.
struct Climb {
    steps: usize,
    span: usize,
    longest_gap: usize,
    /// What follows the last rise.
    tail: usize,
    /// It ends above all that it had reached before its second step.
    is_new: bool,
}

impl Floor {
    fn raise(&mut self, amount: u64, block: usize, step: usize) {
        self.rises.push(Rise {
            base: self.level,
            earlier_peak: self.peak,
            block,
            step,
        });
        self.level += amount;
        self.peak = self.peak.max(self.level);
    }

    fn lower(&mut self, amount: u64) {
        self.level -= amount;
        while self.rises.pop_if(|rise| rise.base >= self.level).is_some() {}
    }

    /// Its shape, if it rose in at least a few steps.
    fn climb(&self, end: usize) -> Option<Climb> {
        let steps = Vec::from_iter(self.rises.chunk_by(|a, b| a.step == b.step));
        let gaps = self.rises.windows(2).map(|it| it[1].block - it[0].block);
        (steps.len() >= FEW_STEPS).then(|| Climb {
            steps: steps.len(),
            span: end - self.rises[0].block,
            longest_gap: gaps.max().unwrap_or(0),
            tail: end - self.rises[self.rises.len() - 1].block,
            is_new: self.level > steps[1][0].earlier_peak,
        })
    }
}
