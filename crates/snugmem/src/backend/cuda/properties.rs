//! What one GPU offers, asked once when it is opened.

use alloc::format;
use alloc::string::String;
use core::ffi::c_int;
use core::mem;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, result};

use super::context::Entered;
use super::error::{check, failure};
use crate::IoError;

/// The unit in which GPUs without virtual memory are assumed to hand out buffers.
const USUAL_GRANULARITY: u64 = 2 << 20;

#[derive(Debug)]
pub(super) struct Properties {
    pub name: String,
    pub total_memory: u64,
    pub granularity: u64,
    pub has_virtual_memory: bool,
    /// Whether the host may touch managed memory while a kernel runs.
    pub has_concurrent_managed_access: bool,
    /// Whether kernels reach pinned memory, at the address that the host uses.
    pub has_unified_addressing: bool,
    /// Whether pages are made so that they can be exported as file descriptors.
    pub can_export: bool,
    pub device: sys::CUdevice,
    /// Whether the driver knows pages in host memory.
    pub has_host_pages: bool,
    /// The host's memory node that is nearest to the GPU.
    host_node: c_int,
    /// Whether pages are made so that a network card can reach them.
    rdma: bool,
}

impl Properties {
    pub fn query(cuda: &CudaContext, entered: &Entered<'_>) -> Result<Self, IoError> {
        let device = cuda.cu_device();
        // SAFETY: the device is the context's. An attribute that the driver predates is an error.
        let get = |attribute| unsafe { result::device::get_attribute(device, attribute) }.ok();
        let has = |attribute| get(attribute) == Some(1);
        let mut properties = Self {
            name: result::device::get_name(device)
                .map_err(|error| failure("cuDeviceGetName", error.0))?,
            total_memory: memory_info(entered)?.total,
            granularity: USUAL_GRANULARITY,
            has_virtual_memory: has(
                Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            ),
            has_concurrent_managed_access: has(
                Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
            ),
            has_unified_addressing: has(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)
                && has(Attribute::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY),
            device,
            can_export: false,
            has_host_pages: driver_version() >= HOST_NUMA_SINCE,
            host_node: nearest_node(get).unwrap_or(0),
            rdma: false,
        };
        if properties.has_virtual_memory {
            properties.granularity = properties.query_granularity()?;
            properties.rdma =
                has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
            // Some systems, such as WSL2, advertise the flag and then refuse it.
            properties.rdma = properties.rdma && properties.can_create_pages();
            properties.can_export = cfg!(target_os = "linux")
                && has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
            properties.can_export = properties.can_export && properties.can_create_pages();
        }
        Ok(properties)
    }

    /// How a page is made.
    pub fn page(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a valid value of every field, and the default of those not set below.
        let mut page: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
        page.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        page.location = location(self.device);
        if self.can_export {
            page.requestedHandleTypes =
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        page.allocFlags.gpuDirectRDMACapable = self.rdma.into();
        page
    }

    /// How a host page is made.
    pub fn host_page(&self) -> HostPageProperties {
        HostPageProperties {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            handle_types: 0,
            location: [HOST_NUMA, self.host_node],
            rest: [0; 2],
        }
    }

    fn query_granularity(&self) -> Result<u64, IoError> {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut bytes = 0;
        // SAFETY: both pointers are to locals.
        check("cuMemGetAllocationGranularity", unsafe {
            sys::cuMemGetAllocationGranularity(&mut bytes, &self.page(), minimum)
        })?;
        Ok(bytes as u64)
    }

    /// Tries to make one page. A device that is merely full has not refused.
    fn can_create_pages(&self) -> bool {
        let mut handle = 0;
        // SAFETY: both pointers are to locals.
        let status =
            unsafe { sys::cuMemCreate(&mut handle, self.granularity as usize, &self.page(), 0) };
        if status == CUresult::CUDA_SUCCESS {
            // SAFETY: the page was just made, and nothing else knows it.
            unsafe { sys::cuMemRelease(handle) };
            return true;
        }
        status == CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }
}

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`, which bindings older than CUDA 12.2 cannot name.
const HOST_NUMA: c_int = 3;
const HOST_NUMA_SINCE: c_int = 12020;

fn driver_version() -> c_int {
    let mut version = 0;
    // SAFETY: the pointer is to a local, which stays zero if the call fails.
    unsafe { sys::cuDriverGetVersion(&mut version) };
    version
}

/// The layout of `CUmemAllocationProp`, with room for [`HOST_NUMA`].
#[repr(C)]
pub(super) struct HostPageProperties {
    kind: u32,
    handle_types: u32,
    location: [c_int; 2],
    rest: [u64; 2],
}

const _: () = assert!(size_of::<HostPageProperties>() >= size_of::<sys::CUmemAllocationProp>());

/// Asks Linux which memory node the GPU's bus is on.
fn nearest_node(get: impl Fn(Attribute) -> Option<c_int>) -> Option<c_int> {
    let domain = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let slot = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
    let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{slot:02x}.0/numa_node");
    let node = std::fs::read_to_string(path).ok()?.trim().parse().ok();
    node.filter(|&node| node >= 0)
}

/// The access to a mapping that `device` gets.
pub(super) fn access(device: sys::CUdevice) -> sys::CUmemAccessDesc {
    sys::CUmemAccessDesc {
        location: location(device),
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    /// The layout of `CUmemLocation`, whose second field has another name from CUDA 13.2 on.
    #[repr(C)]
    struct Location(sys::CUmemLocationType, c_int);

    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    // SAFETY: the two types have the same fields in every version of the bindings.
    unsafe { mem::transmute(Location(kind, device)) }
}

/// The device's bytes, as the driver counts them over all processes.
pub(super) struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

pub(super) fn memory_info(_: &Entered<'_>) -> Result<MemoryInfo, IoError> {
    let (free, total) = result::mem_get_info().map_err(|e| failure("cuMemGetInfo", e.0))?;
    Ok(MemoryInfo {
        free: free as u64,
        total: total as u64,
    })
}
