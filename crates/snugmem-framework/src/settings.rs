//! The settings of every device's pool.

use std::time::Duration;

use snugmem::{Config, VirtualMemory};

/// A framework runs far ahead of its GPU, which costs a few pages more than a replay does.
const LARGE_PAGE: u64 = 16 << 20;
const PAGES_IN_DEVICE: u64 = 512;
/// A pool that spills fills its device, but the driver still needs memory to load kernels.
pub(crate) const SPILL_HEADROOM: u64 = 64 << 20;

/// The settings that have the same names in [`Config`]. `None` stands for the default.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "`Config` describes them")]
pub struct Settings {
    pub limit: Option<u64>,
    pub page_size: Option<u64>,
    pub spill: Option<u64>,
    pub headroom: Option<u64>,
    pub release_after: Option<Duration>,
}

impl Settings {
    pub(crate) fn spills(&self) -> bool {
        self.spill.is_some_and(|bytes| bytes > 0)
    }

    /// All but `release_after`: only the allocator knows when a sweep may touch a stream.
    pub(crate) fn config(&self, gpu: &impl VirtualMemory) -> Config {
        let limit = self.limit.unwrap_or(u64::MAX);
        let usable = limit.min(gpu.total_memory().unwrap_or(u64::MAX));
        let granules = (usable / PAGES_IN_DEVICE).min(LARGE_PAGE) / gpu.granularity();
        let page_size = granules.max(1) * gpu.granularity();
        let headroom = if self.spills() { SPILL_HEADROOM } else { 0 };
        Config::new()
            .limit(limit)
            .page_size(self.page_size.unwrap_or(page_size))
            .spill(self.spill.unwrap_or(0))
            .headroom(self.headroom.unwrap_or(headroom))
    }
}
