//! From the launches so far, when each slot is next used and how the live bytes will grow.
//!
//! Jobs repeat themselves. The cursor is the past launch that stands for the newest one, and what
//! followed it then is taken to follow now.
//!
//! ```text
//!              cursor                       now
//! log   ─────────┬───────────────────────────┐
//! weight    x    │    x                 x    │    ? its own next use
//! twin         [x│       x]                [x│       ? that of the block in whose place it stands
//! ```

mod cursor;

use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;

use super::blocks::Key;
use super::slot::SlotId;
use super::{Map, Work};
use cursor::Cursor;

/// The log has up to twice this many launches. A step that is longer is not foreseen.
const REMEMBERED: usize = 1 << 18;
/// How many changes of the live bytes are foreseen.
const MOST_LEVELS: usize = 2048;

/// What the gate and the pool have seen.
#[derive(Debug)]
pub(super) enum Event {
    /// A small block has no addresses here.
    Allocated(Key, Range<u64>),
    Freed(Key),
    Launched(Entry),
}

/// A launch that names blocks.
#[derive(Debug)]
pub(super) struct Entry {
    pub kernel: u64,
    /// All the work before it.
    pub begins: Work,
    /// In order.
    pub blocks: Vec<Key>,
}

#[derive(Debug)]
struct Block {
    addresses: Range<u64>,
    /// The numbers of the launches that named it, and of the first after its free.
    uses: Vec<usize>,
    death: Option<usize>,
    twin: Option<Twin>,
}

/// The block that had another's place, so many launches before.
#[derive(Clone, Copy, Debug)]
struct Twin {
    key: Key,
    back: usize,
}

#[derive(Debug, Default)]
struct Log {
    launches: VecDeque<Entry>,
    /// How many came before those.
    forgotten: usize,
    /// The live blocks, and all that those launches name.
    blocks: Map<Key, Block>,
}

/// The live bytes at a launch.
#[derive(Clone, Copy, Debug)]
struct Level {
    launch: usize,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Foresight {
    page: u64,
    log: Log,
    cursor: Cursor,
    live: BTreeSet<Key>,
    live_bytes: u64,
    /// There is one wherever the live bytes had changed by half a page.
    levels: VecDeque<Level>,
}

/// When a slot is next used, in work from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NextUse {
    pub after: Work,
    /// A guess is as far ahead as the last use is behind.
    pub is_guess: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outlook {
    /// For the slots whose blocks have been used.
    pub next_uses: Map<SlotId, NextUse>,
    /// How many more bytes will be live after so much work. It is empty if nothing is foreseen.
    pub growth: Vec<(Work, i64)>,
}

impl Log {
    /// The number of the next launch.
    fn end(&self) -> usize {
        self.forgotten + self.launches.len()
    }

    fn at(&self, launch: usize) -> &Entry {
        &self.launches[launch - self.forgotten]
    }
}

impl Foresight {
    pub fn new(page: u64) -> Self {
        Self {
            page,
            ..Self::default()
        }
    }

    pub fn note(&mut self, event: Event) {
        self.take_in(event, Cursor::follow);
    }

    /// As [`note`](Self::note), but lets go of the cursor, which costs far more to keep than the log does.
    pub fn note_idly(&mut self, event: Event) {
        self.take_in(event, |cursor, _| *cursor = Cursor::default());
    }

    fn take_in(&mut self, event: Event, follow: fn(&mut Cursor, &mut Log)) {
        match event {
            Event::Allocated(key, addresses) => {
                self.live_bytes += addresses.end - addresses.start;
                self.live.extend((!addresses.is_empty()).then_some(key));
                let block = Block {
                    addresses,
                    uses: Vec::new(),
                    death: None,
                    twin: None,
                };
                self.log.blocks.insert(key, block);
            }
            Event::Freed(key) => {
                let end = self.log.end();
                let block = self.log.blocks.get_mut(&key).expect("it was allocated");
                self.live_bytes -= block.addresses.end - block.addresses.start;
                self.live.remove(&key);
                block.death = Some(end);
                if block.uses.is_empty() {
                    self.log.blocks.remove(&key);
                }
            }
            Event::Launched(entry) => self.add_launch(entry, follow),
        }
    }

    fn add_launch(&mut self, entry: Entry, follow: fn(&mut Cursor, &mut Log)) {
        let (launch, bytes) = (self.log.end(), self.live_bytes);
        if (self.levels.back()).is_none_or(|last| last.bytes.abs_diff(bytes) >= self.page / 2) {
            self.levels.push_back(Level { launch, bytes });
        }
        self.log.launches.push_back(entry);
        follow(&mut self.cursor, &mut self.log);
        let Log {
            launches, blocks, ..
        } = &mut self.log;
        for key in &launches[launches.len() - 1].blocks {
            blocks.get_mut(key).expect("it is live").uses.push(launch);
        }
        if launches.len() == 2 * REMEMBERED {
            self.forget_older_half();
        }
    }

    fn forget_older_half(&mut self) {
        self.log.launches.drain(..REMEMBERED);
        self.log.forgotten += REMEMBERED;
        let first = self.log.forgotten;
        self.log.blocks.retain(|_, block| {
            block.uses.retain(|&launch| launch >= first);
            block.death.is_none() || !block.uses.is_empty()
        });
        let passed = self.levels.partition_point(|level| level.launch <= first);
        self.levels.drain(..passed - 1);
        self.cursor.forget_before(first);
    }

    pub fn outlook(&self) -> Outlook {
        let mut outlook = Outlook::default();
        outlook
            .next_uses
            .reserve((self.live_bytes / self.page) as usize);
        for block in self.live.iter().map(|key| &self.log.blocks[key]) {
            let Some(next) = self.next_use(block) else {
                continue;
            };
            for slot in super::slot::slots_of(&block.addresses, self.page) {
                let soonest = outlook.next_uses.entry(slot).or_insert(next);
                *soonest = next.min(*soonest);
            }
        }
        if let Some(then) = self.cursor.launch() {
            outlook.growth = self.growth_after(then);
        }
        outlook
    }

    /// How many launches it took to queue `work` after the cursor, or else lately.
    pub fn launches_in(&self, work: Work) -> usize {
        let launches = &self.log.launches;
        let lately = (launches.back()).map_or(0, |last| last.begins.saturating_sub(work));
        let then = self.cursor.launch().map(|then| self.log.at(then).begins);
        let start = then.map_or(lately, |then| then.min(lately));
        let before = |moment| launches.partition_point(|it| it.begins < moment);
        before(start + work) - before(start)
    }

    fn next_use(&self, block: &Block) -> Option<NextUse> {
        let (log, last) = (&self.log, *block.uses.last()?);
        let between = |first: usize, second: usize| log.at(second).begins - log.at(first).begins;
        let now = log.end() - 1;
        let guess = |after| {
            Some(NextUse {
                after,
                is_guess: true,
            })
        };
        let idle = between(last, now);
        let Some(then) = self.cursor.launch() else {
            return guess(idle);
        };
        let (like, moment) = match block.twin.filter(|_| block.uses[0] > then) {
            None if block.uses[0] > then => return guess(idle),
            None => (block, then),
            Some(Twin { key, back }) => {
                let Some(twin) = log.blocks.get(&key).filter(|_| now - back >= log.forgotten)
                else {
                    return guess(idle);
                };
                // The cursor may have gone to another step since the two were paired.
                let has_left = (now - back).abs_diff(then) > (now - then) / 4;
                (twin, if has_left { now - back } else { then })
            }
        };
        let after = |launch: usize| match then + launch - moment {
            launch if launch <= now => between(then, launch),
            _ => between(moment, launch.min(now)),
        };
        match (
            like.uses.get(like.uses.partition_point(|&it| it <= moment)),
            like.death,
        ) {
            (Some(&next), _) => Some(NextUse {
                after: after(next),
                is_guess: false,
            }),
            // Evicting it would be no use if it is soon freed.
            (None, Some(death)) if death > moment => guess(idle.max(after(death))),
            (None, _) => guess(idle),
        }
    }

    fn growth_after(&self, then: usize) -> Vec<(Work, i64)> {
        let next = self.levels.partition_point(|level| level.launch <= then);
        // What has been allocated and freed since the last launch is part of the growth.
        let since = self.live_bytes as i64 - self.levels[self.levels.len() - 1].bytes as i64;
        let base = self.levels[next - 1].bytes as i64 + since;
        let after = |launch| self.log.at(launch).begins - self.log.at(then).begins;
        let levels = self.levels.range(next..).take(MOST_LEVELS);
        let changes = levels.map(|level| (after(level.launch), level.bytes as i64 - base));
        [(0, 0)].into_iter().chain(changes).collect()
    }
}
