//! The devices that a trace can be replayed on.

use std::fmt;

use serde::Serialize;
use snugmem::sim::SimDevice;
use snugmem::{ComputeStorage, IoError};

/// A device that a trace can be replayed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    /// A simulated GPU, which has no bytes and charges measured driver costs.
    #[default]
    Sim,
    /// The host's own memory, with emulated streams.
    #[cfg(target_os = "linux")]
    Host,
    /// The first visible NVIDIA GPU.
    #[cfg(feature = "cuda")]
    Cuda,
    /// The first Vulkan device, a discrete GPU if there is one, with emulated streams.
    #[cfg(feature = "vulkan")]
    Vulkan,
    /// The fastest wgpu adapter, with emulated streams.
    #[cfg(feature = "wgpu")]
    Wgpu,
}

impl Device {
    /// Every device in this build, usable here or not.
    pub const ALL: &[Self] = &[
        Self::Sim,
        #[cfg(target_os = "linux")]
        Self::Host,
        #[cfg(feature = "cuda")]
        Self::Cuda,
        #[cfg(feature = "vulkan")]
        Self::Vulkan,
        #[cfg(feature = "wgpu")]
        Self::Wgpu,
    ];

    /// Its name on the command line and in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sim => "sim",
            #[cfg(target_os = "linux")]
            Self::Host => "host",
            #[cfg(feature = "cuda")]
            Self::Cuda => "cuda",
            #[cfg(feature = "vulkan")]
            Self::Vulkan => "vulkan",
            #[cfg(feature = "wgpu")]
            Self::Wgpu => "wgpu",
        }
    }

    /// Whether it has the virtual memory that the paged pool needs.
    pub(super) fn can_page(self) -> bool {
        match self {
            Self::Sim => true,
            #[cfg(target_os = "linux")]
            Self::Host => true,
            #[cfg(feature = "cuda")]
            Self::Cuda => true,
            #[cfg(feature = "vulkan")]
            Self::Vulkan => false,
            #[cfg(feature = "wgpu")]
            Self::Wgpu => false,
        }
    }

    /// Opens the device, and describes it.
    ///
    /// # Errors
    ///
    /// When it is not usable here.
    pub fn probe(self) -> Result<DeviceInfo, IoError> {
        Ok(match self {
            Self::Sim => DeviceInfo::new("a simulated GPU", &SimDevice::unlimited()),
            #[cfg(target_os = "linux")]
            Self::Host => DeviceInfo::new("system memory", &snugmem::host::HostDevice::new()?),
            #[cfg(feature = "cuda")]
            Self::Cuda => {
                let gpu = snugmem::cuda::CudaDevice::open(0)?;
                DeviceInfo::new(gpu.name(), &gpu)
            }
            #[cfg(feature = "vulkan")]
            Self::Vulkan => {
                let gpu = snugmem::vulkan::VulkanDevice::open(0)?;
                DeviceInfo::new(gpu.name(), &snugmem::vulkan::VulkanStorage::new(&gpu)?)
            }
            #[cfg(feature = "wgpu")]
            Self::Wgpu => {
                let gpu = snugmem_wgpu::WgpuStorage::open()?;
                let adapter = gpu.device().adapter_info();
                DeviceInfo::new(format!("{} on {}", adapter.name, adapter.backend), &gpu)
            }
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A device that is usable here.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What it is, in a few words.
    pub description: String,
    /// The bytes that it has in all, if it has a size.
    pub total_bytes: Option<u64>,
    /// The bytes that are free now, if it can tell.
    pub available_bytes: Option<u64>,
}

impl DeviceInfo {
    fn new(description: impl Into<String>, device: &impl ComputeStorage) -> Self {
        Self {
            description: description.into(),
            total_bytes: device.total_memory(),
            available_bytes: device.available_memory(),
        }
    }
}
