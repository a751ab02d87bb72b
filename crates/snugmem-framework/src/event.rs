//! What observers are told.

use crate::PoolId;

/// Hears of events in order, under the allocator's lock. It must not call the allocator.
pub type Observer = Box<dyn Fn(&Event) + Send + Sync>;

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// A block was allocated.
    Allocate,
    /// A block was freed.
    Free,
    /// A block is used on another stream too.
    Use,
    /// Addresses got memory behind them. Only the history hears of this.
    Map,
    /// Addresses lost their memory. Only the history hears of this.
    Unmap,
}

/// One thing that happened on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The device's number.
    pub device: usize,
    /// The first address.
    pub address: u64,
    /// The size, as it was asked for.
    pub bytes: u64,
    /// The handle of the block's stream or of the one that uses it, and 0 for a mapping.
    pub stream: u64,
    /// The private pool of the block.
    pub pool: Option<PoolId>,
}
