//! Host memory from the global allocator.

use core::alloc::Layout;
use core::ptr::NonNull;

use crate::api::resource::check_request;
use crate::{Allocation, Error, HostAccessible, IoError, MemoryResource, ResourceId};

/// Aligned host memory from the global allocator. All instances are equal.
///
/// It keeps no records. Put a [`TrackedMemoryResource`](crate::TrackedMemoryResource) in front
/// to catch a wrong free.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CpuMemoryResource;

impl CpuMemoryResource {
    /// The resource.
    pub const fn new() -> Self {
        Self
    }
}

fn layout(bytes: u64, alignment: u64) -> Result<Layout, Error> {
    let size = usize::try_from(check_request(bytes, alignment)?).ok();
    let align = usize::try_from(alignment).map_err(|_| Error::BadAlignment { align: alignment })?;
    let layout = size.and_then(|size| Layout::from_size_align(size, align).ok());
    layout.ok_or(Error::TooLarge {
        size: bytes,
        max: isize::MAX as u64,
    })
}

// SAFETY: the global allocator makes these promises, and any instance can free to it.
unsafe impl MemoryResource for CpuMemoryResource {
    const IS_HOST_ACCESSIBLE: bool = true;
    const IS_DEVICE_ACCESSIBLE: bool = false;

    fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error> {
        // SAFETY: the layout has at least one byte.
        let start = unsafe { alloc::alloc::alloc(layout(bytes, alignment)?) };
        let start = NonNull::new(start).ok_or(IoError::OutOfMemory { size: bytes })?;
        Ok(Allocation::on_host(start))
    }

    unsafe fn deallocate(
        &self,
        allocation: Allocation,
        bytes: u64,
        alignment: u64,
    ) -> Result<(), Error> {
        let start = allocation.host_ptr().ok_or(Error::UnknownAllocation)?;
        // SAFETY: the caller promises that this was allocated above, with these arguments.
        unsafe { alloc::alloc::dealloc(start.as_ptr(), layout(bytes, alignment)?) };
        Ok(())
    }

    fn id(&self) -> ResourceId {
        ResourceId::of::<Self>(0)
    }
}

// SAFETY: every allocation is an aligned host pointer.
unsafe impl HostAccessible for CpuMemoryResource {}
