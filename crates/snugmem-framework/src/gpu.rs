//! What the allocator needs of a device, beyond what a pool does.

use std::ptr;
use std::time::Duration;

use snugmem::cuda::CudaDevice;
use snugmem::{IoError, Progress, StreamFences, VirtualMemory};

/// A device whose streams a framework names by the driver's own handles.
pub trait Gpu: VirtualMemory + Clone + Sync + 'static {
    /// Records a fence on the stream that has this handle.
    ///
    /// # Errors
    ///
    /// When the driver refuses.
    ///
    /// # Safety
    ///
    /// The handle must name a live stream of this device, as seen from this thread.
    unsafe fn record_raw(&mut self, handle: u64) -> Result<Progress, IoError>;

    /// The time spent in the driver so far.
    fn driver_time(&self) -> Duration;
}

impl Gpu for CudaDevice {
    unsafe fn record_raw(&mut self, handle: u64) -> Result<Progress, IoError> {
        // SAFETY: the caller promises a live stream, and the device forgets it again at once.
        let stream =
            unsafe { self.add_raw_stream(ptr::with_exposed_provenance_mut(handle as usize)) };
        let progress = self.record(stream);
        self.remove_stream(stream);
        progress
    }

    fn driver_time(&self) -> Duration {
        self.usage().driver_time
    }
}
