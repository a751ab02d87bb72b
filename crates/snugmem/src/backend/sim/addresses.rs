//! Addresses for ranges and buffers.

use core::ops::Range;

use rangemap::RangeSet;

use super::GRANULARITY;

/// Low addresses are left out, so that an offset mistaken for an address has no memory behind it.
const SPACE: Range<u64> = 1 << 40..u64::MAX - (GRANULARITY - 1);

/// Hands out addresses in rising order, and reuses none until the space runs out. A stale
/// address therefore faults, and does not reach its successor's memory.
#[derive(Debug, Default)]
pub(super) struct Addresses {
    taken: RangeSet<u64>,
    next: u64,
}

impl Addresses {
    pub(super) fn take(&mut self, size: u64) -> Option<u64> {
        let length = padded(size)?;
        let ahead = self.next.max(SPACE.start)..SPACE.end;
        let mut gaps = self.taken.gaps(&ahead).chain(self.taken.gaps(&SPACE));
        let address = gaps.find(|gap| gap.end - gap.start >= length)?.start;
        self.next = address + length;
        self.taken.insert(address..self.next);
        Some(address)
    }

    pub(super) fn give_back(&mut self, address: u64, size: u64) {
        if let Some(length) = padded(size) {
            self.taken.remove(address..address + length);
        }
    }
}

/// Whole granules and one more, which stays empty so that an overrun faults.
fn padded(size: u64) -> Option<u64> {
    size.checked_next_multiple_of(GRANULARITY)?
        .checked_add(GRANULARITY)
}
