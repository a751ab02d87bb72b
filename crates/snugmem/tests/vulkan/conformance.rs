//! The suites that every storage and every resource passes.

use snugmem::conformance::{self, Contents, HostContents};
use snugmem::vulkan::ash::vk::{self, Handle};
use snugmem::vulkan::{VulkanDevice, VulkanMemoryResource, VulkanStorage};
use snugmem::{Allocation, DeviceLocal, HostVisible};

use crate::gpu::on_gpu;
use crate::runtime::Runtime;

#[test]
fn the_storage_conforms() {
    on_gpu(|device| {
        let runtime = Runtime::new(device).unwrap();
        conformance::check(
            VulkanStorage::new(device).unwrap(),
            // SAFETY: the check gives only live ranges.
            |span, bytes| unsafe { runtime.upload(bytes, span.descriptor()) }.unwrap(),
            // SAFETY: as above.
            |span| unsafe { runtime.download(span.descriptor()) }.unwrap(),
        )
        .unwrap();
    });
}

#[test]
fn clones_of_the_storage_conform() {
    on_gpu(|device| {
        let (runtime, storage) = (
            Runtime::new(device).unwrap(),
            VulkanStorage::new(device).unwrap(),
        );
        conformance::check_clones(
            || storage.clone(),
            // SAFETY: the check gives only live ranges, and each to one thread at a time.
            |span, bytes| unsafe { runtime.upload(bytes, span.descriptor()) }.unwrap(),
            // SAFETY: as above.
            |span| unsafe { runtime.download(span.descriptor()) }.unwrap(),
        )
        .unwrap();
    });
}

/// Reaches an allocation by binding a buffer to it.
struct ThroughBuffer<'a>(&'a VulkanDevice, Runtime);

impl ThroughBuffer<'_> {
    unsafe fn bound(
        &self,
        at: Allocation,
        len: usize,
        work: impl FnOnce(vk::DescriptorBufferInfo),
    ) {
        if len == 0 {
            return;
        }
        let (raw, range) = (self.0.raw(), len as u64);
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(range).usage(usage);
        // SAFETY: an allocation is a whole number of 256-byte units, which is all a buffer needs.
        unsafe {
            let buffer = raw.create_buffer(&info, None).unwrap();
            assert!(raw.get_buffer_memory_requirements(buffer).alignment <= 256);
            let memory = vk::DeviceMemory::from_raw(at.object().unwrap());
            raw.bind_buffer_memory(buffer, memory, at.offset()).unwrap();
            work(
                vk::DescriptorBufferInfo::default()
                    .buffer(buffer)
                    .range(range),
            );
            raw.destroy_buffer(buffer, None);
        }
    }
}

impl Contents for ThroughBuffer<'_> {
    unsafe fn write(&self, at: Allocation, bytes: &[u8]) {
        // SAFETY: the caller vouches for the allocation.
        unsafe { self.bound(at, bytes.len(), |to| self.1.upload(bytes, to).unwrap()) }
    }

    unsafe fn read(&self, at: Allocation, bytes: &mut [u8]) {
        // SAFETY: the caller vouches for the allocation.
        unsafe {
            self.bound(at, bytes.len(), |from| {
                bytes.copy_from_slice(&self.1.download(from).unwrap())
            });
        }
    }
}

/// Writes from the host and reads from the device, so the pointer and the offset must agree.
struct HostThenDevice<'a>(ThroughBuffer<'a>);

impl Contents for HostThenDevice<'_> {
    unsafe fn write(&self, at: Allocation, bytes: &[u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe { HostContents.write(at, bytes) }
    }

    unsafe fn read(&self, at: Allocation, bytes: &mut [u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.read(at, bytes) }
    }
}

#[test]
fn the_device_local_resource_conforms() {
    on_gpu(|device| {
        let make = || VulkanMemoryResource::<DeviceLocal>::new(device).unwrap();
        let contents = ThroughBuffer(device, Runtime::new(device).unwrap());
        conformance::check_resource(make, &contents).unwrap();
    });
}

#[test]
fn the_host_visible_resource_conforms() {
    on_gpu(|device| {
        let make = || VulkanMemoryResource::<HostVisible>::new(device).unwrap();
        let contents = HostThenDevice(ThroughBuffer(device, Runtime::new(device).unwrap()));
        conformance::check_resource(make, &contents).unwrap();
    });
}
