//! The storage under a memory manager.

use alloc::vec::Vec;

use super::failure::{Outcome, ensure, failed};
use super::probe::{Pattern, Probe, random_numbers, unit};
use crate::storage::ComputeStorage;
use crate::{ChunkedManager, Config, Handle, MemoryHandle, MemoryManagement};

const LIMIT: u64 = 48 << 20;
const ROUNDS: usize = 4;
const BLOCKS_A_ROUND: usize = 48;

/// Each round makes blocks, frees about half of all that there are, and compacts if it can. The
/// blocks come to more than the limit, so memory must be used again.
pub(super) fn run<S: ComputeStorage>(storage: S, probe: &mut Probe<'_, S::Resource>) -> Outcome {
    let (unit, can_move) = (unit(&storage), storage.supports_relocation());
    let manager = ChunkedManager::with_config(storage, Config::new().limit(LIMIT));
    let mut manager = manager.map_err(failed("making a manager"))?;
    let mut blocks: Vec<(Handle, Pattern)> = Vec::new();
    let mut random = random_numbers(1);

    for _ in 0..ROUNDS {
        for number in random.by_ref().take(BLOCKS_A_ROUND) {
            let size = (1 + number % (640 << 10)).next_multiple_of(unit);
            // All work is on one stream, and the manager calls the barrier before it moves any.
            let handle = manager.reserve(size, || ()).map_err(failed("reserve"))?;
            let pattern = probe.fill(&manager.get(handle.binding()), size);
            blocks.push((handle, pattern));
        }
        expect_blocks(&mut manager, probe, &blocks, "in a block")?;

        blocks.retain(|_| random.next().is_some_and(|number| number % 2 == 0));
        if can_move {
            manager.compact(LIMIT, || ()).map_err(failed("compact"))?;
        }
        manager.trim().map_err(failed("trim"))?;
        expect_blocks(
            &mut manager,
            probe,
            &blocks,
            "in a block that outlived others",
        )?;
    }

    let moved = manager.stats().moved_bytes;
    ensure!((moved > 0) == can_move, "compaction moved {moved} bytes");
    Ok(())
}

fn expect_blocks<S: ComputeStorage>(
    manager: &mut ChunkedManager<S>,
    probe: &mut Probe<'_, S::Resource>,
    blocks: &[(Handle, Pattern)],
    when: &str,
) -> Outcome {
    blocks.iter().try_for_each(|(handle, pattern)| {
        probe.expect(&manager.get(handle.binding()), *pattern, when)
    })
}
