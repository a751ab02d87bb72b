//! One `VkDeviceMemory`: the only place where memory is allocated, mapped and counted.

use core::ptr::NonNull;
use std::time::Instant;

use ash::vk::{self, Handle};

use super::device::VulkanDevice;
use super::error::{failed, failed_for};
use super::object::Object;
use super::properties::{MemoryType, UNIT};
use crate::Allocation;
use crate::backend::DeviceUsage;
use crate::storage::IoError;

/// What has been allocated through one device handle.
#[derive(Debug, Default)]
pub(super) struct Accounts {
    pub(super) usage: DeviceUsage,
    held_by_heap: [u64; vk::MAX_MEMORY_HEAPS],
}

impl Accounts {
    /// How many allocations exist now.
    pub(super) fn count(&self) -> u64 {
        self.usage.allocations - self.usage.releases
    }
}

/// Which way a host cache must be brought up to date.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cache {
    Flush,
    Invalidate,
}

impl VulkanDevice {
    /// The bytes left in the heap of `memory_type`: by the driver's budget if it keeps one, and
    /// else by our own count.
    pub(super) fn available(&self, memory_type: &MemoryType) -> Option<u64> {
        self.available_by(&self.accounts(), memory_type)
    }

    fn available_by(&self, accounts: &Accounts, memory_type: &MemoryType) -> Option<u64> {
        let (heap, size) = (memory_type.heap, memory_type.heap_size?);
        let held = accounts.held_by_heap[heap];
        if !self.0.properties.has_budget {
            return Some(size.saturating_sub(held));
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device has the extension, which need not be enabled for a query.
        unsafe {
            self.instance()
                .get_physical_device_memory_properties2(self.physical_device(), &mut all);
        }
        // Some drivers are slow to count new allocations.
        let used = budget.heap_usage[heap].max(held);
        Some(budget.heap_budget[heap].min(size).saturating_sub(used))
    }

    /// Flushes or invalidates every atom that the range touches.
    ///
    /// # Safety
    ///
    /// The range lies in a mapped [`Memory`] of this device. If that is dedicated, `size` is
    /// `vk::WHOLE_SIZE` for a range that reaches its last atom, which may be short.
    pub(super) unsafe fn sync_cache(
        &self,
        action: Cache,
        memory: vk::DeviceMemory,
        offset: u64,
        size: u64,
    ) -> Result<(), IoError> {
        if size == 0 {
            return Ok(());
        }
        let atom = self.0.properties.limits.non_coherent_atom_size.max(1);
        let start = offset - offset % atom;
        let size = match size {
            vk::WHOLE_SIZE => size,
            _ => (offset + size).next_multiple_of(atom) - start,
        };
        let atoms = [vk::MappedMemoryRange::default()
            .memory(memory)
            .offset(start)
            .size(size)];
        // SAFETY: any other memory is a whole number of atoms, so the wider range is within it.
        unsafe {
            match action {
                Cache::Flush => (self.raw().flush_mapped_memory_ranges(&atoms))
                    .map_err(failed("vkFlushMappedMemoryRanges")),
                Cache::Invalidate => (self.raw().invalidate_mapped_memory_ranges(&atoms))
                    .map_err(failed("vkInvalidateMappedMemoryRanges")),
            }
        }
    }
}

/// An allocation of the driver's, which is freed when this is dropped.
#[derive(Debug)]
pub(super) struct Memory {
    device: VulkanDevice,
    pub(super) handle: vk::DeviceMemory,
    pub(super) size: u64,
    heap: usize,
    start: Allocation,
}

impl Memory {
    /// Allocates at least `size` bytes, in whole atoms.
    pub(super) fn new(
        device: &VulkanDevice,
        memory_type: &MemoryType,
        size: u64,
    ) -> Result<Self, IoError> {
        let size = size.max(1).checked_next_multiple_of(UNIT).unwrap_or(size);
        Self::allocate(device, memory_type, size, None)
    }

    /// Allocates exactly what `object` requires, for it alone.
    pub(super) fn dedicated(object: &Object, memory_type: &MemoryType) -> Result<Self, IoError> {
        let size = object.needs.memory.size;
        Self::allocate(object.device(), memory_type, size, Some(object))
    }

    fn allocate(
        device: &VulkanDevice,
        memory_type: &MemoryType,
        size: u64,
        owner: Option<&Object>,
    ) -> Result<Self, IoError> {
        let max = memory_type.max_size;
        if size > max {
            return Err(IoError::TooLarge { size, max });
        }
        let mut info = vk::MemoryAllocateInfo::default()
            .allocation_size(size)
            .memory_type_index(memory_type.index);
        let mut flags =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        if device.has_device_addresses() {
            info = info.push_next(&mut flags);
        }
        let mut dedication = owner.map(Object::dedication);
        if let Some(dedication) = &mut dedication {
            info = info.push_next(dedication);
        }

        // The lock is held through the call, so that two threads cannot take the same room.
        let mut accounts = device.accounts();
        let started = Instant::now();
        let most = device.0.properties.limits.max_memory_allocation_count;
        let room = device.available_by(&accounts, memory_type);
        if accounts.count() >= most.into() || room.is_some_and(|room| room < size) {
            return Err(IoError::OutOfMemory { size });
        }
        // SAFETY: the type is the device's own, the size and the count are within its limits, and
        // an owner is unbound and requires this size.
        let made = unsafe { device.raw().allocate_memory(&info, None) };
        accounts.usage.driver_time += started.elapsed();
        let handle = made.map_err(failed_for("vkAllocateMemory", size))?;
        accounts.usage.count_allocation(size);
        accounts.held_by_heap[memory_type.heap] += size;
        Ok(Self {
            device: device.clone(),
            handle,
            size,
            heap: memory_type.heap,
            start: Allocation::in_object(handle.as_raw(), 0),
        })
    }

    /// Its first byte, with a host pointer once it is mapped.
    pub(super) fn start(&self) -> Allocation {
        self.start
    }

    /// Maps all of it for good, if the host can see `memory_type`, which is its type.
    pub(super) fn mapped(mut self, memory_type: &MemoryType) -> Result<Self, IoError> {
        if (memory_type.flags).contains(vk::MemoryPropertyFlags::HOST_VISIBLE) {
            let (device, flags) = (self.device.raw(), vk::MemoryMapFlags::empty());
            // SAFETY: the memory is host-visible and not yet mapped.
            let pointer = unsafe { device.map_memory(self.handle, 0, vk::WHOLE_SIZE, flags) }
                .and_then(|it| NonNull::new(it).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED))
                .map_err(failed_for("vkMapMemory", self.size))?;
            self.start = self.start.mapped_at(pointer.cast());
        }
        Ok(self)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let mut accounts = self.device.accounts();
        let started = Instant::now();
        // SAFETY: the memory is ours, and whoever submitted work on it promised to keep it until
        // that had finished. Freeing unmaps it.
        unsafe { self.device.raw().free_memory(self.handle, None) };
        accounts.usage.driver_time += started.elapsed();
        accounts.usage.count_release(self.size);
        accounts.held_by_heap[self.heap] -= self.size;
    }
}
