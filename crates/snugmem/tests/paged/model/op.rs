//! What a random run is made of.

pub const STREAMS: usize = 4;
pub const ARENAS: usize = 2;
/// The tag of each arena, and then that of the pool itself.
pub const TAGS: [&str; ARENAS + 1] = ["first", "second", "default"];

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub capacity: Option<u64>,
    pub limit: Option<u64>,
    pub page_size: Option<u64>,
    pub spill: u64,
    /// Whether the pool keeps PyTorch's promise, so that a use need not be recorded.
    pub device_fences: bool,
}

/// One step. Streams and arenas are indices, and a block is an index that wraps round.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// An arena that is not open stands for the pool itself.
    Allocate {
        stream: usize,
        arena: Option<usize>,
        bytes: u64,
        align: u64,
    },
    Free(usize),
    Use {
        block: usize,
        stream: usize,
    },
    /// A use that the pool is not told of, where it has device fences. The block's own stream then
    /// waits for that work before it allocates again, as a program on PyTorch must.
    UnrecordedUse {
        block: usize,
        stream: usize,
    },
    Hold(usize),
    Advance {
        stream: usize,
        keep: usize,
    },
    Finish(usize),
    BeginCapture(usize),
    EndCaptures,
    /// A destroyed stream's successor has a new number. Otherwise the number is used again.
    Retire {
        stream: usize,
        destroy: bool,
    },
    Open(usize),
    Freeze(usize),
    Thaw(usize),
    Close(usize),
    Poll,
    Trim,
    /// Finishes all work and trims, after which the model knows what must be held.
    Settle,
    Foreign(u64),
    Sleep {
        tag: usize,
        discard: bool,
    },
    Wake,
    Unspill,
    Sweep,
    TrimHost,
    /// Plans the failure of a coming driver call, as a fault or as a full device.
    Fail {
        call: u64,
        is_full: bool,
    },
}

/// How often the runs came to each path that is worth testing.
#[derive(Debug, Default)]
pub struct Reach {
    /// Requests that mapped a page which the pool already had.
    pub page_moves: u64,
    /// Requests that unmapped a slot to map another page there.
    pub remaps: u64,
    pub served_after_waiting: u64,
    pub refusals: u64,
    pub driver_errors: u64,
    /// Checks at which some memory had to be pending.
    pub surely_pending: u64,
    /// Checks of a freed block in a frozen arena.
    pub frozen_reads: u64,
    /// Requests made while a freed block had unfinished work that the pool was not told of.
    pub beside_unrecorded_work: u64,
    pub spills: u64,
    pub unspills: u64,
    /// Wakes that had something to restore, and those that found too little memory.
    pub wakes: u64,
    pub refused_wakes: u64,
}
