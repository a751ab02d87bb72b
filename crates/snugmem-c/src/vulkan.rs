//! Vulkan's handles, as plain pointers.

use std::ffi::c_void;
use std::mem::{self, offset_of};
use std::ptr;

use snugmem::vulkan::ash::vk::{self, Handle};
use snugmem::vulkan::{DeviceSetup, VulkanDevice, VulkanMemoryResource};
use snugmem::{DeviceLocal, HostVisible};

use crate::arguments::{Growable, Versioned, borrow, create, fill};
use crate::device::{Device, Driver};
use crate::resource::{Memory, Resource};
use crate::status::{Failure, Outcome, Status};

/// The flag for a Vulkan device that was made with the `bufferDeviceAddress` feature.
pub const SNUGMEM_VULKAN_DEVICE_ADDRESSES: u64 = 1;

/// The objects that make up a Vulkan device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct VulkanHandles {
    /// Set by `SNUGMEM_INIT`.
    pub struct_size: u64,
    /// `SNUGMEM_VULKAN_DEVICE_ADDRESSES`, or 0.
    pub flags: u64,
    /// A `VkInstance`, made for Vulkan 1.1 or later.
    pub instance: *mut c_void,
    /// A `VkPhysicalDevice` of the instance.
    pub physical_device: *mut c_void,
    /// A `VkDevice` of the physical device.
    pub device: *mut c_void,
}

// SAFETY: it is integers and then pointers, with the size first.
unsafe impl Growable for VulkanHandles {
    const FIRST_SIZE: usize = offset_of!(Self, device) + size_of::<*mut c_void>();
}

fn handle<T: Handle>(pointer: *mut c_void, name: &str) -> Outcome<T> {
    match pointer.expose_provenance() {
        0 => Err(Failure::bad_argument(format!("handles.{name} is null"))),
        address => Ok(T::from_raw(address as u64)),
    }
}

fn pointer(handle: impl Handle) -> *mut c_void {
    ptr::with_exposed_provenance_mut(handle.as_raw() as usize)
}

fn vulkan(device: &Device) -> Outcome<&VulkanDevice> {
    match &device.driver {
        Driver::Vulkan(vulkan) => Ok(vulkan),
        _ => Err(Failure::bad_argument("the device is not a Vulkan device")),
    }
}

/// The mask of the memory types that need no flush.
fn coherent_types(device: &VulkanDevice) -> u32 {
    let (instance, physical) = (device.instance(), device.physical_device());
    // SAFETY: the device keeps both handles valid.
    let all = unsafe { instance.get_physical_device_memory_properties(physical) };
    (all.memory_types_as_slice().iter().enumerate())
        .filter(|(_, it)| (it.property_flags).contains(vk::MemoryPropertyFlags::HOST_COHERENT))
        .fold(0, |mask, (index, _)| mask | 1 << index)
}

/// Works on the caller's Vulkan device, which must outlive this one and its resources.
///
/// `get_instance_proc_addr` is the caller's `vkGetInstanceProcAddr`, cast to this type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_from_vulkan(
    handles: *const VulkanHandles,
    get_instance_proc_addr: Option<unsafe extern "C" fn()>,
    device: *mut *mut Device,
) -> Status {
    type Untyped = unsafe extern "C" fn();
    // SAFETY: the crate's contract. The caller vouches for the handles and the function's type.
    unsafe {
        create(device, || {
            let given = Versioned::new(handles, "handles")?.read()?;
            if given.flags & !SNUGMEM_VULKAN_DEVICE_ADDRESSES != 0 {
                return Err(Failure::bad_argument("handles.flags has an unknown flag"));
            }
            let loader = get_instance_proc_addr
                .ok_or_else(|| Failure::bad_argument("get_instance_proc_addr is null"))?;
            let device = VulkanDevice::from_raw(
                mem::transmute::<Untyped, vk::PFN_vkGetInstanceProcAddr>(loader),
                handle(given.instance, "instance")?,
                handle(given.physical_device, "physical_device")?,
                handle(given.device, "device")?,
                DeviceSetup::new().device_addresses(given.flags != 0),
            )?;
            Ok(Device::new(Driver::Vulkan(device)))
        })
    }
}

/// Gives a Vulkan device's objects, which stay valid while it is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_get_vulkan(
    device: *const Device,
    handles: *mut VulkanHandles,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        fill(handles, || {
            let device = vulkan(borrow(device, "device")?)?;
            Ok(VulkanHandles {
                flags: u64::from(device.has_device_addresses()) * SNUGMEM_VULKAN_DEVICE_ADDRESSES,
                instance: pointer(device.instance().handle()),
                physical_device: pointer(device.physical_device()),
                device: pointer(device.raw().handle()),
                ..VulkanHandles::empty()
            })
        })
    }
}

/// As `snugmem_resource_device`, with the best Vulkan memory type in `memory_type_bits`.
///
/// The other call picks a type for buffers. With both, host-visible memory is coherent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_resource_vulkan(
    device: *const Device,
    memory: u32,
    memory_type_bits: u32,
    resource: *mut *mut Resource,
) -> Status {
    let make = || {
        // SAFETY: the crate's contract.
        let device = vulkan(unsafe { borrow(device, "device") }?)?;
        match Memory::from_c(memory)? {
            Memory::DeviceLocal => {
                VulkanMemoryResource::<DeviceLocal>::with_types(device, memory_type_bits)
                    .map(|it| Resource::plain(it, None))
            }
            Memory::HostVisible => {
                let types = memory_type_bits & coherent_types(device);
                VulkanMemoryResource::<HostVisible>::with_types(device, types)
                    .map(|it| Resource::plain(it, None))
            }
            other => return Err(other.unsupported()),
        }
        .map_err(Failure::from)
    };
    // SAFETY: the crate's contract.
    unsafe { create(resource, make) }
}
