//! A resource as a storage, so that a pool can stand in front of it.

use alloc::boxed::Box;
use alloc::string::ToString;
use core::fmt;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::{Allocation, MemoryResource};
use crate::pool::Error;
use crate::storage::{
    ComputeStorage, DriverError, IoError, Progress, StorageHandle, StorageId, StorageUtilization,
    Stream, StreamFences,
};

/// Every buffer is aligned to this, so an offset that is aligned to no more is an aligned address.
pub(super) const BUFFER_ALIGNMENT: u64 = 2 << 20;
/// What CUDA promises, and the most that Vulkan can ask for between buffers or flushed ranges.
const DEVICE_UNIT: usize = 256;
const HOST_UNIT: usize = 16;

/// A [`ComputeStorage`] whose buffers come from a resource. It cannot relocate.
pub struct ResourceStorage<R: MemoryResource> {
    resource: R,
    buffers: HashMap<StorageId, (Allocation, u64), FxBuildHasher>,
    fences: Box<dyn StreamFences + Send>,
}

/// The streams of a resource that has no fences, whose callers free only finished memory.
struct AlwaysIdle;

impl StreamFences for AlwaysIdle {
    fn record(&mut self, _: Stream) -> Result<Progress, IoError> {
        Ok(Progress::Idle)
    }
}

impl<R: MemoryResource> ResourceStorage<R> {
    /// A storage over `resource`. Dropping it frees the buffers that are left.
    pub fn new(resource: R) -> Self {
        let fences = resource.fences().unwrap_or_else(|| Box::new(AlwaysIdle));
        Self {
            resource,
            buffers: HashMap::default(),
            fences,
        }
    }

    /// The resource that the buffers come from.
    pub fn resource(&self) -> &R {
        &self.resource
    }

    /// Waits until a new buffer is fit for every stream.
    fn settle(&mut self) -> Result<(), IoError> {
        if !self.resource.is_stream_ordered() {
            return Ok(());
        }
        match self.fences.record(Stream::DEFAULT)? {
            Progress::Idle => Ok(()),
            Progress::Busy(fence) => fence.wait(),
            Progress::Capturing => Err(IoError::Unsupported(
                "growing a pool from a pool during a capture",
            )),
        }
    }

    fn free(&self, (allocation, size): (Allocation, u64)) {
        // SAFETY: the buffer was made with these arguments, and has left the table. Its work has
        // finished, by the contract of `dealloc`. If the device fails, the memory is leaked.
        _ = unsafe { self.resource.deallocate(allocation, size, BUFFER_ALIGNMENT) };
    }
}

impl<R: MemoryResource> ComputeStorage for ResourceStorage<R> {
    type Resource = Allocation;

    fn alignment(&self) -> usize {
        if self.resource.is_device_accessible() {
            DEVICE_UNIT
        } else {
            HOST_UNIT
        }
    }

    fn get(&mut self, handle: &StorageHandle) -> Allocation {
        let buffer = self
            .buffers
            .get(&handle.id)
            .filter(|(_, size)| handle.fits_in(*size));
        buffer
            .expect("the range is not in a buffer of this storage")
            .0
            .advance(handle.offset())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let allocation =
            self.resource
                .allocate(size, BUFFER_ALIGNMENT)
                .map_err(|error| match error {
                    Error::Device(error) => error,
                    Error::OutOfMemory(_) => IoError::OutOfMemory { size },
                    Error::TooLarge { size, max } => IoError::TooLarge { size, max },
                    other => IoError::Driver(DriverError::new(other.to_string())),
                })?;
        self.settle()
            .inspect_err(|_| self.free((allocation, size)))?;
        let id = StorageId::new();
        self.buffers.insert(id, (allocation, size));
        Ok(StorageHandle::new(id, StorageUtilization::Full(size)))
    }

    fn dealloc(&mut self, id: StorageId) {
        if let Some(buffer) = self.buffers.remove(&id) {
            self.free(buffer);
        }
    }

    fn flush(&mut self) {}

    fn available_memory(&self) -> Option<u64> {
        self.resource.available_memory()
    }

    fn total_memory(&self) -> Option<u64> {
        self.resource.total_memory()
    }

    fn max_buffer_size(&self) -> u64 {
        self.resource.max_allocation_size()
    }

    fn is_used_outside_streams(&self) -> bool {
        self.resource.is_host_accessible() && self.resource.is_device_accessible()
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(&mut *self.fences)
    }
}

impl<R: MemoryResource> Drop for ResourceStorage<R> {
    fn drop(&mut self) {
        core::mem::take(&mut self.buffers)
            .into_values()
            .for_each(|buffer| self.free(buffer));
    }
}

impl<R: MemoryResource> fmt::Debug for ResourceStorage<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourceStorage")
            .field("buffers", &self.buffers.len())
            .finish_non_exhaustive()
    }
}
