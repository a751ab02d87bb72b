//! Which GPUs a snapshot has, and which of them to read.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Snapshot;
use super::record::{Field, fields};
use crate::trace::Cause;
use crate::trace::limits::{self, Limit};
use crate::trace::pickle::Object;
use crate::trace::recording::GpuSummary;

/// Every GPU that has a segment or an event, in order.
pub(super) fn list(snapshot: &Snapshot<'_>) -> Result<Vec<GpuSummary>, Cause> {
    let mut gpus = BTreeMap::<u32, GpuSummary>::new();
    for &segment in snapshot.segments {
        let keys = ["device", "total_size"];
        let [gpu, bytes] = fields(snapshot.pickle, segment, "a segment", keys)?;
        let held = &mut gpus.entry(index(gpu)?).or_default().held_bytes;
        *held = held.saturating_add(bytes.number()?);
    }
    // One list may stand for many GPUs, and is walked only once.
    let mut refusals = HashMap::default();
    for (gpu, &list) in snapshot.histories.iter().enumerate() {
        let events = snapshot.history(gpu)?;
        if !events.is_empty() {
            let summary = gpus.entry(checked(gpu as u64)?).or_default();
            summary.events = events.len() as u64;
            summary.out_of_memory_events = match refusals.entry(list) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(count_refusals(snapshot, events)?),
            };
        }
    }
    let numbered = |(gpu, summary)| GpuSummary { gpu, ..summary };
    Ok(gpus.into_iter().map(numbered).collect())
}

/// Which GPU of a snapshot to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::trace) enum Choice {
    #[default]
    Busiest,
    /// The busiest of those that ran out of memory, if any did.
    Failed,
    Numbered(u32),
}

/// Of two that are as busy, it takes the first.
pub(super) fn choose(gpus: &[GpuSummary], wanted: Choice) -> Result<u32, Cause> {
    let is_first = |it: &GpuSummary| wanted == Choice::Failed && it.out_of_memory_events > 0;
    let rank = |it: &&GpuSummary| (is_first(it), it.busyness(), Reverse(it.gpu));
    match wanted {
        Choice::Busiest | Choice::Failed => Ok(gpus.iter().max_by_key(rank).map_or(0, |it| it.gpu)),
        Choice::Numbered(gpu) if gpus.iter().any(|it| it.gpu == gpu) => Ok(gpu),
        Choice::Numbered(gpu) => {
            let others = Vec::from_iter(gpus.iter().map(|it| format!("GPU {}", it.gpu)));
            Err(Cause::NoSuchGpu(match others.is_empty() {
                true => format!("{gpu}, nor on any other"),
                false => format!("{gpu}, only on {}", others.join(", ")),
            }))
        }
    }
}

/// The GPU that a segment's `device` names.
pub(super) fn index(device: Field<'_>) -> Result<u32, Cause> {
    checked(device.number_or(0)?)
}

fn checked(gpu: u64) -> Result<u32, Cause> {
    Limit::Gpus
        .refuse_if(gpu >= limits::GPUS)
        .map(|()| gpu as u32)
}

fn count_refusals(snapshot: &Snapshot<'_>, events: &[Object]) -> Result<u64, Cause> {
    events.iter().try_fold(0, |count, &event| {
        let [action] = fields(snapshot.pickle, event, "an event", ["action"])?;
        Ok(count + u64::from(action.text()? == b"oom"))
    })
}
