//! Devices, which resources are made from.

use std::sync::Arc;

use snugmem::cuda::CudaDevice;
#[cfg(target_os = "linux")]
use snugmem::host::HostDevice;
#[cfg(target_os = "macos")]
use snugmem::metal::MetalDevice;
use snugmem::sim::SimDevice;
use snugmem::vulkan::VulkanDevice;

use crate::arguments::{create, destroy};
use crate::status::{Failure, Outcome, Status};
use crate::streams::StreamTable;

/// A device. Each resource that is made from it keeps it open.
#[derive(Debug)]
pub struct Device {
    pub(crate) driver: Driver,
    /// `None` where the device has no streams.
    pub(crate) streams: Option<Arc<StreamTable>>,
}

#[derive(Debug)]
pub(crate) enum Driver {
    #[cfg(target_os = "linux")]
    Host(HostDevice),
    Sim(SimDevice),
    Cuda(CudaDevice),
    Vulkan(VulkanDevice),
    #[cfg(target_os = "macos")]
    Metal(MetalDevice),
}

impl Device {
    pub(crate) fn new(driver: Driver) -> Self {
        let streams = match &driver {
            Driver::Sim(_) => Some(StreamTable::new(None)),
            Driver::Cuda(device) => Some(StreamTable::new(Some(device.clone()))),
            _ => None,
        };
        Self { driver, streams }
    }
}

/// The kinds of device that can be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Backend {
    /// Main memory, for a paged pool. It needs Linux, and has only the ordinal 0.
    Host = 1,
    /// An NVIDIA GPU, in the primary context that the CUDA runtime also uses.
    Cuda = 2,
    /// A Vulkan device. Discrete GPUs have the lowest ordinals.
    Vulkan = 3,
    /// The system's default Metal GPU. It needs macOS, and has only the ordinal 0.
    Metal = 4,
}

impl Backend {
    fn from_c(value: u32) -> Outcome<Self> {
        let mut all = [Self::Host, Self::Cuda, Self::Vulkan, Self::Metal].into_iter();
        all.find(|&it| it as u32 == value)
            .ok_or_else(|| Failure::bad_argument(format!("{value} is not a snugmem_backend")))
    }

    fn open(self, ordinal: usize) -> Outcome<Driver> {
        Ok(match self {
            #[cfg(target_os = "linux")]
            Self::Host if ordinal == 0 => Driver::Host(HostDevice::new()?),
            Self::Cuda => Driver::Cuda(CudaDevice::open(ordinal)?),
            Self::Vulkan => Driver::Vulkan(VulkanDevice::open(ordinal)?),
            #[cfg(target_os = "macos")]
            Self::Metal if ordinal == 0 => Driver::Metal(MetalDevice::system()?),
            _ => {
                let message = format!("this platform has no {self:?} device {ordinal}");
                return Err(Failure::new(Status::Unavailable, message));
            }
        })
    }
}

/// Opens the device numbered `ordinal`. `backend` is a `snugmem_backend`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_open(
    backend: u32,
    ordinal: u32,
    device: *mut *mut Device,
) -> Status {
    let open = || Backend::from_c(backend)?.open(ordinal as usize);
    // SAFETY: the crate's contract.
    unsafe { create(device, || open().map(Device::new)) }
}

/// Makes a simulated GPU of `capacity` bytes, for a paged pool in tests.
///
/// Its addresses have no memory behind them, and any pointer names a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_simulate(
    capacity: u64,
    device: *mut *mut Device,
) -> Status {
    let make = || Ok(Device::new(Driver::Sim(SimDevice::new(capacity))));
    // SAFETY: the crate's contract.
    unsafe { create(device, make) }
}

/// Destroys the handle, unless it is null. The device closes with its last resource.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_destroy(device: *mut Device) {
    // SAFETY: the crate's contract.
    unsafe { destroy(device) }
}
