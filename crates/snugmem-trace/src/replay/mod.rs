//! Runs a trace on a pool and a device.
//!
//! `player` holds the event loop. It drives a pool through the trait in `pool`, and a device
//! through the trait in `rig`, which has one module for each device.

#[cfg(feature = "cuda")]
mod cuda;
mod device;
#[cfg(any(target_os = "linux", feature = "vulkan", feature = "wgpu"))]
mod emulated;
mod error;
#[cfg(target_os = "linux")]
mod host;
mod player;
mod pool;
mod report;
mod rig;
mod sim;
#[cfg(test)]
mod tests;
#[cfg(feature = "vulkan")]
mod vulkan;
#[cfg(feature = "wgpu")]
mod wgpu;

use snugmem::{ChunkedManager, Config, DeviceSpan, PagedPool, VirtualMemory};

use crate::{Progress, Trace};
pub use device::{Device, DeviceInfo};
pub use error::ReplayError;
use error::{Cause, Failure};
pub use pool::PoolKind;
pub use report::Report;
use rig::{Fault, Rig};

/// The settings of a replay. It starts as the paged pool on a simulated device of any size.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Replay {
    progress: Progress,
    device: Device,
    pool: Option<PoolKind>,
    limit: Option<u64>,
    page_size: Option<u64>,
    spill: u64,
    headroom: u64,
    verify: bool,
    keeps_blocks_in_place: bool,
}

impl Replay {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the device.
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Chooses the pool. By default it is paged where the device can page, and else chunked.
    pub fn pool(mut self, pool: PoolKind) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Sets the capacity of the simulated device, or the pool's limit on any other.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Sets the pool's [`page_size`](Config::page_size).
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = Some(bytes);
        self
    }

    /// Sets the pool's [`spill`](Config::spill) allowance.
    pub fn spill(mut self, bytes: u64) -> Self {
        self.spill = bytes;
        self
    }

    /// Sets the pool's [`headroom`](Config::headroom).
    pub fn headroom(mut self, bytes: u64) -> Self {
        self.headroom = bytes;
        self
    }

    /// Whether the chunked pool may move blocks, as it does by default.
    pub fn relocation(mut self, is_automatic: bool) -> Self {
        self.keeps_blocks_in_place = !is_automatic;
        self
    }

    /// Whether to check that every block keeps its contents until its last use.
    pub fn verify(mut self, verify: bool) -> Self {
        self.verify = verify;
        self
    }

    /// Reports how far the replay has come.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    /// Replays `trace` on a fresh pool, and gives all its memory back.
    ///
    /// # Errors
    ///
    /// When the device is missing or fails, memory runs out, or verification fails.
    pub fn run(&self, trace: &Trace) -> Result<Report, ReplayError> {
        self.run_on_device(trace)
            .map_err(|failure| ReplayError::new(trace, failure))
    }

    fn run_on_device(&self, trace: &Trace) -> Result<Report, Failure> {
        if self.pool_kind() == PoolKind::Paged && !self.device.can_page() {
            return Err(Cause::CannotPage(self.device).into());
        }
        match self.device {
            Device::Sim => self.run_on(sim::SimRig::new(self.limit), trace),
            #[cfg(target_os = "linux")]
            Device::Host => self.run_on(host::rig()?, trace),
            #[cfg(feature = "cuda")]
            Device::Cuda => self.run_on(cuda::CudaRig::open()?, trace),
            #[cfg(feature = "vulkan")]
            Device::Vulkan => self.run_chunked(vulkan::rig(self.verify)?, self.config(), trace),
            #[cfg(feature = "wgpu")]
            Device::Wgpu => {
                // This is how a `WgpuPool` is set up by default.
                let config = self.config().buffer_per_block(true);
                self.run_chunked(wgpu::rig()?, config, trace)
            }
        }
    }

    fn run_on<R>(&self, rig: R, trace: &Trace) -> Result<Report, Failure>
    where
        R: Rig<Storage: VirtualMemory<Resource = DeviceSpan> + 'static>,
    {
        match self.pool_kind() {
            PoolKind::Paged => {
                let pool = PagedPool::with_config(rig.storage(), self.config())?;
                player::play(self, trace, rig, pool)
            }
            PoolKind::Chunked => self.run_chunked(rig, self.config(), trace),
        }
    }

    fn run_chunked(&self, rig: impl Rig, config: Config, trace: &Trace) -> Result<Report, Failure> {
        let pool = ChunkedManager::with_config(rig.storage(), config)?;
        player::play(self, trace, rig, pool)
    }

    fn pool_kind(&self) -> PoolKind {
        self.pool.unwrap_or(if self.device.can_page() {
            PoolKind::Paged
        } else {
            PoolKind::Chunked
        })
    }

    fn config(&self) -> Config {
        let config = Config::new()
            .relocation(!self.keeps_blocks_in_place)
            .spill(self.spill)
            .headroom(self.headroom);
        let config = self.page_size.into_iter().fold(config, Config::page_size);
        match self.limit {
            Some(bytes) if self.device != Device::Sim => config.limit(bytes),
            _ => config,
        }
    }
}
