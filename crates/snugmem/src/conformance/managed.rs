//! The storage under a memory manager.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::failure::{Outcome, ensure, failed};
use super::probe::{Pattern, Probe, random_numbers, unit};
use crate::storage::ComputeStorage;
use crate::{ChunkedManager, Config, Handle, MemoryHandle, MemoryManagement};

const LIMIT: u64 = 48 << 20;
pub(super) const ROUNDS: usize = 4;
const BLOCKS_A_ROUND: usize = 48;

pub(super) fn run<S: ComputeStorage>(storage: S, probe: &mut Probe<'_, S::Resource>) -> Outcome {
    let mut job = Job::new(storage)?;
    (0..ROUNDS).try_for_each(|_| job.round(probe))?;
    job.expect_moves()
}

/// A manager, and its live blocks. Over all the rounds the blocks come to more than the limit, so
/// memory must be used again.
pub(super) struct Job<S: ComputeStorage> {
    blocks: Vec<(Handle, Pattern)>,
    manager: ChunkedManager<S>,
    random: Box<dyn Iterator<Item = u64> + Send>,
    unit: u64,
    can_move: bool,
}

impl<S: ComputeStorage> Job<S> {
    pub fn new(storage: S) -> Outcome<Self> {
        let (unit, can_move) = (unit(&storage), storage.supports_relocation());
        let manager = ChunkedManager::with_config(storage, Config::new().limit(LIMIT));
        Ok(Self {
            blocks: Vec::new(),
            manager: manager.map_err(failed("making a manager"))?,
            random: Box::new(random_numbers(1)),
            unit,
            can_move,
        })
    }

    /// Makes blocks, frees about half of all that there are, and compacts if it can.
    pub fn round(&mut self, probe: &mut Probe<'_, S::Resource>) -> Outcome {
        for number in self.random.by_ref().take(BLOCKS_A_ROUND) {
            let size = (1 + number % (640 << 10)).next_multiple_of(self.unit);
            // All work is on one stream, and the manager calls the barrier before it moves any.
            let handle = self.manager.reserve(size, || ());
            let handle = handle.map_err(failed("reserve"))?;
            let pattern = probe.fill(&self.manager.get(handle.binding()), size);
            self.blocks.push((handle, pattern));
        }
        self.expect_blocks(probe, "in a block")?;

        self.blocks
            .retain(|_| self.random.next().is_some_and(|number| number % 2 == 0));
        if self.can_move {
            let compacted = self.manager.compact(LIMIT, || ());
            compacted.map_err(failed("compact"))?;
        }
        self.manager.trim().map_err(failed("trim"))?;
        self.expect_blocks(probe, "in a block that outlived others")
    }

    pub fn expect_blocks(&mut self, probe: &mut Probe<'_, S::Resource>, when: &str) -> Outcome {
        self.blocks.iter().try_for_each(|(handle, pattern)| {
            probe.expect(&self.manager.get(handle.binding()), *pattern, when)
        })
    }

    /// Checks that blocks have moved if and only if the storage can move them.
    pub fn expect_moves(&mut self) -> Outcome {
        let moved = self.manager.stats().moved_bytes;
        ensure!(
            (moved > 0) == self.can_move,
            "compaction moved {moved} bytes"
        );
        Ok(())
    }
}
