//! When the pool spends driver calls on every large block, to save memory.
//!
//! Blocks of random sizes and lifetimes leave a hole beside nearly every survivor, and each strands
//! part of a large page. A pool that keeps growing wastefully therefore gives each block pages of
//! its own, as in a load. It stops once sizes have been repeating for a while, as a step's do.

use super::sizing::{LEAST_WASTE, MUCH_WASTE};

/// Growth is wasteful if it takes the pool past its peak by [`MUCH_WASTE`], and by as much again as
/// the holes of a real job strand in its first pages.
const FIRST_WASTE: u64 = 128 << 20;
/// In a small job this fraction is enough, though never less than [`LEAST_WASTE`].
const MUCH_WASTE_IF_SMALL: u64 = 20;
/// A real job's first step may grow wastefully once or twice in a row.
const STRIKES: u32 = 4;
/// Thrift ends after this many blocks of repeated sizes for each block that was live.
const TURNOVERS: u64 = 4;
/// A size is repeated if it is one of this many that came last.
const RECENT_SIZES: usize = 16;

#[derive(Debug, Default)]
pub(in crate::pool::paged) struct Thrift {
    /// How many times in a row the pool has grown wastefully.
    strikes: u32,
    /// Thrift is on if and only if this is not zero.
    repeats_left: u64,
    /// The latest first.
    recent_sizes: [u64; RECENT_SIZES],
}

impl Thrift {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.repeats_left > 0
    }

    /// Notes that the pool has grown to hold `waste` bytes more than the `peak` that has been live.
    pub fn note_waste(&mut self, waste: u64, peak: u64, live_blocks: u64) {
        let much = (peak / MUCH_WASTE + FIRST_WASTE).min(peak / MUCH_WASTE_IF_SMALL);
        if waste > much.max(LEAST_WASTE) {
            self.strikes = self.strikes.saturating_add(1);
            if self.strikes >= STRIKES {
                self.repeats_left = TURNOVERS * live_blocks;
            }
        } else if !self.is_on() {
            self.strikes = 0;
        }
    }

    /// Notes a request for a large block, while thrift is on.
    pub fn note_request(&mut self, size: u64) {
        let known = self.recent_sizes.iter().position(|&it| it == size);
        self.recent_sizes[..=known.unwrap_or(RECENT_SIZES - 1)].rotate_right(1);
        self.recent_sizes[0] = size;
        self.repeats_left -= u64::from(known.is_some());
    }
}
