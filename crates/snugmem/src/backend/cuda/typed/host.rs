//! The host's side of a buffer in pinned or managed memory.

use alloc::vec::Vec;
use core::ptr::{self, NonNull};

use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use super::CudaBuffer;
use super::users::Access;
use crate::cuda::CudaResource;
use crate::cuda::error::refusal;
use crate::{Error, HostAccessible, HostVisible};

/// Each of these first waits for the streams whose work it conflicts with. Host access to device
/// memory does not compile:
///
/// ```compile_fail,E0599
/// use snugmem::cuda::{CudaBuffer, CudaDeviceMemoryResource};
///
/// fn read(buffer: &CudaBuffer<u8, CudaDeviceMemoryResource>) {
///     buffer.to_vec();
/// }
/// ```
impl<T, R: CudaResource<Kind = HostVisible>> CudaBuffer<T, R> {
    /// Overwrites the buffer.
    ///
    /// # Errors
    ///
    /// When `elements` is not as long as the buffer, or the wait fails.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<(), Error>
    where
        T: Copy,
    {
        if elements.len() != self.len {
            return Err(refusal("the slice and the buffer differ in length").into());
        }
        self.settle(Access::Write)?;
        // SAFETY: the lengths match, no work uses the buffer, and `&mut self` rules out overlap.
        unsafe { ptr::copy_nonoverlapping(elements.as_ptr(), self.elements().cast(), self.len) };
        Ok(())
    }

    /// A copy of the elements.
    ///
    /// # Errors
    ///
    /// When the wait fails.
    pub fn to_vec(&self) -> Result<Vec<T>, Error>
    where
        T: Copy,
    {
        self.settle(Access::Read)?;
        // SAFETY: no work writes the buffer, and `&self` keeps it so.
        Ok(unsafe { &*self.elements() }.to_vec())
    }

    /// Borrows the elements. It needs a resource that
    /// [allows slices](crate::cuda::CudaPinnedMemoryResource::allow_slices).
    ///
    /// # Errors
    ///
    /// When the wait fails.
    pub fn as_slice(&self) -> Result<&[T], Error>
    where
        R: HostAccessible,
    {
        self.settle(Access::Read)?;
        // SAFETY: as in `to_vec`.
        Ok(unsafe { &*self.elements() })
    }

    /// As [`as_slice`](Self::as_slice), to change them.
    ///
    /// # Errors
    ///
    /// When the wait fails.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], Error>
    where
        R: HostAccessible,
    {
        self.settle(Access::Write)?;
        // SAFETY: no work uses the buffer, and `&mut self` keeps it so.
        Ok(unsafe { &mut *self.elements() })
    }

    /// The elements, which are aligned and, by the constructors' terms, written before any read.
    fn elements(&self) -> *mut [T] {
        let start = self.memory.allocation().host_ptr();
        let start: NonNull<T> = start.expect("host-visible memory has a pointer").cast();
        ptr::slice_from_raw_parts_mut(start.as_ptr(), self.len)
    }
}

impl<T, R: CudaResource<Kind = HostVisible>> HostSlice<T> for CudaBuffer<T, R> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let guard = self.admit_or_wait(stream, Access::Read);
        // SAFETY: the caller uses the slice only in work on `stream`, which has been admitted.
        (unsafe { &*self.elements() }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let guard = self.admit_or_wait(stream, Access::Write);
        // SAFETY: as above.
        (unsafe { &mut *self.elements() }, guard)
    }
}
