//! Private pools: those of captured graphs, and PyTorch's `MemPool`s.
//!
//! Each is a frozen arena for every stream that has used it. A graph writes to its freed blocks
//! again at each launch, which no fence can foresee, so they never pass to another stream.

use std::ops::Range;

use rustc_hash::FxHashMap;
use snugmem::internal::ArenaId;
use snugmem::{Request, Stream};

use crate::gpu::{Pool, State, arena_for};
use crate::stats::set_by_class;
use crate::{Block, Error, Gpu, Order, RawStream, Receipt, Stat, Tag};

/// A framework's name for a private pool. Zeros mean none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct PoolId {
    /// Any number.
    pub first: u64,
    /// Any number.
    pub second: u64,
}

impl PoolId {
    /// cbindgen:ignore
    pub const NONE: Self = Self {
        first: 0,
        second: 0,
    };
}

/// A pool that has lost its last user stays here for its statistics.
#[derive(Default)]
pub(crate) struct PrivatePools(pub FxHashMap<PoolId, PrivatePool>);

#[derive(Default)]
pub(crate) struct PrivatePool {
    pub users: u32,
    /// With the handle of each one's stream. Once there is no user, they are closing or closed.
    pub arenas: Vec<(u64, ArenaId)>,
    /// The tag under which it was made.
    tag: Tag,
    /// Whether it takes the requests that would otherwise have to wait, or fail.
    is_offered: bool,
    pub held_bytes: [Stat; 3],
}

impl PrivatePools {
    fn get(&mut self, id: PoolId) -> Result<&mut PrivatePool, Error> {
        let pool = self.0.get_mut(&id).filter(|pool| pool.users > 0);
        pool.ok_or(Error::UnknownPool(id))
    }

    /// A private pool's arena for a stream, which is opened if need be.
    pub fn arena(&mut self, id: PoolId, stream: u64, pool: &mut Pool) -> Result<ArenaId, Error> {
        let private = self.get(id)?;
        Ok(private.arena(stream).unwrap_or_else(|| {
            let arena = pool.open_arena(private.tag.name());
            pool.set_frozen(arena, true);
            private.arenas.push((stream, arena));
            arena
        }))
    }

    /// The arenas that offer to serve `order`. A block keeps its tag, so only this thread's count.
    pub fn offers(&self, order: &Order) -> Vec<(PoolId, ArenaId)> {
        let offers = self.0.iter().filter(|(_, it)| {
            order.pool == PoolId::NONE && it.is_offered && it.users > 0 && it.tag == Tag::current()
        });
        (offers.filter_map(|(&id, it)| Some((id, it.arena(order.stream.handle)?)))).collect()
    }

    /// Brings a private pool's statistics up to date.
    pub fn follow(&mut self, id: PoolId, pool: &Pool) {
        if let Ok(private) = self.get(id) {
            let backed = private.arenas.iter().map(|it| pool.backed_bytes(it.1));
            let backed = backed.fold([0, 0], |sum, it| [sum[0] + it[0], sum[1] + it[1]]);
            set_by_class(&mut private.held_bytes, backed);
        }
    }
}

impl PrivatePool {
    fn arena(&self, stream: u64) -> Option<ArenaId> {
        let found = self.arenas.iter().find(|&&(handle, _)| handle == stream);
        found.map(|&(_, arena)| arena)
    }
}

impl Gpu {
    /// Adds a user to a private pool, which is made if need be.
    pub fn retain_pool(&self, id: PoolId) {
        let mut state = self.lock();
        let private = state.table.private_pools.0.entry(id).or_default();
        if private.users == 0 {
            (private.arenas, private.tag, private.is_offered) = (Vec::new(), Tag::current(), false);
        }
        private.users += 1;
    }

    /// Takes a user from a private pool. With none left, its live blocks stay valid, and the rest
    /// of its memory is pending until the work now queued has finished.
    pub fn release_pool(&self, id: PoolId) -> Result<(), Error> {
        let State { pool, table } = &mut *self.lock();
        let private = table.private_pools.get(id)?;
        private.users -= 1;
        if private.users == 0 {
            (private.arenas.iter()).for_each(|&(_, arena)| pool.close_arena_later(arena));
            set_by_class(&mut private.held_bytes, [0, 0]);
        }
        Ok(())
    }

    /// Gives back what is idle of a private pool that has no user, without waiting.
    pub fn trim_pool(&self, id: PoolId) -> Result<(), Error> {
        let mut state = self.lock();
        let private = state.table.private_pools.0.get(&id);
        let arenas = private.filter(|it| it.users == 0).map(|it| &it.arenas[..]);
        let arenas = Vec::from_iter(arenas.unwrap_or_default().iter().map(|it| it.1));
        if !arenas.is_empty() {
            let trimmed = state.pool.trim_arenas(&arenas);
            self.follow_pages(&mut state);
            trimmed?;
        }
        Ok(())
    }

    /// How many users a private pool has.
    pub fn pool_users(&self, id: PoolId) -> u32 {
        (self.lock().table.private_pools.get(id)).map_or(0, |private| private.users)
    }

    /// Sets whether a private pool takes the requests that would otherwise have to wait, or fail.
    pub fn offer_pool(&self, id: PoolId, is_offered: bool) {
        if let Ok(private) = self.lock().table.private_pools.get(id) {
            private.is_offered = is_offered;
        }
    }

    /// Allocates a block at free addresses that the order's pool has used before.
    ///
    /// # Safety
    ///
    /// As for [`Runtime::allocate`](crate::Runtime::allocate).
    pub unsafe fn allocate_at(&self, address: u64, order: &Order) -> Result<Receipt, Error> {
        // SAFETY: the caller's promise.
        let (stream, _capture) = unsafe { self.name(&mut self.lock().table, order.stream) }?;
        self.reuse_captured(&mut self.lock(), stream);
        self.serve_at(address, order, stream)
    }

    /// Brings back a block that was freed, as a launch of its graph has done.
    pub fn restore_block(&self, block: &Block) -> Result<Receipt, Error> {
        let order = Order {
            device: block.device,
            bytes: block.bytes,
            stream: RawStream {
                handle: block.stream,
                is_lasting: false,
            },
            pool: block.pool,
            note: block.note,
        };
        self.serve_at(block.address, &order, Stream::new(block.stream_id))
    }

    /// Gives the order's pool the addresses that it had in another process, and backs `segments`.
    pub fn restore_space(
        &self,
        order: &Order,
        space: Range<u64>,
        is_small: bool,
        segments: &[Range<u64>],
    ) -> Result<(), Error> {
        let arena = arena_for(&mut self.lock(), order, Tag::current())?;
        self.change(|pool| pool.restore_space(arena, space, is_small, segments))
    }

    fn serve_at(&self, address: u64, order: &Order, stream: Stream) -> Result<Receipt, Error> {
        let request = Request::new(order.bytes).stream(stream).spill(false);
        let served = self.state.serve(&request, |state, _| {
            let arena = state.pool.arena_at(address);
            let is_the_pools = match state.table.private_pools.get(order.pool) {
                Ok(private) => private.arenas.iter().any(|it| Some(it.1) == arena),
                Err(_) => {
                    arena_for(state, order, Tag::current()).is_ok_and(|own| Some(own) == arena)
                }
            };
            (is_the_pools.then(|| state.pool.allocate_at(address, &request))).transpose()
        });
        let (grant, mut state) = served.map_err(|error| self.failure(order, error))?;
        let grant = grant.ok_or(Error::OtherPool(address))?;
        Ok(self.enter(&mut state, order, stream, grant))
    }
}
