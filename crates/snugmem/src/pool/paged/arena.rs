//! Arenas: address ranges that share the pool's limit and idle pages, but never a page in use.

use alloc::vec::Vec;

use super::space::Space;
use super::{Paged, Want};
use crate::pool::{Error, Refusal, Request};
use crate::storage::{IoError, VirtualMemory};

/// The size of the range for small blocks and of that for large ones, in quarters of the device.
/// Holes cost only addresses, so there must be plenty; but a process has about 128 TiB of them,
/// and may have hundreds of arenas.
const MAIN_RANGE_QUARTERS: [u64; 2] = [16, 64];
const OTHER_RANGE_QUARTERS: [u64; 2] = [4, 8];
const SMALLEST_RANGE: u64 = 4 << 30;
const LARGEST_RANGE: u64 = 16 << 40;

/// Refuses a request that no range could serve.
#[inline]
pub(super) fn check_fits_a_range(request: &Request) -> Result<(), Error> {
    let (size, align, max) = (request.bytes, request.align, LARGEST_RANGE / 2);
    if size > max {
        return Err(Error::TooLarge { size, max });
    }
    if align > SMALLEST_RANGE / 4 {
        return Err(Error::BadAlignment { align });
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ArenaId(u32);

impl ArenaId {
    pub(crate) const MAIN: Self = Self(0);

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Which arenas exist. A closed arena hands its ranges, mappings and all, to the next new one.
#[derive(Debug)]
pub(super) struct Arenas {
    states: Vec<State>,
    unused: Vec<ArenaId>,
}

#[derive(Clone, Copy, Debug)]
struct State {
    /// Its live and pending blocks, and one more while it is open.
    users: u64,
    is_frozen: bool,
}

impl State {
    const NEW: Self = Self {
        users: 1,
        is_frozen: false,
    };
}

impl Arenas {
    pub(super) fn new() -> Self {
        Self {
            states: alloc::vec![State::NEW],
            unused: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn add_block(&mut self, arena: ArenaId) {
        self.states[arena.index()].users += 1;
    }

    #[inline]
    pub(super) fn remove_block(&mut self, arena: ArenaId) {
        let users = &mut self.states[arena.index()].users;
        *users -= 1;
        if *users == 0 {
            self.unused.push(arena);
        }
    }
}

#[cfg_attr(
    not(feature = "std"),
    expect(dead_code, reason = "only the shared face has arenas")
)]
impl<D: VirtualMemory> Paged<D> {
    pub(crate) fn open_arena(&mut self) -> ArenaId {
        let Arenas { states, unused } = &mut self.arenas;
        let arena = unused.pop().unwrap_or(ArenaId(states.len() as u32));
        states.resize(states.len().max(arena.index() + 1), State::NEW);
        states[arena.index()] = State::NEW;
        arena
    }

    pub(crate) fn close_arena(&mut self, arena: ArenaId) {
        self.set_frozen(arena, false);
        self.arenas.remove_block(arena);
    }

    pub(crate) fn set_frozen(&mut self, arena: ArenaId, is_frozen: bool) {
        self.arenas.states[arena.index()].is_frozen = is_frozen;
        for tier in &mut self.tiers {
            if let Some(Some(space)) = tier.spaces.get_mut(arena.index()) {
                space.is_frozen = is_frozen;
            }
        }
    }
}

impl<D: VirtualMemory> Paged<D> {
    /// Reserves the addresses that `want` is to be placed in, if that has not been done.
    pub(super) fn reserve_space(&mut self, request: &Request, want: &Want) -> Result<(), Refusal> {
        let tier = &mut self.tiers[want.tier];
        let count = tier.spaces.len().max(want.arena.index() + 1);
        tier.spaces.resize_with(count, || None);
        let slot @ None = &mut tier.spaces[want.arena.index()] else {
            return Ok(());
        };

        let quarters = if want.arena == ArenaId::MAIN {
            MAIN_RANGE_QUARTERS
        } else {
            OTHER_RANGE_QUARTERS
        };
        let capacity = self.device.total_memory().unwrap_or(u64::MAX);
        let mut bytes = (capacity / 4)
            .saturating_mul(quarters[want.tier])
            .clamp(SMALLEST_RANGE, LARGEST_RANGE);
        let mut space = loop {
            let size = bytes.next_multiple_of(tier.page_size) + tier.page_size;
            match self.device.reserve_range(size) {
                Ok(range) => break Space::new(range, size, tier.page_size),
                Err(IoError::OutOfMemory { .. }) if bytes / 2 >= want.size.max(SMALLEST_RANGE) => {
                    bytes /= 2
                }
                Err(IoError::OutOfMemory { .. }) => {
                    return Err(self.ledger.out_of_memory(request).into());
                }
                Err(error) => return Err(error.into()),
            }
        };
        for &peer in &self.peers {
            self.device.grant_access(&mut space.range, peer)?;
        }
        space.is_frozen = self.arenas.states[want.arena.index()].is_frozen;
        *slot = Some(space);
        Ok(())
    }
}
