//! A part of a paged pool whose blocks keep to themselves.

use std::fmt;

use super::{Block, PagedPool};
use crate::pool::{ArenaId, Error, Paged, Request};
use crate::storage::VirtualMemory;

/// Addresses of its own within a [`PagedPool`], made by [`arena`](super::Pool::arena) or
/// [`tagged`](super::Pool::tagged).
///
/// Arenas share their pool's limit, statistics and idle pages, but never a page in use. Dropping
/// an arena thaws it; its blocks stay valid.
pub struct Arena<D: VirtualMemory> {
    pub(in crate::api) pool: PagedPool<D>,
    pub(in crate::api) id: ArenaId,
}

impl<D: VirtualMemory> Arena<D> {
    pub(super) fn open(pool: PagedPool<D>, tag: &str) -> Self {
        let id = pool.lock().pool.open_arena(tag);
        Self { pool, id }
    }

    /// Allocates a block in this arena.
    ///
    /// # Errors
    ///
    /// As for [`Pool::allocate`](super::Pool::allocate).
    pub fn allocate(&self, request: impl Into<Request>) -> Result<Block<Paged<D>>, Error> {
        self.pool
            .allocate_block(&request.into(), |pool, request, terms| {
                pool.allocate_in(self.id, request, terms)
            })
    }

    /// Allocates a block in this arena, which [`Pool::free_raw`](super::Pool::free_raw) frees.
    ///
    /// # Errors
    ///
    /// As for [`Pool::allocate`](super::Pool::allocate).
    pub fn allocate_raw(&self, request: impl Into<Request>) -> Result<u64, Error> {
        self.pool
            .allocate_address(&request.into(), |pool, request, terms| {
                pool.allocate_in(self.id, request, terms)
            })
    }

    /// From now on, every address that a block of this arena has keeps its memory, even after the
    /// block is freed. Only this arena's later blocks reuse it.
    ///
    /// Freeze an arena before capturing a graph in it, since each replay writes there again.
    pub fn freeze(&self) {
        self.pool.lock().pool.set_frozen(self.id, true);
    }

    /// Lets the pool have the arena's idle pages again. The pool cannot see a graph's replays, so
    /// they must have finished.
    pub fn thaw(&self) {
        self.pool.lock().pool.set_frozen(self.id, false);
    }
}

impl<D: VirtualMemory> Drop for Arena<D> {
    fn drop(&mut self) {
        self.pool.lock().pool.close_arena(self.id);
    }
}

impl<D: VirtualMemory> fmt::Debug for Arena<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
