//! Clones of one storage, each on a thread of its own.

use alloc::vec::Vec;
use core::array;
use core::sync::atomic::{AtomicU32, Ordering};
use std::{panic, thread};

use super::failure::{Failure, Outcome, Rule, failed};
use super::managed::{self, Job};
use super::probe::{Part, Probe, expect_and_release, filled_buffer};
use crate::storage::ComputeStorage;

const THREADS: usize = 4;

/// Each is one more chance for a completion that returns early to lose its race with the copy.
const COPY_ROUNDS: usize = 64;

/// Checks [`Rule::Clones`]: four threads use a storage each, first to complete copies at the same
/// moment, and then under managers that allocate, fill, free, compact and check at once.
///
/// `make` gives a clone of the storage or, if it has none, another storage on the same device.
/// `write` and `read` are as for [`check`](super::check), which the storage should pass first, but
/// many threads call them at once.
///
/// The check needs 256 MiB of the device. A panic on one of its threads is passed on.
///
/// ```
/// use snugmem::{BytesStorage, conformance};
///
/// conformance::check_clones(
///     BytesStorage::new,
///     |resource, bytes| resource.write().copy_from_slice(bytes),
///     |resource| resource.read().to_vec(),
/// )?;
/// # Ok::<(), conformance::Failure>(())
/// ```
///
/// # Errors
///
/// How the rule was broken.
pub fn check_clones<S: ComputeStorage>(
    mut make: impl FnMut() -> S,
    write: impl Fn(&S::Resource, &[u8]) + Sync,
    read: impl Fn(&S::Resource) -> Vec<u8> + Sync,
) -> Result<(), Failure> {
    let threads = &Threads {
        write: &write,
        read: &read,
        started: AtomicU32::new(0),
    };
    let mut clones = array::from_fn(|_| make());
    if clones[0].supports_relocation() {
        for round in 0..COPY_ROUNDS {
            Rule::Clones.judge(copies(&mut clones, 1 + round % THREADS, threads))?;
        }
    }
    Rule::Clones.judge(managers(clones, threads))
}

/// Every clone has a copy queued before any completes, which managers arrange only by chance.
/// `group_size` clones pass their barriers and then queue, so the next barriers find copies queued.
fn copies<S: ComputeStorage>(
    clones: &mut [S; THREADS],
    group_size: usize,
    threads: &Threads<'_, S::Resource>,
) -> Outcome {
    let mut copiers = clones.each_mut().map(|clone| (clone, Vec::<Part>::new()));
    threads.each(&mut copiers, |(clone, parts), probe| {
        *parts = filled_buffer(*clone, probe, &[64, 64])?;
        Ok(())
    })?;

    let queued = copiers.chunks_mut(group_size).try_for_each(|group| {
        for (clone, _) in &mut *group {
            let barrier = clone.relocation_barrier();
            barrier.map_err(failed("relocation_barrier"))?;
        }
        for (clone, parts) in group {
            let copy = clone.relocation_copy(&parts[0].handle, &parts[1].handle);
            copy.map_err(failed("relocation_copy"))?;
            parts[1].pattern = parts[0].pattern;
        }
        Ok(())
    });

    let completed = threads.each(&mut copiers, |(clone, parts), probe| {
        let completed = clone.relocation_complete();
        completed.map_err(failed("relocation_complete"))?;
        // The target is read first, while a copy that is late may still be on its way.
        parts.reverse();
        expect_and_release(*clone, probe, parts, "after clones completed at once")
    });
    queued.and(completed)
}

/// The threads run the same job in step, so that their compactions meet.
fn managers<S: ComputeStorage>(
    clones: [S; THREADS],
    threads: &Threads<'_, S::Resource>,
) -> Outcome {
    let mut jobs: Vec<_> = clones.into_iter().map(Job::new).collect::<Outcome<_>>()?;
    for _ in 0..managed::ROUNDS {
        threads.each(&mut jobs, Job::round)?;
    }
    jobs.iter_mut().try_for_each(Job::expect_moves)?;

    jobs.truncate(1);
    threads.each(&mut jobs, |job, probe| {
        job.expect_blocks(probe, "after the other clones were dropped")
    })
}

/// Starts threads, and gives each a probe over the author's closures.
struct Threads<'a, R> {
    write: &'a (dyn Fn(&R, &[u8]) + Sync),
    read: &'a (dyn Fn(&R) -> Vec<u8> + Sync),
    started: AtomicU32,
}

impl<R> Threads<'_, R> {
    /// Runs `step` on all the items at once, and gives the first finding when all have ended.
    fn each<T: Send>(
        &self,
        items: &mut [T],
        step: impl Fn(&mut T, &mut Probe<'_, R>) -> Outcome + Sync,
    ) -> Outcome {
        let run = |item| {
            let (mut write, mut read) = (self.write, self.read);
            let series = self.started.fetch_add(1, Ordering::Relaxed);
            step(item, &mut Probe::new(&mut write, &mut read, series))
        };
        thread::scope(|scope| {
            let started = Vec::from_iter(items.iter_mut().map(|item| scope.spawn(|| run(item))));
            let ended = started.into_iter().map(|thread| thread.join());
            let ended = ended.map(|it| it.unwrap_or_else(|panic| panic::resume_unwind(panic)));
            Vec::from_iter(ended).into_iter().collect()
        })
    }
}
