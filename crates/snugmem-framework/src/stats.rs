//! Statistics, counted as PyTorch counts them.

use std::time::Duration;

/// PyTorch rounds every block to this, and calls those up to [`SMALL_BLOCK`] small.
const UNIT: u64 = 512;
const SMALL_BLOCK: u64 = 1 << 20;

pub(crate) fn rounded(bytes: u64) -> u64 {
    bytes.next_multiple_of(UNIT)
}

/// One quantity that rises and falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    /// Its value now.
    pub current: u64,
    /// Its highest value since the peaks were reset.
    pub peak: u64,
    /// The sum of its rises since the sums were reset.
    pub allocated: u64,
    /// The sum of its falls since then.
    pub freed: u64,
}

impl Stat {
    #[inline]
    fn raise(&mut self, by: u64) {
        self.current += by;
        self.allocated += by;
        self.peak = self.peak.max(self.current);
    }

    #[inline]
    fn lower(&mut self, by: u64) {
        self.current -= by;
        self.freed += by;
    }

    fn set(&mut self, value: u64) {
        self.lower(self.current.saturating_sub(value));
        self.raise(value - self.current);
    }
}

/// One device's statistics. Each array is for all blocks, for small ones and for large ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// Live blocks.
    pub blocks: [Stat; 3],
    /// Their bytes, rounded.
    pub allocated_bytes: [Stat; 3],
    /// Their bytes, as asked for.
    pub requested_bytes: [Stat; 3],
    /// Pages held.
    pub pages: [Stat; 3],
    /// Their bytes.
    pub held_bytes: [Stat; 3],
    /// Requests that the pool alone could not serve.
    pub retries: u64,
    /// Requests that failed for lack of room.
    pub failures: u64,
    /// Waits for the whole device.
    pub synchronizations: u64,
}

impl DeviceStats {
    #[inline]
    pub(crate) fn add_block(&mut self, bytes: u64) {
        self.change_block(bytes, Stat::raise);
    }

    #[inline]
    pub(crate) fn remove_block(&mut self, bytes: u64) {
        self.change_block(bytes, Stat::lower);
    }

    #[inline]
    fn change_block(&mut self, bytes: u64, change: impl Fn(&mut Stat, u64)) {
        for class in [0, if bytes <= SMALL_BLOCK { 1 } else { 2 }] {
            change(&mut self.blocks[class], 1);
            change(&mut self.allocated_bytes[class], rounded(bytes));
            change(&mut self.requested_bytes[class], bytes);
        }
    }

    /// Each argument is the total, and the part of it that is for small blocks.
    pub(crate) fn set_held(&mut self, pages: [u64; 2], bytes: [u64; 2]) {
        for (stats, [all, small]) in [(&mut self.pages, pages), (&mut self.held_bytes, bytes)] {
            let values = [all, small, all.saturating_sub(small)];
            stats
                .iter_mut()
                .zip(values)
                .for_each(|(stat, value)| stat.set(value));
        }
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.all().for_each(|stat| stat.peak = stat.current);
    }

    pub(crate) fn reset_sums(&mut self) {
        self.all()
            .for_each(|stat| (stat.allocated, stat.freed) = (0, 0));
        (self.retries, self.failures, self.synchronizations) = (0, 0, 0);
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Stat> {
        let Self {
            blocks,
            allocated_bytes,
            requested_bytes,
            pages,
            held_bytes,
            ..
        } = self;
        [blocks, allocated_bytes, requested_bytes, pages, held_bytes]
            .into_iter()
            .flatten()
    }
}

/// One device's figures, in snugmem's own words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The device's number.
    pub device: usize,
    /// Its pool's counts, whose peaks are never reset.
    pub pool: snugmem::Stats,
    /// The most bytes live since the peaks were reset.
    pub peak_live_bytes: u64,
    /// The most bytes held since then.
    pub peak_held_bytes: u64,
    /// The time spent in the driver.
    pub driver_time: Duration,
}
