//! What a replay needs from a pool.

use std::fmt;

use serde::Serialize;
use snugmem::{Block, DeviceSpan, Error, Paged, PagedPool, Request, Stats, Stream, VirtualMemory};

/// A pool that a trace can be replayed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PoolKind {
    /// Addresses stay, and pages move to where they are needed.
    #[default]
    Paged,
}

impl PoolKind {
    /// Every pool.
    pub const ALL: &[Self] = &[Self::Paged];

    /// Its name on the command line and in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Paged => "paged",
        }
    }
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A pool under replay.
pub(super) trait ReplayPool {
    /// Keeps a block live until it is dropped.
    type Block;

    /// How the device reaches a block's bytes.
    type Resource;

    fn allocate(&mut self, bytes: u64, stream: Stream) -> Result<Self::Block, Error>;

    fn record_use(&mut self, block: &Self::Block, stream: Stream) -> Result<(), Error>;

    /// Where the block is now.
    fn resource(&mut self, block: &Self::Block) -> Self::Resource;

    /// Its counts, after a fresh look at its fences.
    fn stats(&mut self) -> Stats;
}

impl<D: VirtualMemory> ReplayPool for PagedPool<D> {
    type Block = Block<Paged<D>>;
    type Resource = DeviceSpan;

    fn allocate(&mut self, bytes: u64, stream: Stream) -> Result<Self::Block, Error> {
        PagedPool::allocate(self, Request::new(bytes).stream(stream))
    }

    fn record_use(&mut self, block: &Self::Block, stream: Stream) -> Result<(), Error> {
        block.record_use(stream)
    }

    fn resource(&mut self, block: &Self::Block) -> DeviceSpan {
        DeviceSpan::new(block.address(), block.size())
    }

    fn stats(&mut self) -> Stats {
        self.poll();
        PagedPool::stats(self)
    }
}
