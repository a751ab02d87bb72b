//! A pool with one owner, whose blocks are known by handles and so may move.

mod contract;
mod handle;
mod inbox;
#[cfg(all(test, loom))]
mod races;
mod sync;

use core::fmt;

pub use contract::{MemoryBinding, MemoryHandle, MemoryManagement};
pub use handle::{Binding, Handle};
use handle::{Handles, Notice};

use crate::pool::{
    BlockId, Chunked, Compaction, Config, Error, MemoryLock, Moves, Origin, Paged, Patience,
    Refusal, Request, Spills, Stats, Steps, Strategy, Terms, Wait,
};
use crate::storage::{ComputeStorage, ManagedMemoryBinding, StorageHandle, Stream, VirtualMemory};

type Resource<P> = <<P as Strategy>::Storage as ComputeStorage>::Resource;

/// The memory manager of a compute runtime. Most of its methods are in [`MemoryManagement`].
///
/// Dropping it gives all its memory back, after waiting for the work that uses it. Handles may
/// outlive it, but a resource that is only an address must not be used afterwards.
pub struct Manager<P: Strategy> {
    engine: P,
    handles: Handles,
}

/// The manager for any storage. It moves blocks together if the storage can relocate.
pub type ChunkedManager<S> = Manager<Chunked<S>>;

/// The manager for a device with virtual memory. Its blocks never need to move.
pub type PagedManager<D> = Manager<Paged<D>>;

impl<P: Strategy> Manager<P> {
    /// As [`reserve`](MemoryManagement::reserve), with a stream or an alignment.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](MemoryManagement::reserve).
    #[inline]
    pub fn reserve_on(
        &mut self,
        request: impl Into<Request>,
        sync: impl FnOnce(),
    ) -> Result<Handle, Error> {
        self.reserve_outside(&request.into(), None, sync)
    }

    /// Says that work on `stream` uses the block too, so that it is not reused until the work
    /// queued there before its free has finished.
    ///
    /// # Errors
    ///
    /// When the binding is foreign or stale, or the device has no such stream.
    pub fn record_use(&mut self, binding: &Binding, stream: Stream) -> Result<(), Error> {
        self.engine.record_use(self.handles.block(binding)?, stream)
    }

    /// The buffer and the range that a block has now. A [`MemoryLock`] takes that buffer's id.
    ///
    /// # Errors
    ///
    /// When the binding is foreign or stale.
    #[inline]
    pub fn locate(&self, binding: &Binding) -> Result<StorageHandle, Error> {
        Ok(self.engine.locate(self.handles.block(binding)?))
    }

    /// As [`get`](MemoryManagement::get), with an error in place of the panic.
    ///
    /// # Errors
    ///
    /// When the binding is foreign or stale.
    #[inline]
    pub fn try_get(&mut self, binding: &Binding) -> Result<Resource<P>, Error> {
        let range = self.locate(binding)?;
        Ok(self.engine.parts().1.get(&range))
    }

    /// A block's resource, and a lease on its address. The block neither moves nor is reused
    /// while the lease lives, or the copy of it that the storage may keep in the resource.
    ///
    /// # Errors
    ///
    /// When the binding is foreign or stale.
    pub fn get_pinned(
        &mut self,
        binding: &Binding,
    ) -> Result<(Resource<P>, ManagedMemoryBinding), Error> {
        let block = self.handles.block(binding)?;
        // Taking in the ended leases keeps the queue short, and the count of pins from overflowing.
        let range = self.current().locate(block);
        let (ledger, storage) = self.engine.parts();
        ledger.pin(block);
        let lease = self.handles.lease(binding);
        Ok((storage.get_pinned(&range, lease.clone()), lease))
    }

    /// The pool's counts, with every drop so far taken in.
    pub fn stats(&mut self) -> Stats {
        self.current().ledger().stats()
    }

    /// Asks the device which work has finished, without waiting.
    ///
    /// The manager does this whenever it needs memory. Call it to bring
    /// [`pending_bytes`](Stats::pending_bytes) up to date.
    pub fn poll(&mut self) {
        self.current().poll();
    }

    /// Gives all idle memory back to the device without moving a block, and returns its size.
    ///
    /// # Errors
    ///
    /// When the driver fails. What was given back until then stays so.
    pub fn trim(&mut self) -> Result<u64, Error> {
        self.current().trim()
    }

    /// Tells the manager that `stream` gets no more work, so that it may be destroyed.
    ///
    /// # Errors
    ///
    /// When its last fence cannot be recorded. The stream must not be destroyed then.
    pub fn retire_stream(&mut self, stream: Stream) -> Result<(), Error> {
        let (ledger, storage) = self.current().parts();
        ledger.timeline.retire(stream, storage)
    }

    /// Panics unless the pool's records agree with each other. It reads them all.
    #[doc(hidden)] // For the tests. It has no stable interface.
    pub fn check_invariants(&self) {
        self.engine.check_invariants();
    }

    fn over(engine: P) -> Self {
        Self {
            engine,
            handles: Handles::new(),
        }
    }

    /// The pool, once it has heard of every drop so far.
    #[inline]
    fn current(&mut self) -> &mut P {
        while let Some(notice) = self.handles.next_notice() {
            match notice {
                Notice::Freed(block) => self.engine.free(block),
                Notice::LeaseEnded(block) => self.engine.parts().0.unpin(block),
            }
        }
        &mut self.engine
    }

    #[inline]
    fn reserve_outside(
        &mut self,
        request: &Request,
        lock: Option<&MemoryLock>,
        sync: impl FnOnce(),
    ) -> Result<Handle, Error> {
        self.serve(request, sync, |engine, terms| {
            Ok(engine.try_allocate(request, Terms { lock, ..terms })?.id)
        })
    }

    /// Serves a request, calling `sync` and waiting where it must.
    #[inline]
    fn serve(
        &mut self,
        request: &Request,
        sync: impl FnOnce(),
        mut attempt: impl FnMut(&mut P, Terms<'_>) -> Result<BlockId, Refusal>,
    ) -> Result<Handle, Error> {
        let (mut sync, mut patience) = (Some(sync), Patience::default());
        let mut terms = Terms {
            moves: Moves::Ask,
            spills: Spills::Never,
            lock: None,
        };
        loop {
            let wait = match attempt(self.current(), terms) {
                Ok(block) => return Ok(self.handles.handle(block, request.bytes)),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::MustMove) => Some(Wait::Device),
                Err(Refusal::Short) => {
                    let (ledger, storage) = self.engine.parts();
                    let wait = ledger.next_wait(request, &mut patience, storage)?;
                    wait.or(self.handles.has_abandoned_blocks().then_some(Wait::Device))
                }
            };
            match (sync.take_if(|_| wait.is_some()), wait) {
                (Some(sync), _) => {
                    self.synchronize(sync);
                    terms.moves = Moves::Now;
                }
                (None, Some(Wait::Fence(fence, mark))) => {
                    fence.wait()?;
                    self.engine.parts().0.waited(mark);
                }
                (None, _) if self.engine.ledger().allow_spill(&mut terms) => {}
                (None, _) => return Err(self.engine.out_of_memory(request)),
            }
        }
    }

    /// Runs `sync` while nothing is half done, so that a panic in it harms nothing.
    #[cold]
    fn synchronize(&mut self, sync: impl FnOnce()) {
        sync();
        // Where there are fences they have the last word, so a careless `sync` costs only time.
        let (ledger, storage) = self.current().parts();
        if storage.fences().is_none() {
            ledger.timeline.pass_all();
        }
        self.engine.poll();
    }
}

impl<P: Strategy> MemoryManagement<P::Storage> for Manager<P> {
    type Handle = Handle;
    type Binding = Binding;

    #[inline]
    fn reserve(&mut self, size: u64, sync: impl FnOnce()) -> Result<Handle, Error> {
        self.reserve_on(size, sync)
    }

    #[inline]
    fn get(&mut self, binding: Binding) -> Resource<P> {
        self.try_get(&binding)
            .unwrap_or_else(|error| panic!("{error}"))
    }

    fn alloc(&mut self, size: u64, sync: impl FnOnce()) -> Result<Handle, Error> {
        let request = &Request::new(size).spill(false);
        self.serve(request, sync, |engine, terms| {
            engine.try_allocate_dedicated(request, terms)
        })
    }

    fn dealloc(&mut self, binding: Binding) -> Result<(), Error> {
        let block = self.handles.block(&binding)?;
        let engine = self.current();
        if let (Origin::Pooled(_), _) = engine.ledger().block(block) {
            return Err(Error::Pooled);
        }
        if engine.ledger().is_pinned(block) {
            return Err(Error::Leased);
        }
        binding.make_stale();
        engine.free(block);
        Ok(())
    }

    fn storage(&mut self) -> &mut P::Storage {
        self.engine.parts().1
    }
}

impl<S: ComputeStorage> Manager<Chunked<S>> {
    /// A manager that may fill `storage`. It holds nothing until its first request.
    ///
    /// # Errors
    ///
    /// When the storage's alignment is not a power of two.
    pub fn new(storage: S) -> Result<Self, Error> {
        Self::with_config(storage, Config::new())
    }

    /// A manager with the given settings.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_config(storage: S, config: Config) -> Result<Self, Error> {
        Chunked::new(storage, &config).map(Self::over)
    }

    /// As [`reserve_on`](Self::reserve_on), but never in a buffer that `lock` has.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](MemoryManagement::reserve). Room in locked buffers does not count, so
    /// after running out of memory it is worth submitting, clearing the lock and asking again.
    pub fn reserve_unlocked(
        &mut self,
        request: impl Into<Request>,
        lock: &MemoryLock,
        sync: impl FnOnce(),
    ) -> Result<Handle, Error> {
        self.reserve_outside(&request.into(), Some(lock), sync)
    }

    /// Turns automatic relocation off or on, for instance around a graph capture.
    ///
    /// A manager that will never relocate holds less if it is told so by [`Config::relocation`].
    pub fn set_relocation(&mut self, is_automatic: bool) {
        self.engine.set_relocation(is_automatic);
    }

    /// Moves blocks out of sparse chunks, copying at most `budget` bytes, and gives back every
    /// empty chunk. Leased blocks stay. A storage that cannot relocate only gives chunks back.
    ///
    /// # Errors
    ///
    /// When the device fails. Every handle still has its contents.
    pub fn compact(&mut self, budget: u64, sync: impl FnOnce()) -> Result<Compaction, Error> {
        let before = self.stats();
        let mut moved_blocks = 0;
        if self.current().would_compact(budget)? {
            self.synchronize(sync);
            moved_blocks = self.engine.compact(budget)?;
        }
        let after = self.stats();
        Ok(Compaction {
            moved_blocks,
            moved_bytes: after.moved_bytes - before.moved_bytes,
            released_bytes: before.held_bytes.saturating_sub(after.held_bytes),
        })
    }
}

impl<D: VirtualMemory> Manager<Paged<D>> {
    /// A manager that may fill `device`. It holds nothing until its first request.
    ///
    /// # Errors
    ///
    /// When the device has no fences.
    pub fn new(device: D) -> Result<Self, Error> {
        Self::with_config(device, Config::new())
    }

    /// A manager with the given settings.
    ///
    /// # Errors
    ///
    /// When a setting makes no sense, or the device has no fences.
    pub fn with_config(device: D, config: Config) -> Result<Self, Error> {
        config.check_needs_no_thread()?;
        Paged::new(device, &config).map(Self::over)
    }
}

impl<P: Strategy> fmt::Debug for Manager<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("stats", &self.engine.ledger().stats())
            .finish_non_exhaustive()
    }
}
