//! The pools, and what they share: stream ordering, limits, statistics and errors.
//!
//! A pool is a `&mut self` state machine that knows no back end. It never waits for a fence.
//! At its limit it says so, and its face waits with no lock held and then asks again.

#![forbid(unsafe_code)]

mod config;
mod error;
mod ledger;
mod paged;
mod request;
mod stats;
mod timeline;

pub use config::Config;
pub use error::{Error, OutOfMemory};
pub(crate) use ledger::{BlockId, Ledger, Patience, Wait};
pub(crate) use paged::ArenaId;
pub use paged::Paged;
pub use request::Request;
pub use stats::Stats;

use crate::storage::{ComputeStorage, IoError, StorageHandle, Stream};

/// A way to manage a device's memory. It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the private supertrait seals this one")]
pub trait Strategy: Engine<Self::Storage> {
    /// The device whose memory is managed.
    type Storage: ComputeStorage;
}

/// A new block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) id: BlockId,
    /// Where the block starts, in the pool's own terms.
    pub(crate) address: u64,
}

/// Why a pool gave no block. Its blocks are as they were.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// It is at its limit, or the device is full. Pending memory may help.
    Short,
    /// Waiting would not help.
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What a face needs of a pool over the storage `S`.
pub(crate) trait Engine<S: ComputeStorage>: Send {
    /// What the pool remembers about where a block is.
    type Site: Copy;

    fn ledger(&self) -> &Ledger<Self::Site>;

    fn parts(&mut self) -> (&mut Ledger<Self::Site>, &mut S);

    /// Finds room for a block without waiting.
    fn try_allocate(&mut self, request: &Request) -> Result<Grant, Refusal>;

    /// Makes a freed block's room available, to its own stream at once and to others after `mark`.
    fn vacate(&mut self, site: Self::Site, mark: crate::placement::Mark);

    /// Lets every stream use the holes whose work the ledger knows to be finished.
    fn open_holes(&mut self);

    /// Gives back all the idle memory whose work is known to be finished.
    fn release_idle(&mut self) -> Result<(), IoError>;

    fn locate(&self, block: BlockId) -> StorageHandle;

    #[inline]
    fn free(&mut self, block: BlockId) {
        let (ledger, storage) = self.parts();
        match ledger.free(block, storage) {
            Some((site, mark)) => self.vacate(site, mark),
            None => self.collect(),
        }
    }

    fn record_use(&mut self, block: BlockId, stream: Stream) -> Result<(), Error> {
        let (ledger, storage) = self.parts();
        ledger.record_use(block, stream, storage)
    }

    /// Asks the device which work has finished, and takes back the memory that it was using.
    fn poll(&mut self) {
        let (ledger, storage) = self.parts();
        ledger.timeline.poll(storage);
        self.collect();
        self.open_holes();
    }

    /// Vacates the pending blocks that no other stream uses any more.
    fn collect(&mut self) {
        while let Some((site, mark)) = self.parts().0.next_finished() {
            self.vacate(site, mark);
        }
    }

    /// Gives back all idle memory, and returns its size.
    fn trim(&mut self) -> Result<u64, Error> {
        self.poll();
        let before = self.ledger().stats().held_bytes;
        self.release_idle()?;
        Ok(before - self.ledger().stats().held_bytes)
    }
}
