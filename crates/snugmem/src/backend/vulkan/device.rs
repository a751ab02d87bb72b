//! The handle to a Vulkan device, whoever made it.

use alloc::sync::Arc;
use core::{fmt, mem};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ash::vk::{self, Handle};

use super::error::{failed_for, unavailable};
use super::memory::Accounts;
use super::open::{OpenOptions, Owned};
use super::properties::{Properties, UNIT};
use super::queue::Queue;
use crate::backend::DeviceUsage;
use crate::storage::IoError;

/// What a buffer can be used for with no feature or extension.
pub(super) const CORE_BUFFER_USAGE: vk::BufferUsageFlags = vk::BufferUsageFlags::from_raw(0x1ff);

/// What the caller's own device offers, for [`VulkanDevice::wrap`]. It starts with nothing.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct DeviceSetup {
    queue: Option<(u32, vk::Queue)>,
    device_addresses: bool,
}

impl DeviceSetup {
    /// No queue, and no device addresses.
    pub fn new() -> Self {
        Self::default()
    }

    /// A queue of the given family, which must be able to copy. Only a
    /// [`VulkanStorage`](super::VulkanStorage) and [`VulkanDevice::run`] need one.
    pub fn queue(mut self, family: u32, queue: vk::Queue) -> Self {
        self.queue = Some((family, queue));
        self
    }

    /// Whether the device was made with the `bufferDeviceAddress` feature.
    pub fn device_addresses(mut self, is_enabled: bool) -> Self {
        self.device_addresses = is_enabled;
        self
    }
}

/// A device with Vulkan 1.1 or later. Clones share it, and its count of memory.
#[derive(Clone)]
pub struct VulkanDevice(pub(super) Arc<DeviceState>);

pub(super) struct DeviceState {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
    pub(super) properties: Properties,
    pub(super) queue: Option<Queue>,
    get_buffer_address: Option<vk::PFN_vkGetBufferDeviceAddress>,
    accounts: Mutex<Accounts>,
    /// Present if we opened the device, which is then destroyed with its last handle.
    _owned: Option<Owned>,
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            // SAFETY: it is this device's queue.
            unsafe { queue.sweep(&self.device, u64::MAX) };
        }
    }
}

impl VulkanDevice {
    /// Opens a device. Discrete GPUs have the lowest ordinals, and software devices the highest.
    ///
    /// # Errors
    ///
    /// [`IoError::Unavailable`] when there is no loader, no driver or no such device.
    pub fn open(ordinal: usize) -> Result<Self, IoError> {
        OpenOptions::new().open(ordinal)
    }

    /// Works on the caller's own device.
    ///
    /// # Errors
    ///
    /// [`IoError::Unavailable`] when a handle is null, or the device lacks Vulkan 1.1 or what
    /// `setup` says it has.
    ///
    /// # Safety
    ///
    /// - `instance` was made for Vulkan 1.1 or later, `device` from its `physical`, and `setup`
    ///   is true of it.
    /// - They outlive this handle, its clones, and all that is made from them.
    /// - The caller synchronises the queue, if it gave one: it holds
    ///   [`lock_queue`](Self::lock_queue) for its own calls on the queue, unless no other thread
    ///   can be using this handle or anything made from it.
    pub unsafe fn wrap(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        setup: DeviceSetup,
    ) -> Result<Self, IoError> {
        // SAFETY: the caller's promises are the same.
        unsafe { Self::assemble(instance.clone(), physical, device.clone(), setup, None) }
    }

    /// As [`wrap`](Self::wrap), from raw handles and the caller's `vkGetInstanceProcAddr`.
    ///
    /// # Errors
    ///
    /// As for [`wrap`](Self::wrap).
    ///
    /// # Safety
    ///
    /// As for [`wrap`](Self::wrap). The function must serve `instance`, and stay loaded as long.
    pub unsafe fn from_raw(
        get_instance_proc_addr: vk::PFN_vkGetInstanceProcAddr,
        instance: vk::Instance,
        physical: vk::PhysicalDevice,
        device: vk::Device,
        setup: DeviceSetup,
    ) -> Result<Self, IoError> {
        if instance.is_null() || device.is_null() {
            return Err(unavailable("the Vulkan instance or device is null"));
        }
        let loader = ash::StaticFn {
            get_instance_proc_addr,
        };
        // SAFETY: the caller vouches for the function and the handles.
        unsafe {
            if get_instance_proc_addr(instance, c"vkGetDeviceProcAddr".as_ptr()).is_none() {
                return Err(unavailable("the loader has no vkGetDeviceProcAddr"));
            }
            let instance = ash::Instance::load(&loader, instance);
            let device = ash::Device::load(instance.fp_v1_0(), device);
            Self::assemble(instance, physical, device, setup, None)
        }
    }

    /// # Safety
    ///
    /// As for [`wrap`](Self::wrap).
    pub(super) unsafe fn assemble(
        instance: ash::Instance,
        physical: vk::PhysicalDevice,
        device: ash::Device,
        setup: DeviceSetup,
        owned: Option<Owned>,
    ) -> Result<Self, IoError> {
        if physical.is_null() || setup.queue.is_some_and(|(_, queue)| queue.is_null()) {
            return Err(unavailable("the Vulkan physical device or queue is null"));
        }
        let find = |name: &core::ffi::CStr| {
            // SAFETY: the device belongs to the instance, and the name ends in a zero.
            unsafe { instance.get_device_proc_addr(device.handle(), name.as_ptr()) }
        };
        if find(c"vkGetBufferMemoryRequirements2").is_none() {
            return Err(unavailable("the device was not made for Vulkan 1.1"));
        }
        let get_buffer_address = if setup.device_addresses {
            // A driver may give the core function even to a program that asked for Vulkan 1.1. It
            // gives the extension's only if that is on.
            let function = find(c"vkGetBufferDeviceAddressKHR")
                .or_else(|| find(c"vkGetBufferDeviceAddress"))
                .ok_or_else(|| unavailable("the device has no vkGetBufferDeviceAddress"))?;
            type Untyped = unsafe extern "system" fn();
            // SAFETY: this is the type of the function with either name.
            Some(unsafe { mem::transmute::<Untyped, vk::PFN_vkGetBufferDeviceAddress>(function) })
        } else {
            None
        };
        Ok(Self(Arc::new(DeviceState {
            // SAFETY: the caller vouches for the handles.
            properties: unsafe { Properties::query(&instance, physical) }?,
            instance,
            physical,
            device,
            queue: setup.queue.map(|(family, queue)| Queue::new(family, queue)),
            get_buffer_address,
            accounts: Mutex::default(),
            _owned: owned,
        })))
    }

    /// The name that the driver gives it.
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// The instance, for the caller's own calls.
    pub fn instance(&self) -> &ash::Instance {
        &self.0.instance
    }

    /// The physical device.
    pub fn physical_device(&self) -> vk::PhysicalDevice {
        self.0.physical
    }

    /// The logical device, for the caller's own calls.
    pub fn raw(&self) -> &ash::Device {
        &self.0.device
    }

    /// Whether buffers can have device addresses. A device that we open has them if it can.
    pub fn has_device_addresses(&self) -> bool {
        self.0.get_buffer_address.is_some()
    }

    /// What has been allocated through this handle and its clones, counted at `vkAllocateMemory`.
    pub fn usage(&self) -> DeviceUsage {
        self.accounts().usage
    }

    pub(super) fn accounts(&self) -> MutexGuard<'_, Accounts> {
        lock(&self.0.accounts)
    }

    /// Every use of a buffer that this device is known to allow.
    pub(super) fn buffer_usage(&self) -> vk::BufferUsageFlags {
        if self.has_device_addresses() {
            CORE_BUFFER_USAGE | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
        } else {
            CORE_BUFFER_USAGE
        }
    }

    /// The mask of the memory types that can hold a buffer, whatever its use.
    pub(super) fn buffer_types(&self) -> Result<u32, IoError> {
        let info = vk::BufferCreateInfo::default()
            .size(UNIT)
            .usage(self.buffer_usage());
        // SAFETY: the size and the usage are valid on every device, and nobody sees the buffer.
        unsafe {
            let made = self.raw().create_buffer(&info, None);
            let buffer = made.map_err(failed_for("vkCreateBuffer", UNIT))?;
            let requirements = self.raw().get_buffer_memory_requirements(buffer);
            self.raw().destroy_buffer(buffer, None);
            Ok(requirements.memory_type_bits)
        }
    }

    /// # Safety
    ///
    /// `buffer` is bound, and was made with `usage`.
    pub(super) unsafe fn buffer_address(
        &self,
        buffer: vk::Buffer,
        usage: vk::BufferUsageFlags,
    ) -> Option<u64> {
        let has_address = usage.contains(vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS);
        let get = self.0.get_buffer_address.filter(|_| has_address)?;
        let info = vk::BufferDeviceAddressInfo::default().buffer(buffer);
        // SAFETY: the feature is on, and the buffer is bound and was made to have an address.
        Some(unsafe { get(self.raw().handle(), &info) })
    }
}

impl fmt::Debug for VulkanDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VulkanDevice").field(&self.name()).finish()
    }
}

/// Locks even after a panic: nothing here is left half changed under a lock.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
