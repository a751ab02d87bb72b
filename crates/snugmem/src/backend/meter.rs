//! What a device has given out, counted apart from any pool.

use core::time::Duration;

/// A device's own count of its memory and its driver's work, since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceUsage {
    /// Bytes in the pages and buffers that exist now, host pages aside.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// Bytes in the host pages that exist now.
    pub host_bytes: u64,
    /// The most that `host_bytes` has been.
    pub peak_host_bytes: u64,
    /// Pages and buffers made.
    pub allocations: u64,
    /// Pages and buffers given back.
    pub releases: u64,
    /// Pages mapped.
    pub maps: u64,
    /// Pages unmapped.
    pub unmaps: u64,
    /// Relocation barriers.
    pub barriers: u64,
    /// Bytes copied by relocation.
    pub copied_bytes: u64,
    /// Time in the driver's memory calls, fences and copies, without waits for the caller's work.
    pub driver_time: Duration,
}

impl DeviceUsage {
    /// Counts a new page or buffer.
    pub fn count_allocation(&mut self, bytes: u64) {
        self.allocations += 1;
        self.held_bytes += bytes;
        self.peak_held_bytes = self.peak_held_bytes.max(self.held_bytes);
    }

    /// Counts a page or buffer that went back.
    pub fn count_release(&mut self, bytes: u64) {
        self.releases += 1;
        self.held_bytes -= bytes;
    }
}

#[allow(
    dead_code,
    reason = "its users depend on the features and the platform"
)]
impl DeviceUsage {
    pub(super) fn count_page(&mut self, bytes: u64, is_on_host: bool) {
        if is_on_host {
            self.host_bytes += bytes;
            self.peak_host_bytes = self.peak_host_bytes.max(self.host_bytes);
        } else {
            self.count_allocation(bytes);
        }
    }

    pub(super) fn count_page_release(&mut self, bytes: u64, is_on_host: bool) {
        if is_on_host {
            self.host_bytes -= bytes;
        } else {
            self.count_release(bytes);
        }
    }
}
