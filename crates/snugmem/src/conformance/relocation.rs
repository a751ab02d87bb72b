//! The rules for moving blocks.

use alloc::format;
use alloc::vec::Vec;

use super::failure::{Outcome, ensure, failed};
use super::probe::{Probe, alloc, expect_and_release, filled_buffer, release, unit};
use crate::storage::{ComputeStorage, IoError};

/// The units in each range of a buffer. With two such buffers, ranges 0 to 4 lie in the first and
/// 5 to 9 in the second.
const LAYOUT: [u64; 5] = [1, 3, 1, 3, 1];

/// Each case's copies, from one range to another.
const CASES: [(&str, &[(usize, usize)]); 3] = [
    ("between buffers", &[(1, 8), (9, 0)]),
    ("up within a buffer", &[(1, 3), (0, 2)]),
    ("down within a buffer", &[(8, 6), (9, 7)]),
];

pub(super) fn copies<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
) -> Outcome {
    // A pool may find nothing to move after the barrier.
    relocate(storage, |_| Ok(()))?;

    for (method, is_batch) in [("relocation_copy", false), ("relocation_copy_batch", true)] {
        for (direction, moves) in CASES {
            let mut parts = filled_buffer(storage, probe, &LAYOUT)?;
            parts.extend(filled_buffer(storage, probe, &LAYOUT)?);
            let ends = |&(from, to): &(usize, usize)| (&parts[from].handle, &parts[to].handle);
            let copies: Vec<_> = moves.iter().map(ends).collect();
            relocate(storage, |storage| {
                if is_batch {
                    return storage.relocation_copy_batch(copies);
                }
                let mut copies = copies.into_iter();
                copies.try_for_each(|(source, target)| storage.relocation_copy(source, target))
            })?;

            for &(from, to) in moves {
                parts[to].pattern = parts[from].pattern;
            }
            let when = format!("after a barrier, {method} {direction} and completion");
            expect_and_release(storage, probe, &parts, &when)?;
        }
    }
    Ok(())
}

fn relocate<S: ComputeStorage>(
    storage: &mut S,
    queue: impl FnOnce(&mut S) -> Result<(), IoError>,
) -> Outcome {
    let barrier = storage.relocation_barrier();
    barrier.map_err(failed("relocation_barrier"))?;
    let queued = queue(storage);
    let completed = storage.relocation_complete();
    queued.map_err(failed("a copy"))?;
    completed.map_err(failed("relocation_complete"))
}

pub(super) fn refusal(storage: &mut impl ComputeStorage) -> Outcome {
    let unit = unit(storage);
    let (source, target) = (&alloc(storage, unit)?, &alloc(storage, unit)?);
    for (method, outcome) in [
        ("barrier", storage.relocation_barrier()),
        ("copy", storage.relocation_copy(source, target)),
        (
            "copy_batch",
            storage.relocation_copy_batch([(source, target)]),
        ),
        ("complete", storage.relocation_complete()),
    ] {
        let is_refused = matches!(outcome, Err(IoError::Unsupported(_)));
        ensure!(is_refused, "relocation_{method} gave {outcome:?}");
    }
    release(storage, [source, target]);
    Ok(())
}
