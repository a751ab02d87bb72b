//! The settings of every device's pool.

use std::time::Duration;

use snugmem::Config;

/// A pool that spills fills its device, but the driver still needs memory to load kernels.
pub(crate) const SPILL_HEADROOM: u64 = 64 << 20;
const MOST_READY: u64 = 2 << 30;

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

    /// The host memory to pin when a device is opened. A spill that had to make its pages would
    /// keep the device idle meanwhile, but most of an allowance is seldom used.
    pub(crate) fn ready_bytes(&self) -> u64 {
        (self.spill.unwrap_or(0) / 4).min(MOST_READY)
    }

    /// All but `release_after`, for which the runtime has its own thread.
    pub(crate) fn config(&self) -> Config {
        let headroom = if self.spills() { SPILL_HEADROOM } else { 0 };
        let config = Config::new()
            .device_fences()
            .spill(self.spill.unwrap_or(0))
            .headroom(self.headroom.unwrap_or(headroom));
        let config = self.limit.into_iter().fold(config, Config::limit);
        self.page_size.into_iter().fold(config, Config::page_size)
    }
}

#[test]
fn no_more_than_two_gib_are_pinned_at_the_start() {
    let settings = Settings {
        spill: Some(16 << 30),
        ..Settings::default()
    };
    assert_eq!(settings.ready_bytes(), 2 << 30);
}
