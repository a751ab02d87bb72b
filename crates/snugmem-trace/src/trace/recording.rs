//! What a snapshot tells beyond its blocks' allocations and frees.

use serde::Serialize;

/// The record of one GPU. Its events are numbered from 1, and event 0 is the state before them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recording {
    pub(crate) gpu: u32,
    /// Every GPU that the file has anything on, in order.
    pub(crate) gpus: Vec<GpuSummary>,
    /// How many events the history has, of every kind.
    pub(crate) events: u64,
    /// For event 0 and each later one, the microseconds since the first. Empty with no clock.
    pub(crate) times: Vec<u64>,
    /// What the recorded allocator held from each of these events on. The first is event 0.
    pub(crate) held: Vec<(u64, u64)>,
    pub(crate) refusals: Vec<Refusal>,
    /// For each block of the trace.
    pub(crate) origins: Vec<Origin>,
    /// What a [`LineId`] stands for.
    pub(crate) lines: Vec<Line>,
    /// The part of the live peak that the program had dropped, but that a stream still used.
    pub(crate) pending_at_peak_bytes: u64,
    /// Events that disagree with the others, or with the state at the end.
    pub(crate) mismatches: u64,
    /// Bytes held at the end for CUDA graphs and other private pools.
    pub(crate) private_bytes: u64,
    /// The part of those that no block has.
    pub(crate) private_idle_bytes: u64,
}

impl Recording {
    pub(crate) fn peak_held_bytes(&self) -> u64 {
        self.held.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }

    /// What the recorded allocator held just after `event`.
    pub(crate) fn held_at(&self, event: u64) -> u64 {
        self.held[self.held.partition_point(|&(from, _)| from <= event) - 1].1
    }

    pub(crate) fn line(&self, id: LineId) -> &Line {
        &self.lines[id.0 as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct GpuSummary {
    pub(crate) gpu: u32,
    pub(crate) events: u64,
    pub(crate) out_of_memory_events: u64,
    /// At the end.
    pub(crate) held_bytes: u64,
}

impl GpuSummary {
    /// The busier GPU has more events, or as many and more memory.
    pub(crate) fn busyness(&self) -> (u64, u64) {
        (self.events, self.held_bytes)
    }
}

/// A request for which the recorded allocator ran out of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    pub(crate) event: u64,
    pub(crate) bytes: u64,
    pub(crate) stream: u64,
    pub(crate) device_free_bytes: u64,
    pub(crate) stack: Option<Stack>,
}

/// What is known of a block besides its size.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    pub(crate) stack: Option<Stack>,
    /// It is live at the end only because a stream still uses it.
    pub(crate) ends_pending: bool,
}

/// The lines of a stack that matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stack {
    /// The user's innermost line, or with none, the nearest thing to it.
    pub(crate) source: LineId,
    /// The innermost line of a library that `source` called, other than PyTorch.
    pub(crate) through: Option<LineId>,
    /// The line that called the outermost module or optimizer.
    pub(crate) caller: Option<LineId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LineId(pub(super) u32);

/// A line of code. Its names are short, and safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Line {
    pub(crate) file: String,
    pub(crate) line: u64,
    pub(crate) function: String,
}
