//! How addresses are cut into granules, and the names that the pool's owners have in common.

use core::ops::Range;

/// Blocks up to this size have ranges of their own, where a survivor keeps only a small page.
pub const SMALL_BLOCK: u64 = 256 << 10;

/// Small blocks and large ones have separate ranges and pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Small,
    Large,
}

impl Tier {
    pub(super) const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub(super) fn of(size: u64) -> Self {
        Self::BOTH[usize::from(size > SMALL_BLOCK)]
    }

    /// The tiers other than `spared`.
    pub(super) fn except(spared: Option<Self>) -> impl Iterator<Item = Self> {
        Self::BOTH.into_iter().filter(move |&it| Some(it) != spared)
    }
}

/// Names one reserved range of addresses. They are numbered in the order of their reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpaceId(pub(super) u32);

impl SpaceId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Converts between the addresses of one space and the numbers of its granules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Grid {
    base: u64,
    /// A granule has two to this power bytes.
    granule_bits: u32,
}

impl Grid {
    pub(super) fn new(base: u64, granule: u64) -> Self {
        let granule_bits = granule.ilog2();
        Self { base, granule_bits }
    }

    /// The granules that a block touches.
    #[inline]
    pub(super) fn run(self, start: u64, size: u64) -> Range<usize> {
        self.granule_of(start)..self.granule_of(start + size - 1) + 1
    }

    /// The granules that lie wholly within `addresses`.
    pub(super) fn within(self, addresses: &Range<u64>) -> Range<usize> {
        self.granule_of(addresses.start + self.bytes(1) - 1)..self.granule_of(addresses.end)
    }

    pub(super) fn bytes(self, granules: usize) -> u64 {
        (granules as u64) << self.granule_bits
    }

    pub(super) fn address_of(self, granule: usize) -> u64 {
        self.base + self.bytes(granule)
    }

    #[inline]
    fn granule_of(self, address: u64) -> usize {
        ((address - self.base) >> self.granule_bits) as usize
    }
}
