//! What a random run is made of.

pub const STREAMS: u64 = 3;

/// One step. A block is an index that wraps round, and a stream is its number.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Reserve {
        bytes: u64,
        align: u64,
        stream: u64,
        is_locked: bool,
    },
    Alloc(u64),
    Dealloc(usize),
    CloneHandle(usize),
    /// Makes a binding that the next `sync` drops.
    Queue(usize),
    Lease(usize),
    EndLeases(usize),
    DropHandle(usize),
    Use {
        block: usize,
        stream: u64,
    },
    Hold(u64),
    Advance {
        stream: u64,
        keep: usize,
    },
    Finish(u64),
    Lock(usize),
    Unlock,
    Compact(u64),
    Trim,
    Foreign(u64),
    /// Plans the failure of a coming driver call.
    Fail(u64),
}

/// How often the runs came to each path that is worth testing.
#[derive(Debug, Default)]
pub struct Reach {
    pub moves_for_requests: u64,
    pub compactions: u64,
    pub quarantines: u64,
    pub refusals: u64,
    pub driver_errors: u64,
    pub served_after_sync: u64,
}
