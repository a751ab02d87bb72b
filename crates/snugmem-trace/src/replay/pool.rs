//! What a replay needs from a pool.

use std::fmt;

use serde::Serialize;
use snugmem::{
    Block, ChunkedManager, ComputeStorage, DeviceSpan, Error, Handle, MemoryHandle,
    MemoryManagement, Paged, PagedPool, Request, Stats, Stream, VirtualMemory,
};

/// A pool that a trace can be replayed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PoolKind {
    /// Addresses stay, and pages move to where they are needed.
    #[default]
    Paged,
    /// Handles stay, and blocks are copied together when holes cost too much.
    Chunked,
}

impl PoolKind {
    /// Every pool.
    pub const ALL: &[Self] = &[Self::Paged, Self::Chunked];

    /// Its name on the command line and in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Paged => "paged",
            Self::Chunked => "chunked",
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

    fn free(&mut self, block: Self::Block) {
        drop(block);
    }

    fn record_use(&mut self, block: &Self::Block, stream: Stream) -> Result<(), Error>;

    /// Where the block is now.
    fn resource(&mut self, block: &Self::Block) -> Self::Resource;

    /// Takes a fresh look at all its fences.
    fn poll(&mut self);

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

    fn poll(&mut self) {
        PagedPool::poll(self);
    }

    fn stats(&mut self) -> Stats {
        PagedPool::stats(self)
    }
}

impl<S: ComputeStorage> ReplayPool for ChunkedManager<S> {
    /// A manager gives even an empty block some room, which a trace's empty blocks do not need.
    type Block = Option<Handle>;
    type Resource = S::Resource;

    fn allocate(&mut self, bytes: u64, stream: Stream) -> Result<Self::Block, Error> {
        // A replay keeps no work back from the device, so there is nothing to launch in `sync`.
        let request = Request::new(bytes).stream(stream);
        (bytes > 0)
            .then(|| self.reserve_on(request, || ()))
            .transpose()
    }

    fn free(&mut self, block: Self::Block) {
        drop(block);
        // The manager must hear of the free before the trace's next row makes a stream busy.
        ChunkedManager::stats(self);
    }

    fn record_use(&mut self, block: &Self::Block, stream: Stream) -> Result<(), Error> {
        block
            .iter()
            .try_for_each(|handle| ChunkedManager::record_use(self, &handle.binding(), stream))
    }

    fn resource(&mut self, block: &Self::Block) -> S::Resource {
        self.get(
            block
                .as_ref()
                .expect("an empty block has no bytes to check")
                .binding(),
        )
    }

    fn poll(&mut self) {
        ChunkedManager::poll(self);
    }

    fn stats(&mut self) -> Stats {
        ChunkedManager::stats(self)
    }
}
