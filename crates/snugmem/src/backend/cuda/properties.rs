//! What one GPU offers, asked once when it is opened.

use alloc::format;
use alloc::string::String;
use core::ffi::{CStr, c_int};
use core::mem;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::context::Entered;
use super::error::{OUT_OF_MEMORY, SUCCESS, Status};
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
    device: sys::CUdevice,
    /// The host's memory node on which host pages are made, if the driver can make any.
    host_node: Option<c_int>,
    /// Whether pages are made so that a network card can reach them.
    rdma: bool,
}

impl Properties {
    pub fn query(device: sys::CUdevice, driver: &Entered<'_>) -> Result<Self, IoError> {
        let get = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local. An attribute that the driver predates is an error.
            let call = unsafe { driver.cuDeviceGetAttribute(&mut value, attribute as u32, device) };
            call.check().ok().map(|()| value)
        };
        let mut name = [0_u8; 256];
        // SAFETY: the driver is told of all but the last byte, which therefore stays zero.
        unsafe { driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }.check()?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        let has = |attribute| get(attribute) == Some(1);
        let mut properties = Self {
            name: name.to_string_lossy().into(),
            total_memory: memory_info(driver)?.total,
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
            host_node: None,
            rdma: false,
        };
        if properties.has_virtual_memory {
            properties.granularity = properties.query_granularity(driver)?;
            properties.rdma =
                has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
            // Some systems, such as WSL2, advertise the flag and then refuse it.
            properties.rdma = properties.rdma && properties.can_create_pages(driver);
            properties.can_export = cfg!(target_os = "linux")
                && has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
            properties.can_export = properties.can_export && properties.can_create_pages(driver);
            properties.host_node = properties.choose_host_node(nearest_node(get), driver);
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

    /// How a host page is made, if one can be.
    pub fn host_page(&self) -> Option<HostPageProperties> {
        self.host_node.map(HostPageProperties::on)
    }

    fn query_granularity(&self, driver: &Entered<'_>) -> Result<u64, IoError> {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut bytes = 0;
        // SAFETY: both pointers are to locals.
        unsafe { driver.cuMemGetAllocationGranularity(&mut bytes, &self.page(), minimum as u32) }
            .check()?;
        Ok(bytes as u64)
    }

    fn can_create_pages(&self, driver: &Entered<'_>) -> bool {
        // SAFETY: the pointer is to the driver's own type.
        is_accepted(unsafe { try_page(driver, &self.page(), self.granularity) })
    }

    /// The nearest node may have no memory that this process can use. Without NUMA, the driver
    /// takes only node 0.
    fn choose_host_node(&self, nearest: Option<c_int>, driver: &Entered<'_>) -> Option<c_int> {
        let try_on = |node| {
            let page = HostPageProperties::on(node);
            // SAFETY: the pointer is to a local, which has the driver's layout.
            unsafe { try_page(driver, (&raw const page).cast(), self.granularity) }
        };
        nearest
            .filter(|&node| try_on(node) == SUCCESS)
            .or_else(|| is_accepted(try_on(0)).then_some(0))
    }
}

/// Whether the driver knows such pages. Memory that is merely full has not refused.
fn is_accepted(status: Status) -> bool {
    matches!(status, SUCCESS | OUT_OF_MEMORY)
}

/// Makes and releases a page of `size` bytes.
///
/// # Safety
///
/// `page` must point to the driver's layout of a page's properties.
unsafe fn try_page(
    driver: &Entered<'_>,
    page: *const sys::CUmemAllocationProp,
    size: u64,
) -> Status {
    let mut handle = 0;
    // SAFETY: the first pointer is to a local, and the caller vouches for the other.
    let status = unsafe { driver.cuMemCreate(&mut handle, size as usize, page, 0) }.status;
    if status == SUCCESS {
        // SAFETY: the page was just made, and nothing else knows it.
        _ = unsafe { driver.cuMemRelease(handle) };
    }
    status
}

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`, which bindings older than CUDA 12.2 cannot name.
const HOST_NUMA: c_int = 3;

/// The layout of `CUmemAllocationProp`, with room for [`HOST_NUMA`].
#[repr(C)]
pub(super) struct HostPageProperties {
    kind: u32,
    handle_types: u32,
    location: [c_int; 2],
    rest: [u64; 2],
}

impl HostPageProperties {
    fn on(node: c_int) -> Self {
        Self {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            handle_types: 0,
            location: [HOST_NUMA, node],
            rest: [0; 2],
        }
    }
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

pub(super) fn memory_info(driver: &Entered<'_>) -> Result<MemoryInfo, IoError> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are to locals.
    unsafe { driver.cuMemGetInfo_v2(&mut free, &mut total) }.check()?;
    Ok(MemoryInfo {
        free: free as u64,
        total: total as u64,
    })
}
