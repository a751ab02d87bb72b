//! The smallest device that PyTorch's allocators need, which is what a saving is measured against.
//!
//! What PyTorch held is no such figure: it gives its cache back before it fails.

use super::pytorch;
use crate::Trace;
use crate::trace::recording::Allocator;

/// The search stops within this fraction of the live peak, or one small segment.
const PRECISION: u64 = 200;
const LEAST_STEP: u64 = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Needs {
    /// With the allocator that the job had, or if that was not PyTorch's, with the default.
    pub(super) pytorch: u64,
    pub(super) expandable: u64,
}

pub(super) fn needs(trace: &Trace) -> Needs {
    let expandable = pytorch::smallest_with_expandable_segments(trace);
    // The job did run in what it held.
    let held = trace
        .recorded_peak_held_bytes()
        .unwrap_or(u64::MAX)
        .max(trace.peak_live_bytes());
    let step = LEAST_STEP.max(trace.peak_live_bytes() / PRECISION);
    match trace.recording().map(|it| it.allocator) {
        Some(Allocator::Expandable) => Needs {
            pytorch: expandable.min(held),
            expandable: expandable.min(held),
        },
        Some(Allocator::Default) => Needs {
            pytorch: smallest_by_default(trace, step).min(held),
            expandable,
        },
        _ => Needs {
            pytorch: smallest_by_default(trace, step),
            expandable,
        },
    }
}

/// The smallest device that PyTorch's default allocator fits `trace` on, to within `step` bytes.
pub fn smallest_by_default(trace: &Trace, step: u64) -> u64 {
    let mut too_small = trace.peak_live_bytes().saturating_sub(1);
    let mut enough = pytorch::peak_held_bytes(trace, u64::MAX).unwrap_or(u64::MAX);
    while enough - too_small > step {
        let middle = too_small.midpoint(enough);
        match pytorch::peak_held_bytes(trace, middle) {
            Some(held) => enough = held.max(too_small + 1),
            None => too_small = middle,
        }
    }
    enough
}
