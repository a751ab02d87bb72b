//! The handle to any resource, and the resources that come straight from a driver.

use std::sync::Arc;

use snugmem::cuda::{
    CudaDeviceMemoryResource, CudaManagedMemoryResource, CudaPinnedMemoryResource,
};
#[cfg(target_os = "macos")]
use snugmem::metal::MetalMemoryResource;
use snugmem::vulkan::VulkanMemoryResource;
use snugmem::{
    AnyMemoryResource, CpuMemoryResource, DeviceLocal, HostVisible, MemoryResource,
    TrackedMemoryResource,
};

use crate::arguments::{answer, borrow, create, destroy};
use crate::device::{Device, Driver};
use crate::pool::PoolControl;
use crate::status::{Failure, Outcome, Status};
use crate::streams::{StreamTable, Subscription};

/// A source of memory that never moves.
#[derive(Clone, Debug)]
pub struct Resource(pub(crate) Arc<Layer>);

/// One resource in a stack of them. The fields are in the order in which they must be dropped.
#[derive(Debug)]
pub(crate) struct Layer {
    pub memory: AnyMemoryResource,
    pub role: Role,
    _subscription: Option<Subscription>,
    pub streams: Option<Arc<StreamTable>>,
    /// Keeps the pools below subscribed.
    _upstream: Option<Resource>,
}

/// What a resource offers beyond allocation.
#[derive(Debug)]
pub(crate) enum Role {
    Plain,
    Pool(Box<dyn PoolControl>),
    Tracker(Arc<TrackedMemoryResource<AnyMemoryResource>>),
}

impl Resource {
    pub(crate) fn new(
        memory: impl MemoryResource + 'static,
        role: Role,
        streams: Option<Arc<StreamTable>>,
        upstream: Option<Self>,
    ) -> Self {
        let memory = AnyMemoryResource::new(memory);
        let table = streams.as_ref().filter(|_| matches!(role, Role::Pool(_)));
        Self(Arc::new(Layer {
            _subscription: table.map(|it| it.subscribe(memory.clone())),
            memory,
            role,
            streams,
            _upstream: upstream,
        }))
    }

    pub(crate) fn plain(memory: impl MemoryResource + 'static, device: Option<&Device>) -> Self {
        let streams = device.and_then(|it| it.streams.clone());
        Self::new(memory, Role::Plain, streams, None)
    }

    /// A resource in front of this one.
    pub(crate) fn under(&self, memory: impl MemoryResource + 'static, role: Role) -> Self {
        Self::new(memory, role, self.0.streams.clone(), Some(self.clone()))
    }
}

/// The kinds of memory that a driver gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Memory {
    /// The device's own, which the host cannot reach. On CUDA, Vulkan and Metal.
    DeviceLocal = 1,
    /// Memory that stays mapped for the host. On Vulkan and Metal.
    HostVisible = 2,
    /// Unified memory. On CUDA.
    Managed = 3,
    /// Page-locked host memory. On CUDA.
    Pinned = 4,
}

impl Memory {
    pub(crate) fn from_c(value: u32) -> Outcome<Self> {
        let all = [
            Self::DeviceLocal,
            Self::HostVisible,
            Self::Managed,
            Self::Pinned,
        ];
        let found = all.into_iter().find(|&it| it as u32 == value);
        found.ok_or_else(|| Failure::bad_argument(format!("{value} is not a snugmem_memory")))
    }

    fn of(self, device: &Device) -> Outcome<Resource> {
        let on = Some(device);
        Ok(match (&device.driver, self) {
            (Driver::Cuda(cuda), Self::DeviceLocal) => {
                Resource::plain(CudaDeviceMemoryResource::new(cuda), on)
            }
            (Driver::Cuda(cuda), Self::Managed) => {
                Resource::plain(CudaManagedMemoryResource::new(cuda)?, on)
            }
            (Driver::Cuda(cuda), Self::Pinned) => {
                Resource::plain(CudaPinnedMemoryResource::new(cuda)?, on)
            }
            (Driver::Vulkan(vulkan), Self::DeviceLocal) => {
                Resource::plain(VulkanMemoryResource::<DeviceLocal>::new(vulkan)?, on)
            }
            (Driver::Vulkan(vulkan), Self::HostVisible) => {
                Resource::plain(VulkanMemoryResource::<HostVisible>::new(vulkan)?, on)
            }
            #[cfg(target_os = "macos")]
            (Driver::Metal(metal), Self::DeviceLocal) => {
                Resource::plain(MetalMemoryResource::<DeviceLocal>::new(metal), on)
            }
            #[cfg(target_os = "macos")]
            (Driver::Metal(metal), Self::HostVisible) => {
                Resource::plain(MetalMemoryResource::<HostVisible>::new(metal), on)
            }
            _ => return Err(self.unsupported()),
        })
    }

    pub(crate) fn unsupported(self) -> Failure {
        let message = format!("the device has no resource for {self:?} memory");
        Failure::new(Status::Unsupported, message)
    }
}

/// Makes a resource of aligned host memory. It keeps no records, so it cannot catch a wrong free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_resource_cpu(resource: *mut *mut Resource) -> Status {
    let make = || Ok(Resource::plain(CpuMemoryResource::new(), None));
    // SAFETY: the crate's contract.
    unsafe { create(resource, make) }
}

/// Makes a resource that goes to the driver for each allocation. `memory` is a `snugmem_memory`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_resource_device(
    device: *const Device,
    memory: u32,
    resource: *mut *mut Resource,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        create(resource, || {
            Memory::from_c(memory)?.of(borrow(device, "device")?)
        })
    }
}

/// Destroys the handle, unless it is null.
///
/// The resource ends once nothing is in front of it, and its allocations are then invalid. A pool
/// that ends waits for the work that still uses its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_resource_destroy(resource: *mut Resource) {
    // SAFETY: the crate's contract.
    unsafe { destroy(resource) }
}

/// Tells whether each of the two may free what the other allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_is_equal(
    first: *const Resource,
    second: *const Resource,
    is_equal: *mut bool,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        answer(is_equal, false, || {
            let (first, second) = (borrow(first, "first")?, borrow(second, "second")?);
            Ok(first.0.memory.is_equal(&second.0.memory))
        })
    }
}

/// Tells whether the host can reach all the resource's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_is_host_accessible(
    resource: *const Resource,
    is_accessible: *mut bool,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        answer(is_accessible, false, || {
            Ok(borrow(resource, "resource")?.0.memory.is_host_accessible())
        })
    }
}

/// Tells whether a device can reach all the resource's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_is_device_accessible(
    resource: *const Resource,
    is_accessible: *mut bool,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        answer(is_accessible, false, || {
            Ok(borrow(resource, "resource")?
                .0
                .memory
                .is_device_accessible())
        })
    }
}
