//! Opening and wrapping a device, and its storage under a manager.

use snugmem::vulkan::ash::{Entry, vk};
use snugmem::vulkan::{DeviceSetup, VulkanDevice, VulkanStorage};
use snugmem::{
    ChunkedManager, ComputeStorage, IoError, MemoryHandle, MemoryManagement, StorageHandle,
    StorageId, StorageUtilization,
};

use crate::gpu::{MIB, messages_of, on_gpu};
use crate::job;

#[test]
fn sums_and_copies_are_right_before_and_after_blocks_move() {
    on_gpu(|device| {
        assert!(job::run(device).unwrap() >= 3);
        assert!(device.usage().copied_bytes > 0);
    });
}

#[test]
fn the_callers_own_device_works_from_raw_handles() {
    on_gpu(|own| {
        let setup =
            DeviceSetup::new().queue(own.queue_family().unwrap(), *own.lock_queue().unwrap());
        // SAFETY: the device and the loader outlive the second handle, and only it uses the queue.
        unsafe {
            let loader = Entry::load().unwrap();
            let find = loader.static_fn().get_instance_proc_addr;
            let (instance, physical) = (own.instance().handle(), own.physical_device());
            let device =
                VulkanDevice::from_raw(find, instance, physical, own.raw().handle(), setup);
            job::run(&device.unwrap()).unwrap();
            let null = VulkanDevice::from_raw(find, instance, physical, vk::Device::null(), setup);
            assert!(matches!(null, Err(IoError::Unavailable(_))));
        }
    });
}

#[test]
fn a_bad_ordinal_is_named() {
    on_gpu(|_| {
        let error = VulkanDevice::open(99).unwrap_err();
        assert!(matches!(error, IoError::Unavailable(_)));
        assert!(error.to_string().contains("no Vulkan device 99"), "{error}");
    });
}

#[test]
fn the_validation_layer_is_heard() {
    let messages = messages_of(|device| {
        // SAFETY: a mistake that harms nothing: the fence is never destroyed.
        unsafe {
            device
                .raw()
                .create_fence(&vk::FenceCreateInfo::default(), None)
        }
        .unwrap();
    });
    assert!(messages.is_none_or(|all| all.iter().any(|it| it.contains("has not been destroyed"))));
}

#[test]
fn a_pinned_span_keeps_its_block_in_place() {
    on_gpu(|device| {
        let mut manager = ChunkedManager::new(VulkanStorage::new(device).unwrap()).unwrap();
        let all = Vec::from_iter((0..40).map(|_| manager.reserve(MIB / 4, || ()).unwrap()));
        let kept = [3, 20, 37].map(|index| all[index].clone());
        drop(all);
        let pinned = kept
            .each_ref()
            .map(|it| manager.get_pinned(&it.binding()).unwrap().0);
        assert_eq!(manager.compact(u64::MAX, || ()).unwrap().moved_blocks, 0);
        drop(pinned);
        assert!(manager.compact(u64::MAX, || ()).unwrap().moved_blocks > 0);
    });
}

#[test]
fn a_bad_copy_is_refused_and_a_queued_one_keeps_its_buffers() {
    on_gpu(|device| {
        let mut storage = VulkanStorage::new(device).unwrap();
        let id = storage.alloc(1024).unwrap().id;
        let range =
            |id, offset, size| StorageHandle::new(id, StorageUtilization::Slice { offset, size });
        let source = range(id, 0, 512);
        for (target, why) in [
            (range(id, 256, 512), "overlap"),
            (range(id, 512, 256), "differ in size"),
            (range(id, 768, 512), "past the end"),
            (range(StorageId::new(), 0, 512), "no buffer"),
        ] {
            let error = storage.relocation_copy(&source, &target).unwrap_err();
            assert!(error.to_string().contains(why), "{error}");
        }
        storage
            .relocation_copy(&source, &range(id, 512, 512))
            .unwrap();
        storage.dealloc(id);
        assert!(device.usage().held_bytes > 0);
        storage.relocation_complete().unwrap();
    });
}
