//! Which resources give a CUDA device's memory.

use alloc::sync::Arc;

use super::{
    CudaDevice, CudaDeviceMemoryResource, CudaManagedMemoryResource, CudaPinnedMemoryResource,
};
use crate::{
    DeviceLocal, HostVisible, MemoryKind, MemoryResource, PagedPool, PooledMemoryResource,
    TrackedMemoryResource,
};

/// A resource that a [`CudaBuffer`](super::CudaBuffer) can be made from: CUDA's three, the paged
/// pool, and any pool, tracker or pointer in front of one.
///
/// # Safety
///
/// Every allocation must have a device address in the context of
/// [`cuda_device`](Self::cuda_device), and a host pointer too if `Kind` is [`HostVisible`]. The
/// resource must have fences, and must know streams by that device's names.
pub unsafe trait CudaResource: MemoryResource {
    /// Whether the host can reach the memory.
    type Kind: MemoryKind;

    /// The device that the memory is for.
    fn cuda_device(&self) -> CudaDevice;
}

macro_rules! cuda_resources {
    ($([$($generics:tt)*] $resource:ty: $kind:ty = |$this:ident| $device:expr;)*) => {$(
        // SAFETY: the memory and the fences are the device's own, or are passed on unchanged.
        unsafe impl<$($generics)*> CudaResource for $resource {
            type Kind = $kind;

            fn cuda_device(&self) -> CudaDevice {
                let $this = self;
                $device
            }
        }
    )*};
}

cuda_resources! {
    [] CudaDeviceMemoryResource: DeviceLocal = |it| it.device.clone();
    [const SLICES: bool] CudaManagedMemoryResource<SLICES>: HostVisible = |it| it.device.clone();
    [const SLICES: bool] CudaPinnedMemoryResource<SLICES>: HostVisible = |it| it.device.clone();
    [] PagedPool<CudaDevice>: DeviceLocal = |it| it.with_storage(|device| device.clone());
    [R: CudaResource] PooledMemoryResource<R>: R::Kind = |it| it.with_upstream(R::cuda_device);
    [R: CudaResource] TrackedMemoryResource<R>: R::Kind = |it| it.upstream().cuda_device();
    [R: CudaResource] &R: R::Kind = |it| R::cuda_device(it);
    [R: CudaResource] Arc<R>: R::Kind = |it| R::cuda_device(it);
}
