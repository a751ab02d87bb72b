//! The owner of addresses: arenas, their spaces, and the blocks and holes in those. It knows
//! nothing of the memory behind them.

mod space;

use alloc::vec::Vec;
use core::iter;
use core::ops::{Index, IndexMut, Range};

pub(super) use space::{Place, Room, Space};

use super::grid::{Grid, SpaceId, Tier};
use super::residency::TagId;
use crate::pool::{Error, Request};

/// How many addresses an arena may have for small blocks and for large ones, in multiples of the
/// device. Holes cost only addresses, so there must be plenty.
const MAIN_DEVICES: [u64; 2] = [4, 16];
const OTHER_DEVICES: [u64; 2] = [1, 2];
const FEWEST_ADDRESSES: u64 = 4 << 30;
const MOST_ADDRESSES: u64 = 16 << 40;
/// A process has about 128 TiB of addresses, and may have thousands of arenas. So the nth space
/// begins with an nth of this, and its arena reserves more when that is full.
const SHARED_ADDRESSES: u64 = 4 << 40;

/// Refuses a request that no space could serve.
#[inline]
pub(super) fn check_fits_a_space(request: &Request) -> Result<(), Error> {
    let (size, align, max) = (request.bytes, request.align, MOST_ADDRESSES / 2);
    if size > max {
        return Err(Error::TooLarge { size, max });
    }
    if align > FEWEST_ADDRESSES / 4 {
        return Err(Error::BadAlignment { align });
    }
    Ok(())
}

/// Names an arena: spaces that share the pool's limit and idle pages, but never a page in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArenaId(u32);

impl ArenaId {
    /// The arena that every pool has.
    pub const MAIN: Self = Self(0);
}

/// Which of an arena's blocks a space is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Purpose {
    pub tier: Tier,
    /// Host pages are mapped only in a space for the blocks that spill, so no other lands on one.
    pub is_for_spills: bool,
}

#[derive(Debug)]
pub(super) struct Arena {
    pub tag: TagId,
    /// Whether the slots of its freed blocks keep their pages.
    pub is_frozen: bool,
    /// Its live and pending blocks, and one more while it is open.
    users: u64,
    /// The newest space for each purpose. The others follow from it.
    newest: [[Option<SpaceId>; 2]; 2],
}

impl Arena {
    fn newest_mut(&mut self, purpose: Purpose) -> &mut Option<SpaceId> {
        &mut self.newest[usize::from(purpose.is_for_spills)][purpose.tier as usize]
    }
}

#[derive(Debug)]
pub(super) struct Addresses {
    spaces: Vec<Space>,
    arenas: Vec<Arena>,
    /// An arena is here if and only if it has no user. It hands its spaces to the next new one.
    unused: Vec<ArenaId>,
}

impl Addresses {
    /// Only the main arena, which has no space yet.
    pub fn new(tag: TagId) -> Self {
        let mut addresses = Self {
            spaces: Vec::new(),
            arenas: Vec::new(),
            unused: Vec::new(),
        };
        addresses.open(tag, |_| true);
        addresses
    }

    /// Opens an arena, with the spaces of a closed one if each of them `is_awake`.
    pub fn open(&mut self, tag: TagId, is_awake: impl Fn(SpaceId) -> bool) -> ArenaId {
        let unused = (self.unused.iter()).rposition(|&id| self.spaces_of(id).all(&is_awake));
        let id = unused.map_or(ArenaId(self.arenas.len() as u32), |at| {
            self.unused.remove(at)
        });
        let arena = Arena {
            tag,
            is_frozen: false,
            users: 1,
            newest: unused.map_or_else(Default::default, |_| self[id].newest),
        };
        match self.arenas.get_mut(id.0 as usize) {
            Some(old) => *old = arena,
            None => self.arenas.push(arena),
        }
        id
    }

    pub fn set_frozen(&mut self, arena: ArenaId, is_frozen: bool) {
        self.arenas[arena.0 as usize].is_frozen = is_frozen;
    }

    #[inline]
    pub fn add_user(&mut self, arena: ArenaId) {
        self.arenas[arena.0 as usize].users += 1;
    }

    #[inline]
    pub fn remove_user(&mut self, arena: ArenaId) {
        let users = &mut self.arenas[arena.0 as usize].users;
        *users -= 1;
        if *users == 0 {
            self.unused.push(arena);
        }
    }

    #[inline]
    pub fn newest(&self, arena: ArenaId, purpose: Purpose) -> Option<SpaceId> {
        self[arena].newest[usize::from(purpose.is_for_spills)][purpose.tier as usize]
    }

    /// The space with the same arena and purpose that was reserved before `space`.
    #[inline]
    pub fn older(&self, space: SpaceId) -> Option<SpaceId> {
        self[space].older
    }

    pub fn spaces_of(&self, arena: ArenaId) -> impl Iterator<Item = SpaceId> {
        let newest = self[arena].newest.into_iter().flatten();
        newest.flat_map(|newest| iter::successors(newest, |&space| self.older(space)))
    }

    pub fn spaces(&self) -> impl Iterator<Item = (SpaceId, &Space)> {
        (0..).map(SpaceId).zip(&self.spaces)
    }

    /// The bytes that an arena should reserve next and the fewest that would do, for a block that
    /// takes `room`. `None` if it has all that it may. `capacity` is the memory that could back them.
    pub fn next_reservation(
        &self,
        arena: ArenaId,
        purpose: Purpose,
        room: u64,
        capacity: u64,
    ) -> Option<[u64; 2]> {
        let (devices, share) = match arena {
            ArenaId::MAIN => (MAIN_DEVICES, u64::MAX),
            _ => (
                OTHER_DEVICES,
                SHARED_ADDRESSES / (self.spaces.len() as u64 + 1),
            ),
        };
        let allowed = capacity.saturating_mul(devices[purpose.tier as usize]);
        let allowed = allowed.clamp(FEWEST_ADDRESSES, MOST_ADDRESSES);
        let spaces = iter::successors(self.newest(arena, purpose), |&space| self.older(space));
        let sizes = spaces
            .map(|space| self[space].range())
            .map(|it| it.end - it.start);
        let reserved: u64 = sizes.sum();
        let left = allowed.checked_sub(reserved).filter(|&left| left > 0)?;
        let least = room.min(allowed);
        Some([share.max(2 * reserved).min(left).max(least), least])
    }

    pub fn add_space(
        &mut self,
        arena: ArenaId,
        purpose: Purpose,
        grid: Grid,
        size: u64,
    ) -> SpaceId {
        let id = SpaceId(self.spaces.len() as u32);
        let mut space = Space::new(arena, purpose, grid, size);
        space.older = self.arenas[arena.0 as usize]
            .newest_mut(purpose)
            .replace(id);
        self.spaces.push(space);
        id
    }

    /// Makes a space the newest of `arena`, unless it has a block or an open arena uses it.
    #[cfg(feature = "std")]
    pub fn take_over(&mut self, arena: ArenaId, space: SpaceId) -> bool {
        let (owner, purpose, older) = (self[space].arena, self[space].purpose, self[space].older);
        if owner != arena && self[owner].users > 0 || self[space].blocks().next().is_some() {
            return false;
        }
        let newer = self.spaces.iter_mut().find(|it| it.older == Some(space));
        match newer {
            Some(newer) => newer.older = older,
            None => *self.arenas[owner.0 as usize].newest_mut(purpose) = older,
        }
        self[space].older = self.arenas[arena.0 as usize]
            .newest_mut(purpose)
            .replace(space);
        self[space].arena = arena;
        true
    }

    /// The granules of each live or pending block of a space.
    pub fn runs(&self, space: SpaceId) -> impl Iterator<Item = Range<usize>> {
        let space = &self[space];
        space.blocks().map(|block| space.run_of(block))
    }

    pub fn check_invariants(&self) {
        let mut spaces = 0;
        for (id, arena) in (0..).map(ArenaId).zip(&self.arenas) {
            let mut blocks = 0;
            for space in self.spaces_of(id).map(|space| &self[space]) {
                space.check_invariants();
                assert_eq!(space.arena, id);
                blocks += space.blocks().count() as u64;
                spaces += 1;
            }
            assert!((blocks..=blocks + 1).contains(&arena.users));
            assert_eq!(arena.users == 0, self.unused.contains(&id));
            assert!(!arena.is_frozen || arena.users > blocks);
        }
        assert_eq!(spaces, self.spaces.len());
    }
}

impl Index<ArenaId> for Addresses {
    type Output = Arena;

    #[inline]
    fn index(&self, id: ArenaId) -> &Arena {
        &self.arenas[id.0 as usize]
    }
}

impl Index<SpaceId> for Addresses {
    type Output = Space;

    #[inline]
    fn index(&self, id: SpaceId) -> &Space {
        &self.spaces[id.index()]
    }
}

impl IndexMut<SpaceId> for Addresses {
    #[inline]
    fn index_mut(&mut self, id: SpaceId) -> &mut Space {
        &mut self.spaces[id.index()]
    }
}
