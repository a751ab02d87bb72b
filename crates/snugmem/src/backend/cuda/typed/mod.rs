//! A typed buffer that cudarc accepts in place of its own.

mod host;
mod users;

use alloc::sync::Arc;
use core::marker::PhantomData;
use std::sync::Mutex;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    self, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, SyncOnDrop, ValidAsZeroBits,
};

use self::users::{Access, Users};
use super::{CudaDevice, CudaResource, lock};
use crate::{Buffer, Error};

/// What the driver's own allocations are aligned to, and so what kernels and cuBLAS count on.
const ALIGNMENT: usize = 256;

/// An array of `T` in the memory of `R`, for cudarc's kernel launches, copies and libraries.
///
/// The buffer tells its resource of each stream that it is used on, so it may be dropped while
/// work is queued. Like cudarc's own slices, it makes a stream wait for the earlier work on other
/// streams that the new work conflicts with.
///
/// [Add](CudaDevice::add_stream) each stream to the device first. A copy or a library call on any
/// other stream is still right, but waits until it has finished. A captured graph does not keep
/// the buffer alive.
///
/// ```no_run
/// use snugmem::PagedPool;
/// use snugmem::cuda::{CudaBuffer, CudaDevice};
///
/// let device = CudaDevice::open(0)?;
/// let stream = device.context().new_stream()?;
/// device.add_stream(stream.clone())?;
/// let pool = PagedPool::new(device)?;
///
/// let mut buffer = CudaBuffer::<f32, _>::zeroed(&pool, &stream, 3)?;
/// stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut buffer)?;
/// assert_eq!(stream.clone_dtoh(&buffer)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct CudaBuffer<T, R: CudaResource> {
    memory: Buffer<R>,
    /// A kernel launch takes its arguments by reference, so the address needs a place of its own.
    address: CUdeviceptr,
    len: usize,
    users: Mutex<Users>,
    stream: Arc<CudaStream>,
    device: CudaDevice,
    _elements: PhantomData<T>,
}

impl<T: DeviceRepr, R: CudaResource> CudaBuffer<T, R> {
    /// Allocates `len` elements for work on `stream`, and fills them with zeros.
    ///
    /// # Errors
    ///
    /// When there is no room, the stream was not added to the device, or the driver fails.
    pub fn zeroed(resource: R, stream: &Arc<CudaStream>, len: usize) -> Result<Self, Error>
    where
        T: ValidAsZeroBits,
    {
        // SAFETY: every element is written below, before anything can read it.
        let buffer = unsafe { Self::uninit(resource, stream, len) }?;
        let bytes = buffer.memory.size() as usize;
        if let Some(start) = buffer.memory.allocation().host_ptr() {
            // SAFETY: the host is free to use a new allocation, which has this many bytes.
            unsafe { start.write_bytes(0, bytes) };
        } else if bytes > 0 {
            buffer.admit(stream, Access::Write)?;
            let driver = buffer.device.state.context.enter_untimed()?;
            // SAFETY: the range is the buffer's, and the stream is alive and of this context.
            unsafe { driver.cuMemsetD8Async(buffer.address, 0, bytes, stream.cu_stream()) }
                .check()?;
        }
        Ok(buffer)
    }

    /// As [`zeroed`](Self::zeroed), but the contents are whatever was there.
    ///
    /// # Errors
    ///
    /// As for [`zeroed`](Self::zeroed).
    ///
    /// # Safety
    ///
    /// Each element must be written before the host reads it, borrows it, or gets a copy of it.
    pub unsafe fn uninit(resource: R, stream: &Arc<CudaStream>, len: usize) -> Result<Self, Error> {
        let device = resource.cuda_device();
        let owner = device.name_of(stream)?;
        // A size that overflows becomes one that every resource refuses as too large.
        let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
        let alignment = align_of::<T>().max(ALIGNMENT) as u64;
        let users = Users::new(resource.is_stream_ordered().then_some(owner));
        let memory = Buffer::on_stream(resource, bytes, alignment, owner)?;
        let address = memory.allocation().device_address();
        Ok(Self {
            address: address.ok_or(Error::UnknownAllocation)?,
            memory,
            len,
            users: Mutex::new(users),
            stream: Arc::clone(stream),
            device,
            _elements: PhantomData,
        })
    }
}

impl<T, R: CudaResource> CudaBuffer<T, R> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The argument for a kernel that is about to be launched on `stream`, and only reads the
    /// buffer: `launch.arg(buffer.arg(&stream)?)`.
    ///
    /// # Errors
    ///
    /// When the stream was not added to the device, or cannot be made to wait.
    pub fn arg(&self, stream: &CudaStream) -> Result<&CUdeviceptr, Error> {
        self.admit(stream, Access::Read).map(|()| &self.address)
    }

    /// As [`arg`](Self::arg), for a kernel that writes the buffer.
    ///
    /// # Errors
    ///
    /// As for [`arg`](Self::arg).
    pub fn arg_mut(&mut self, stream: &CudaStream) -> Result<&CUdeviceptr, Error> {
        self.admit(stream, Access::Write).map(|()| &self.address)
    }

    /// Readies the buffer for work that is about to be queued on `stream`.
    fn admit(&self, stream: &CudaStream, access: Access) -> Result<(), Error> {
        let stream = self.device.name_of(stream)?;
        self.memory.record_use(stream)?;
        lock(&self.users).admit(&self.device, stream, access)
    }

    fn settle(&self, access: Access) -> Result<(), Error> {
        lock(&self.users).settle(&self.device, access)
    }

    /// As [`admit`](Self::admit), for cudarc's traits, which cannot fail. Work that cannot be
    /// followed is waited for on both sides. If even that fails, cudarc's next call says so.
    fn admit_or_wait<'a>(&self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        if self.admit(stream, access).is_ok() {
            return SyncOnDrop::Sync(None);
        }
        if self.settle(access).is_err() {
            let error = driver::DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE);
            stream.context().record_err::<()>(Err(error));
        }
        SyncOnDrop::sync_stream(stream)
    }
}

impl<T, R: CudaResource> DeviceSlice<T> for CudaBuffer<T, R> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T, R: CudaResource> DevicePtr<T> for CudaBuffer<T, R> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.admit_or_wait(stream, Access::Read))
    }
}

impl<T, R: CudaResource> DevicePtrMut<T> for CudaBuffer<T, R> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.admit_or_wait(stream, Access::Write))
    }
}
