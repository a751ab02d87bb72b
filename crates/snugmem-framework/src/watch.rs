//! Watching the allocator: its statistics, and observers of its events.

use crate::allocator::Device;
use crate::{Allocator, DeviceStats, Error, Gpu, Observer, Summary, books};

impl<G: Gpu> Allocator<G> {
    /// A device's statistics, which are zero until it is used.
    ///
    /// # Errors
    ///
    /// When there is no such device.
    pub fn stats(&self, device: usize) -> Result<DeviceStats, Error> {
        Ok(self.books().account(device)?.stats)
    }

    /// Starts a device's peaks again from the present.
    ///
    /// # Errors
    ///
    /// When there is no such device.
    pub fn reset_peaks(&self, device: usize) -> Result<(), Error> {
        self.books()
            .account(device)
            .map(|account| account.stats.reset_peaks())
    }

    /// Starts a device's sums again from zero.
    ///
    /// # Errors
    ///
    /// When there is no such device.
    pub fn reset_sums(&self, device: usize) -> Result<(), Error> {
        self.books()
            .account(device)
            .map(|account| account.stats.reset_sums())
    }

    /// The figures of each device that has been used.
    pub fn summaries(&self) -> Vec<Summary> {
        let summary = |device: &Device<G>| {
            let mut pool = device.pool.stats();
            if pool.pending_bytes > 0 {
                device.pool.poll();
                pool = device.pool.stats();
            }
            let stats = self.books().accounts[device.number].stats;
            Summary {
                device: device.number,
                pool,
                peak_live_bytes: stats.requested_bytes[0].peak,
                peak_held_bytes: stats.held_bytes[0].peak,
                driver_time: device.gpu.driver_time(),
            }
        };
        self.opened().map(summary).collect()
    }

    /// Tells `observer` of every allocation, use and free from now on.
    pub fn observe(&self, observer: Observer) {
        self.books().observers.push(observer);
    }

    /// Sets or removes the one observer that also hears which addresses are backed.
    pub fn set_history(&self, history: Option<Observer>) {
        let mut books = self.books();
        for device in self.opened() {
            books.accounts[device.number].backed = books::addresses(&device.pool.extents());
        }
        books.history = history;
    }
}
