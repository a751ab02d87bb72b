//! What a face needs of a pool, and the steps that both pools take alike.

use super::shortage::{self, Need};
use super::{BlockId, DEFAULT_TAG, Error, Home, Ledger, MemoryLock, Request};
use crate::placement::{Lane, Mark};
use crate::storage::{ComputeStorage, IoError, StorageHandle, StorageUtilization, Stream};

/// A way to manage a device's memory. It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the private supertrait seals this one")]
pub trait Strategy: Engine<Self::Storage> {
    /// The device whose memory is managed.
    type Storage: ComputeStorage;
}

/// What a face allows a pool to do for one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms<'a> {
    pub(crate) moves: Moves,
    pub(crate) spills: Spills,
    /// Buffers that the block must stay out of.
    pub(crate) lock: Option<&'a MemoryLock>,
}

/// Whether other blocks may move to make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moves {
    Never,
    /// Only after the caller has synchronised.
    Ask,
    Now,
}

/// Whether a block may go to host memory, in a pool that has an allowance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spills {
    Never,
    /// Only if waiting for the device could not save it from that.
    #[cfg_attr(
        not(feature = "std"),
        expect(dead_code, reason = "only the shared face asks for it")
    )]
    IfWaitingIsUseless,
    Now,
}

/// A new block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) id: BlockId,
    /// Where the block starts, in the pool's own terms.
    #[cfg_attr(
        not(feature = "std"),
        expect(dead_code, reason = "only the shared face has addresses")
    )]
    pub(crate) address: u64,
}

/// Why a pool gave no block. Its blocks are as they were.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// It is at its limit, or the device is full. Pending memory may help.
    Short,
    /// It would move blocks, so the caller must synchronise and ask again with [`Moves::Now`].
    MustMove,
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
    fn try_allocate(&mut self, request: &Request, terms: Terms<'_>) -> Result<Grant, Refusal>;

    /// Makes a freed block's room available, to its own stream at once and to others after `mark`.
    fn vacate(&mut self, site: Self::Site, mark: Mark);

    /// Lets every stream use the holes whose work the ledger knows to be finished.
    fn open_holes(&mut self);

    /// Gives back all the idle memory whose work is known to be finished.
    fn release_idle(&mut self) -> Result<(), IoError>;

    /// Gives back at least `bytes`, on behalf of a request from `lane`.
    fn shrink(&mut self, bytes: u64, lane: Lane, terms: Terms<'_>) -> Result<(), Refusal>;

    /// The first `size` bytes at `site`, as the storage knows them.
    fn resolve(&self, site: Self::Site, size: u64) -> StorageHandle;

    fn tag_of(&self, _site: Self::Site) -> &str {
        DEFAULT_TAG
    }

    /// What the pool lacks for `request`, when the device has `free` bytes for it.
    fn need(&self, request: &Request, free: u64) -> Need {
        Need::of_buffer(request, free)
    }

    /// The error for a request that nothing more can be done for.
    fn out_of_memory(&mut self, request: &Request) -> Error {
        let (ledger, storage) = self.parts();
        let free = ledger.free_on(storage);
        let need = self.need(request, free);
        shortage::describe(self, request.bytes, &need)
    }

    fn locate(&self, block: BlockId) -> StorageHandle {
        match self.ledger().block(block) {
            (Home::Pooled(site), size) => self.resolve(site, size),
            (Home::Dedicated(buffer), size) => {
                let whole = self.ledger().dedicated.handle(buffer);
                if whole.size() == size {
                    return whole.clone();
                }
                StorageHandle::new(
                    whole.id,
                    StorageUtilization::Slice {
                        offset: whole.offset(),
                        size,
                    },
                )
            }
        }
    }

    /// Makes a buffer for one block, past the pool but within its limit.
    fn try_allocate_dedicated(
        &mut self,
        request: &Request,
        terms: Terms<'_>,
    ) -> Result<BlockId, Refusal> {
        let (size, max) = (request.room(1)?, self.parts().1.max_buffer_size());
        if size > max {
            return Err(Error::TooLarge { size, max }.into());
        }
        self.poll();
        let (ledger, storage) = self.parts();
        let lane = ledger.timeline.lane(request.stream, storage)?;
        if !ledger.could_fit(request) {
            return Err(Refusal::Short);
        }
        let over_limit = (ledger.counts.held_bytes + size).saturating_sub(ledger.limit);
        if over_limit > 0 {
            self.shrink(over_limit, lane, terms)?;
        }
        loop {
            let (ledger, storage) = self.parts();
            if let Some(handle) = ledger.create_buffer(size, storage)? {
                let home = Home::Dedicated(ledger.dedicated.add(handle));
                return Ok(ledger.add(home, request.bytes, lane));
            }
            self.shrink(1, lane, terms)?;
        }
    }

    #[inline]
    fn vacate_home(&mut self, home: Home<Self::Site>, mark: Mark) {
        match home {
            Home::Pooled(site) => self.vacate(site, mark),
            Home::Dedicated(buffer) => {
                let (ledger, storage) = self.parts();
                ledger.retire_dedicated(buffer, mark, storage);
            }
        }
    }

    #[inline]
    fn free(&mut self, block: BlockId) {
        let (ledger, storage) = self.parts();
        match ledger.free(block, storage) {
            Some((home, mark)) => self.vacate_home(home, mark),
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
        ledger.release_finished_dedicated(storage);
        self.collect();
        self.open_holes();
    }

    /// Vacates the pending blocks that no other stream uses any more.
    fn collect(&mut self) {
        while let Some((home, mark)) = self.parts().0.next_finished() {
            self.vacate_home(home, mark);
        }
    }

    /// Gives back all idle memory, and returns its size.
    fn trim(&mut self) -> Result<u64, Error> {
        let before = self.ledger().stats().held_bytes;
        self.poll();
        self.release_idle()?;
        Ok(before - self.ledger().stats().held_bytes)
    }
}
