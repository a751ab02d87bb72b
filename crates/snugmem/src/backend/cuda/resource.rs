//! Device, managed and pinned memory as memory resources.

use alloc::boxed::Box;

use super::CudaDevice;
use super::heap::Kind;
use crate::{
    Allocation, Error, HostAccessible, IoError, MemoryResource, ResourceId, Stream, StreamFences,
};

/// A GPU's own memory, straight from the driver.
///
/// Every call reaches the driver, and a free waits for the work that uses the memory, so put a pool
/// over it. Resources of one kind are equal if they were made from clones of one
/// [`CudaDevice`].
///
/// ```no_run
/// use snugmem::Buffer;
/// use snugmem::cuda::{CudaDevice, CudaDeviceMemoryResource};
///
/// let memory = CudaDeviceMemoryResource::new(&CudaDevice::open(0)?);
/// let buffer = Buffer::new(&memory, 1 << 20, 256)?;
/// # Ok::<(), snugmem::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CudaDeviceMemoryResource {
    pub(super) device: CudaDevice,
}

impl CudaDeviceMemoryResource {
    /// The memory of `device`.
    pub fn new(device: &CudaDevice) -> Self {
        let device = device.clone();
        Self { device }
    }
}

/// Memory that the driver moves between the host and the GPU as each touches it.
///
/// It gives out no more than the card has free, since going past that can hang the GPU. In all
/// else it is like [`CudaDeviceMemoryResource`]. For `SLICES`, see
/// [`CudaPinnedMemoryResource::allow_slices`].
#[derive(Clone, Debug)]
pub struct CudaManagedMemoryResource<const SLICES: bool = false> {
    pub(super) device: CudaDevice,
}

impl CudaManagedMemoryResource {
    /// The managed memory of `device`.
    ///
    /// # Errors
    ///
    /// [`IoError::Unsupported`] where the host would crash by touching managed memory while any
    /// kernel runs, as on Windows and on GPUs before Pascal.
    pub fn new(device: &CudaDevice) -> Result<Self, IoError> {
        if !device.state.properties.has_concurrent_managed_access {
            return Err(IoError::Unsupported("concurrent access to managed memory"));
        }
        let device = device.clone();
        Ok(Self { device })
    }

    /// Makes the resource [`HostAccessible`], so that its memory can be borrowed as slices.
    ///
    /// # Safety
    ///
    /// As for [`CudaPinnedMemoryResource::allow_slices`].
    pub unsafe fn allow_slices(self) -> CudaManagedMemoryResource<true> {
        let device = self.device;
        CudaManagedMemoryResource { device }
    }
}

/// Page-locked host memory, which the GPU reads and writes without the host's help.
///
/// It gives out no more than the host has left, on Linux. In all else it is like
/// [`CudaDeviceMemoryResource`]. For `SLICES`, see [`allow_slices`](Self::allow_slices).
#[derive(Clone, Debug)]
pub struct CudaPinnedMemoryResource<const SLICES: bool = false> {
    pub(super) device: CudaDevice,
}

impl CudaPinnedMemoryResource {
    /// Pinned memory for the streams of `device`.
    ///
    /// # Errors
    ///
    /// [`IoError::Unsupported`] when the GPU cannot reach host memory at the host's addresses.
    pub fn new(device: &CudaDevice) -> Result<Self, IoError> {
        if !device.state.properties.has_unified_addressing {
            return Err(IoError::Unsupported("unified addressing"));
        }
        let device = device.clone();
        Ok(Self { device })
    }

    /// Makes the resource [`HostAccessible`], so that its memory can be borrowed as slices.
    ///
    /// cudarc's safe copies take any slice, and count on the driver being done with it when they
    /// return. That holds for ordinary memory, but a copy of this memory is only queued.
    ///
    /// # Safety
    ///
    /// A slice of this memory that is given to a copy must be treated as borrowed until that copy
    /// has finished.
    pub unsafe fn allow_slices(self) -> CudaPinnedMemoryResource<true> {
        let device = self.device;
        CudaPinnedMemoryResource { device }
    }
}

/// The body of `impl MemoryResource` for one kind of memory.
macro_rules! serve {
    ($kind:expr) => {
        const IS_HOST_ACCESSIBLE: bool = !matches!($kind, Kind::Device);
        const IS_DEVICE_ACCESSIBLE: bool = true;

        fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error> {
            self.allocate_on(bytes, alignment, Stream::DEFAULT)
        }

        fn allocate_on(&self, bytes: u64, align: u64, stream: Stream) -> Result<Allocation, Error> {
            self.device.allocate_in($kind, bytes, align, stream)
        }

        fn record_use(&self, allocation: Allocation, stream: Stream) -> Result<(), Error> {
            self.device.record_use_in($kind, allocation, stream)
        }

        unsafe fn deallocate(
            &self,
            allocation: Allocation,
            bytes: u64,
            _alignment: u64,
        ) -> Result<(), Error> {
            self.device.deallocate_in($kind, allocation, bytes)
        }

        fn id(&self) -> ResourceId {
            self.device.state.heaps.id($kind)
        }

        fn fences(&self) -> Option<Box<dyn StreamFences + Send>> {
            Some(Box::new(self.device.clone()))
        }

        fn available_memory(&self) -> Option<u64> {
            self.device.state.available($kind)
        }

        fn total_memory(&self) -> Option<u64> {
            Some(self.device.state.total($kind)).filter(|&bytes| bytes < u64::MAX)
        }

        fn max_allocation_size(&self) -> u64 {
            self.device.state.max_size($kind)
        }
    };
}

// SAFETY: each allocation lies, aligned, in a piece of its own from the driver. The piece lives
// until it is deallocated or the device closes, and every equal resource keeps the device open.
unsafe impl MemoryResource for CudaDeviceMemoryResource {
    serve!(Kind::Device);
}

// SAFETY: as above. The constructor saw that the host may touch the memory at any time.
unsafe impl<const SLICES: bool> MemoryResource for CudaManagedMemoryResource<SLICES> {
    serve!(Kind::Managed);
}

// SAFETY: as above. The constructor saw that one address serves the host and the GPU.
unsafe impl<const SLICES: bool> MemoryResource for CudaPinnedMemoryResource<SLICES> {
    serve!(Kind::Pinned);
}

// SAFETY: every allocation has a host pointer, and `allow_slices` rules out unseen copies.
unsafe impl HostAccessible for CudaManagedMemoryResource<true> {}
// SAFETY: as above.
unsafe impl HostAccessible for CudaPinnedMemoryResource<true> {}
