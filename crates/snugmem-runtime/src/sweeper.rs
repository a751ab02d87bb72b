//! The threads that give back memory which has stood idle.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::{Gpu, Runtime, lock};

/// Sweeps `gpu` once in each period in which that `is_wanted`.
pub(crate) fn start(gpu: &Arc<Gpu>, period: Duration, is_wanted: fn() -> bool) {
    let weak = Arc::downgrade(gpu);
    let sweep = move || {
        while weak.upgrade().is_some_and(|gpu| gpu.sweep(is_wanted)) {
            thread::sleep(period);
        }
    };
    // A process that can have no more threads only keeps its idle memory.
    _ = thread::Builder::new()
        .name("snugmem-sweep".into())
        .spawn(sweep);
}

impl Runtime {
    /// Sweeps an open GPU in each period in which that `is_wanted`, unless the settings have a
    /// period of their own.
    pub fn sweep_by_default(&self, device: usize, period: Duration, is_wanted: fn() -> bool) {
        let gpu = self.gpus[device].get();
        if let Some(gpu) = gpu.filter(|gpu| gpu.settings.release_after.is_none()) {
            start(gpu, period, is_wanted);
        }
    }

    /// Waits for the sweeps under way, and allows no more. The driver must not be called while the
    /// exit tears it down.
    pub fn stop_sweeping(&self) {
        self.opened().for_each(|gpu| *lock(&gpu.may_sweep) = false);
    }
}

impl Gpu {
    /// Gives back the pages that have stood idle since the last sweep. Says whether to go on.
    fn sweep(&self, is_wanted: fn() -> bool) -> bool {
        let may_sweep = lock(&self.may_sweep);
        if *may_sweep && is_wanted() {
            self.lock().pool.poll_fences();
            // A page that the driver will not take back is offered again next time.
            _ = self.state.sweep();
            self.follow_pages(&mut self.lock());
        }
        *may_sweep
    }
}
