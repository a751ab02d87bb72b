//! How large a new page is.
//!
//! A driver call costs the same for any page, and each hole wastes about one. So pages are as
//! large as the waste allows, which is more as the job grows. Older pages keep their size.

use crate::pool::Error;

/// The pages of small blocks.
const SMALL_PAGE: u64 = 2 << 20;
/// The pages of the other blocks are no larger than the job over this.
const PAGES_IN_JOB: u64 = 208;
/// Unfinished work rules places out, which leaves more holes.
const PAGES_IN_BUSY_JOB: u64 = 336;
/// A busy job that passes its peak by this fraction of it, and by this much, has more holes still.
/// Its pages are halved until it has doubled. The device is behind, so more calls cost it little.
pub(super) const MUCH_WASTE: u64 = 50;
pub(super) const LEAST_WASTE: u64 = 32 << 20;
/// Each busy stream has holes of its own, which no other can fill.
const PAGES_WITH_MANY_LANES: u64 = 1024;
const MANY_LANES: u64 = 4;
/// Nor are they larger than all the memory that the pool could have over this, since near its limit waste
/// costs more than driver calls do.
const PAGES_IN_CAPACITY: u64 = 512;
/// Growing from nothing by the first rule would take thousands of pages. A job's first blocks
/// hint at its size, so its pages start at this fraction of the largest of them.
const PAGES_IN_FIRST_BLOCK: u64 = 8;
/// The first blocks are those that come while the pool holds less than this.
pub(super) const FIRST_BYTES: u64 = 256 << 20;
const FIRST_PAGES: [u64; 2] = [4 << 20, 16 << 20];

/// What the size depends on.
#[derive(Debug)]
pub(in crate::pool::paged) struct Job {
    pub held: u64,
    pub peak_held: u64,
    /// The most that has been live, or is about to be.
    pub peak_live: u64,
    /// What the pool holds, or is about to.
    pub bytes: u64,
    /// The most that it could hold, once that has begun to matter.
    pub capacity: u64,
    /// Whether work on freed memory is unfinished.
    pub is_busy: bool,
    /// On how many streams.
    pub busy_lanes: u64,
}

/// The rule for one tier.
#[derive(Debug)]
pub(super) struct Sizing {
    /// Every page is a multiple of this power of two.
    pub(super) granule: u64,
    fixed: Option<u64>,
    largest_first_block: u64,
    /// The live peak at the last wasteful growth.
    wasteful_peak: u64,
}

impl Sizing {
    pub(super) fn for_small_blocks(granularity: u64) -> Self {
        let granule = SMALL_PAGE.max(granularity);
        Self {
            granule,
            fixed: Some(granule),
            largest_first_block: 0,
            wasteful_peak: 0,
        }
    }

    pub(super) fn for_large_blocks(
        granularity: u64,
        page_size: Option<u64>,
        limit: u64,
    ) -> Result<Self, Error> {
        let mut sizing = Self::for_small_blocks(granularity);
        sizing.fixed = page_size;
        if let Some(size) = page_size {
            let is_valid = size % granularity == 0 && (1..=limit.min(1 << 40)).contains(&size);
            let reason =
                "it must be a multiple of the device's granularity, within the limit and 1 TiB";
            Error::check_setting(is_valid, "page_size", reason)?;
            sizing.granule = sizing.granule.min(1 << size.trailing_zeros());
        }
        Ok(sizing)
    }

    /// Notes a block that needs pages, while the pool holds `held` bytes.
    pub(super) fn observe(&mut self, block: u64, held: u64) {
        if held < FIRST_BYTES {
            self.largest_first_block = self.largest_first_block.max(block);
        }
    }

    /// Notes that the pool has grown to hold `waste` bytes more than the `peak` that has been live.
    pub(super) fn note_waste(&mut self, waste: u64, peak: u64) {
        if waste > LEAST_WASTE.max(peak / MUCH_WASTE) {
            self.wasteful_peak = peak;
        }
    }

    /// Notes that another job begins, which may be of any size.
    pub(super) fn restart(&mut self) {
        (self.largest_first_block, self.wasteful_peak) = (0, 0);
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    /// The size of a whole page, and of one deep inside a large block, where holes seldom end.
    pub(super) fn page_sizes(&self, job: &Job) -> [u64; 2] {
        if let Some(size) = self.fixed {
            return [size; 2];
        }
        let [least, most] = FIRST_PAGES;
        let first = (self.largest_first_block / PAGES_IN_FIRST_BLOCK).clamp(least, most);
        let pages = if job.is_busy {
            PAGES_IN_BUSY_JOB
        } else {
            PAGES_IN_JOB
        };
        let size = match job.busy_lanes {
            ..MANY_LANES => first.max(job.bytes / pages),
            _ => job.bytes / PAGES_WITH_MANY_LANES,
        };
        let size = size >> u32::from(job.is_busy && job.bytes / 2 < self.wasteful_peak);
        let size = size.min(job.capacity / PAGES_IN_CAPACITY);
        let size = 1 << size.max(self.granule).ilog2();
        [size, size << u32::from(size <= most && !job.is_busy)]
    }
}
