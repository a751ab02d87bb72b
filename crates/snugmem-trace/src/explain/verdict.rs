//! The conclusion that an explanation leads with.

use super::Explanation;
use super::job::Job;
use super::wording::{diagnosis, percent};
use crate::show::{count, size, size_at_least};

/// A saving of fewer percent than this is no reason to change allocators.
const WORTHWHILE_SAVING: f64 = 2.0;
/// What makes up fewer percent of the peak than this is no headline.
const NOTABLE_SHARE: f64 = 1.0;

pub(super) fn of(it: &Explanation, job: &Job<'_>) -> String {
    let mut sentences = vec![out_of_memory(it).unwrap_or_else(|| comparison(it, job))];
    let is_notable = |bytes| percent(bytes, it.peak_live_bytes) >= NOTABLE_SHARE;
    if is_notable(it.pending_at_peak_bytes) {
        sentences.push(format!(
            "{} of the peak had been freed, but was waiting for a stream that had fallen behind.",
            size(it.pending_at_peak_bytes)
        ));
    }
    if let Some(growth) = it.growth.first()
        && is_notable(growth.bytes)
    {
        sentences.push(format!(
            "Memory keeps growing step after step, so a longer run needs more: {} so far, from \
             {}.",
            size(growth.bytes),
            growth.source
        ));
    }
    if it.out_of_memory.is_empty()
        && let Some(other) = it.gpus.iter().find(|gpu| gpu.out_of_memory_events > 0)
    {
        let gpu = other.gpu;
        sentences.push(format!("GPU {gpu} ran out of memory: see --gpu {gpu}."));
    }
    sentences.join(" ")
}

fn out_of_memory(it: &Explanation) -> Option<String> {
    let last = it.out_of_memory.last()?;
    let times = match it.out_of_memory.len() {
        1 => String::new(),
        times => format!(" {}, last", count(times as u64, "time")),
    };
    Some(format!(
        "This job ran out of memory{times} when it asked for {}{}. {}",
        size(last.requested_bytes),
        if last.is_capped() { " under a cap" } else { "" },
        diagnosis(last)
    ))
}

fn comparison(it: &Explanation, job: &Job<'_>) -> String {
    let (live, ours) = (size(it.peak_live_bytes), size(it.peak_held_bytes));
    let fits = format!(
        "fits on a device of {}",
        size_at_least(it.smallest_device_bytes)
    );
    if it.peak_live_bytes == 0 {
        return "Nothing is live at any time in this file, so there is nothing to explain.".into();
    }
    let Some(recording) = job.recording else {
        return format!(
            "This job has {live} live at its peak. snugmem holds {ours} for it, and it {fits}."
        );
    };
    let held = recording.peak_held_bytes();
    let (theirs, waste) = (size(held), size(held.saturating_sub(it.peak_live_bytes)));
    let saved = held.saturating_sub(it.peak_held_bytes);
    let helps = percent(saved, held) >= WORTHWHILE_SAVING;
    if it.events == 0 {
        let outlook = match helps {
            true => "but the job's peak may have needed the rest",
            false => "so it would not help here",
        };
        return format!(
            "This snapshot has no history, so it shows one moment and not the job's peak. PyTorch \
             held {theirs} for {live} live. snugmem holds {ours} for the same blocks, {outlook}."
        );
    }
    // What PyTorch held by the start may have been for a peak that the history has lost.
    let (bound, doubt) = match recording.held_at(0) > held / 2 {
        true => (
            "up to ",
            " The history starts late, so an earlier peak may need more.",
        ),
        false => ("", ""),
    };
    if !helps {
        return format!(
            "snugmem would not help: PyTorch held {theirs} for {live} live at the peak, and \
             snugmem holds {ours}. To need less, the job must keep less alive. The recorded work \
             {fits}.{doubt}"
        );
    }
    format!(
        "snugmem would save {bound}{} ({:.0}%). PyTorch held {theirs} for {live} live at the \
         peak, so {waste} was waste. With snugmem the same work {fits}.{doubt}",
        size(saved),
        percent(saved, held)
    )
}
