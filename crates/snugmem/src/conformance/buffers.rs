//! The rules for making, reaching and giving back buffers.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;

use super::failure::{Outcome, ensure};
use super::probe::{Probe, alloc, expect_and_release, expect_parts, filled_buffer, release, unit};
use crate::storage::{ComputeStorage, IoError, ManagedMemoryBinding};

pub(super) fn properties(storage: &impl ComputeStorage) -> Outcome {
    let alignment = storage.alignment();
    ensure!(alignment.is_power_of_two(), "the alignment is {alignment}");
    if let (Some(free), Some(total)) = (storage.available_memory(), storage.total_memory()) {
        ensure!(free <= total, "{free} bytes are free, out of {total}");
    }
    Ok(())
}

pub(super) fn sizes(storage: &mut impl ComputeStorage) -> Outcome {
    let unit = unit(storage);
    for size in [1, unit - 1, unit, unit + 1, (3 << 20) + 1] {
        let buffer = alloc(storage, size)?;
        let is_whole = buffer.offset() == 0 && buffer.size() >= size;
        ensure!(is_whole, "alloc({size}) gave {:?}", buffer.utilization);
        release(storage, [&buffer]);
    }
    Ok(())
}

pub(super) fn unique_ids(storage: &mut impl ComputeStorage) -> Outcome {
    let (unit, mut seen) = (unit(storage), BTreeSet::new());
    for _ in 0..4 {
        let buffers = [alloc(storage, unit)?, alloc(storage, unit)?];
        for buffer in &buffers {
            ensure!(seen.insert(buffer.id), "{:?} was given twice", buffer.id);
        }
        release(storage, &buffers);
    }
    Ok(())
}

pub(super) fn contents<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
) -> Outcome {
    let mut parts = filled_buffer(storage, probe, &[1, 2, 1, 7])?;
    parts.extend(filled_buffer(storage, probe, &[1, 2, 1, 7])?);
    expect_parts(storage, probe, &parts, "after a write to each range")?;

    // A write that spills forwards was covered by the next one, so write in the other order too.
    for part in parts.iter_mut().rev() {
        part.pattern = probe.fill(&storage.get(&part.handle), part.handle.size());
    }
    expect_and_release(storage, probe, &parts, "after a second write to each range")
}

pub(super) fn dealloc<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
) -> Outcome {
    let mut kept = filled_buffer(storage, probe, &[4])?;
    let freed = filled_buffer(storage, probe, &[4])?;
    kept.extend(filled_buffer(storage, probe, &[4])?);
    expect_and_release(storage, probe, &freed, "before any dealloc")?;
    storage.flush();
    kept.extend(filled_buffer(storage, probe, &[4])?);

    // These come to 256 MiB, so a small device that keeps what it is given back runs out.
    for _ in 0..16 {
        let buffer = alloc(storage, 16 << 20)?;
        release(storage, [&buffer]);
    }
    expect_and_release(storage, probe, &kept, "after other buffers were given back")
}

pub(super) fn refusal(storage: &mut impl ComputeStorage) -> Outcome {
    let (unit, max) = (unit(storage), storage.max_buffer_size());
    // Sizes that wrap round to small ones when they are rounded up, doubled or cut to 32 bits.
    let absurd = [u64::MAX, unit.wrapping_neg(), 1 << 63, (1 << 60) + unit];
    for size in absurd.into_iter().chain(max.checked_add(1)) {
        let outcome = storage.alloc(size);
        let is_refused = match outcome {
            Err(IoError::TooLarge { .. }) => true,
            // A pool answers this by giving memory back, which cannot help above the maximum.
            Err(IoError::OutOfMemory { .. }) => size <= max,
            _ => false,
        };
        ensure!(
            is_refused,
            "alloc({size}) gave {outcome:?}, and max_buffer_size() is {max}"
        );
    }
    let buffer = alloc(storage, unit)?;
    release(storage, [&buffer]);
    Ok(())
}

pub(super) fn lease<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
) -> Outcome {
    let parts = filled_buffer(storage, probe, &[1, 3])?;
    let guard = Arc::new(());
    let pinned = storage.get_pinned(&parts[1].handle, ManagedMemoryBinding::new(guard.clone()));
    probe.expect(&pinned, parts[1].pattern, "in a pinned resource")?;
    drop(pinned);
    ensure!(
        Arc::strong_count(&guard) == 1,
        "a lease outlives its resource, so its block would never be freed"
    );
    expect_and_release(storage, probe, &parts, "after get_pinned")
}
