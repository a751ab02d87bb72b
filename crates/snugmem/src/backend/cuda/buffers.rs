//! Plain buffers, and copies between them.

use core::{mem, ptr};
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUstream};

use super::context::Entered;
use super::error::refusal;
use super::properties::memory_info;
use super::streams::EVERY_STREAM;
use super::{CudaDevice, DeviceState, lock};
use crate::{
    ComputeStorage, DeviceSpan, IoError, ManagedMemoryBinding, StorageHandle, StorageId,
    StreamFences,
};

/// The driver aligns and sizes even its smallest buffers to this.
const ALIGNMENT: u64 = 512;

/// The stream for relocation. It is non-blocking, so copies never wait for the caller's streams.
/// It is null only after a reset of the context, until the next copy.
#[derive(Debug)]
pub(super) struct CopyStream(Mutex<CUstream>);

// SAFETY: a stream's handle may be used on any thread.
unsafe impl Send for CopyStream {}
// SAFETY: the driver allows calls on one stream from many threads at once.
unsafe impl Sync for CopyStream {}

impl CopyStream {
    /// The stream is made now, because a full device may have no room for one.
    pub fn new(driver: &Entered<'_>) -> Result<Self, IoError> {
        let stream = Self(Mutex::new(ptr::null_mut()));
        stream.handle(driver).map(|_| stream)
    }

    fn handle(&self, driver: &Entered<'_>) -> Result<CUstream, IoError> {
        let mut stream = lock(&self.0);
        if stream.is_null() {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: the pointer is to a handle that is ours alone.
            unsafe { driver.cuStreamCreate(&mut *stream, flags) }.check()?;
        }
        Ok(*stream)
    }

    /// Queues a copy.
    ///
    /// # Safety
    ///
    /// Both ends must be `size` bytes of memory that the device can reach.
    pub unsafe fn copy(
        &self,
        from: u64,
        to: u64,
        size: u64,
        driver: &Entered<'_>,
    ) -> Result<(), IoError> {
        let stream = self.handle(driver)?;
        // SAFETY: the stream is alive, and the caller promises the rest.
        unsafe { driver.cuMemcpyDtoDAsync_v2(to, from, size as usize, stream) }.check()
    }

    pub fn destroy(&self, driver: &Entered<'_>) {
        let stream = mem::take(&mut *lock(&self.0));
        if !stream.is_null() {
            // SAFETY: the stream was this value's own, and its handle has been forgotten.
            _ = unsafe { driver.cuStreamDestroy_v2(stream) };
        }
    }
}

/// What the driver charges for a buffer of `size` bytes. It packs buffers of up to half a granule
/// together, and gives whole granules to larger ones.
pub(super) fn charge(size: u64, granularity: u64) -> Option<u64> {
    let is_packed = size <= granularity / 2;
    let unit = if is_packed { ALIGNMENT } else { granularity };
    size.max(1).checked_next_multiple_of(unit)
}

impl DeviceState {
    /// A buffer that the driver will not take back stays counted as held.
    pub(super) fn free_unflushed(&self, driver: &Entered<'_>) {
        // The driver may wait for kernels, so the lock is not held meanwhile.
        let buffers = mem::take(&mut self.memory().unflushed);
        for buffer in buffers {
            // SAFETY: the buffer came from `cuMemAlloc`, and has left the table.
            if unsafe { driver.cuMemFree_v2(buffer.address()) }
                .check()
                .is_ok()
            {
                self.memory().usage.count_release(buffer.size());
            }
        }
    }
}

impl ComputeStorage for CudaDevice {
    type Resource = DeviceSpan;

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, handle: &StorageHandle) -> DeviceSpan {
        let span = self.state.memory().spans.resolve(handle);
        span.unwrap_or_else(|error| panic!("{error}"))
    }

    /// The handle covers all that the driver charges for, which may be more than `size`.
    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let max = self.max_buffer_size();
        let charged = charge(size, self.state.properties.granularity)
            .filter(|_| size <= max)
            .ok_or(IoError::TooLarge { size, max })?;
        let driver = self.state.context.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuMemAlloc_v2(&mut address, charged as usize) }.check_allocation(size)?;
        let mut memory = self.state.memory();
        memory.usage.count_allocation(charged);
        Ok(memory.spans.insert_buffer(address, charged))
    }

    fn dealloc(&mut self, id: StorageId) {
        let mut memory = self.state.memory();
        let buffer = memory.spans.remove_buffer(id);
        memory.unflushed.extend(buffer);
    }

    /// If there is a buffer to free, the driver may first wait for all running kernels.
    fn flush(&mut self) {
        if let Ok(driver) = self.state.context.enter() {
            self.state.free_unflushed(&driver);
        }
    }

    fn get_pinned(&mut self, handle: &StorageHandle, lease: ManagedMemoryBinding) -> DeviceSpan {
        self.get(handle).with_lease(lease)
    }

    fn available_memory(&self) -> Option<u64> {
        let driver = self.state.context.enter_untimed().ok()?;
        memory_info(&driver).ok().map(|info| info.free)
    }

    fn total_memory(&self) -> Option<u64> {
        Some(self.state.properties.total_memory)
    }

    fn max_buffer_size(&self) -> u64 {
        self.state.properties.total_memory
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }

    fn buffer_address(&self, buffer: &StorageHandle) -> Option<u64> {
        Some(self.state.memory().spans.resolve(buffer).ok()?.address())
    }

    fn supports_relocation(&self) -> bool {
        true
    }

    /// Waits for the whole context. That would break a graph capture, so it is refused while a
    /// stream that was added to the device is capturing.
    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        if !self.wait_for(EVERY_STREAM)? {
            return Err(refusal("cannot wait for the device during a graph capture"));
        }
        self.state.memory().usage.barriers += 1;
        Ok(())
    }

    fn relocation_copy(
        &mut self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(), IoError> {
        let driver = self.state.context.enter()?;
        let mut memory = self.state.memory();
        let (from, to) = memory.spans.resolve_copy(source, target)?;
        let stream = &self.state.copy_stream;
        // SAFETY: both ranges lie in buffers of this device, which the lock keeps in the table.
        unsafe { stream.copy(from.address(), to.address(), from.size(), &driver) }?;
        memory.usage.copied_bytes += from.size();
        Ok(())
    }

    fn relocation_complete(&mut self) -> Result<(), IoError> {
        let driver = self.state.context.enter()?;
        let stream = self.state.copy_stream.handle(&driver)?;
        // SAFETY: the stream lives as long as the context.
        unsafe { driver.cuStreamSynchronize(stream) }.check()
    }
}

#[cfg(test)]
mod tests {
    use super::charge;

    const MIB: u64 = 1 << 20;

    #[test]
    fn small_buffers_are_packed_and_large_ones_take_whole_granules() {
        assert_eq!(charge(0, 2 * MIB), Some(512));
        assert_eq!(charge(513, 2 * MIB), Some(1024));
        assert_eq!(charge(MIB, 2 * MIB), Some(MIB));
        assert_eq!(charge(MIB + 1, 2 * MIB), Some(2 * MIB));
        assert_eq!(charge(5 * MIB, 2 * MIB), Some(6 * MIB));
        assert_eq!(charge(u64::MAX, 2 * MIB), None);
    }
}
