//! Whose copies a completion runs, and what it waits for.

use snugmem::vulkan::VulkanStorage;
use snugmem::vulkan::ash::vk;
use snugmem::{ComputeStorage, IoError};

use crate::cards::discrete;
use crate::driver::{mock, on};

type Wait = fn(&mut VulkanStorage) -> Result<(), IoError>;

const WAITS: [Wait; 2] = [
    VulkanStorage::relocation_complete,
    VulkanStorage::relocation_barrier,
];
const FAILURE: Option<vk::Result> = Some(vk::Result::ERROR_OUT_OF_HOST_MEMORY);

fn queue_copy(storage: &mut VulkanStorage, size: u64) {
    let [source, target] = [size; 2].map(|size| storage.alloc(size).unwrap());
    storage.relocation_copy(&source, &target).unwrap();
}

fn submitted() -> Vec<u64> {
    mock(|state| state.submitted_copies.clone())
}

#[test]
fn each_clone_submits_only_its_own_copies() {
    for wait in WAITS {
        on(discrete(), |device| {
            let mut storage = VulkanStorage::new(device).unwrap();
            queue_copy(&mut storage, 256);
            let mut clone = storage.clone();
            queue_copy(&mut clone, 512);
            wait(&mut clone).unwrap();
            assert_eq!(submitted(), [512]);
            storage.relocation_complete().unwrap();
            assert_eq!(submitted(), [512, 256]);
        });
    }
}

#[test]
fn a_failure_in_one_clone_loses_no_copy_of_another() {
    for wait in WAITS {
        on(discrete(), |device| {
            let mut storage = VulkanStorage::new(device).unwrap();
            let mut clone = storage.clone();
            queue_copy(&mut storage, 256);
            queue_copy(&mut clone, 512);
            mock(|state| state.failure = FAILURE);
            wait(&mut clone).unwrap_err();
            mock(|state| state.failure = None);
            storage.relocation_complete().unwrap();
            assert_eq!(submitted(), [256]);
        });
    }
}

#[test]
fn after_a_failed_completion_the_next_waits_and_then_frees_the_buffers() {
    for wait in WAITS {
        on(discrete(), |device| {
            let mut storage = VulkanStorage::new(device).unwrap();
            let [source, target] = [256; 2].map(|size| storage.alloc(size).unwrap());
            storage.relocation_copy(&source, &target).unwrap();
            storage.dealloc(source.id);
            storage.dealloc(target.id);
            mock(|state| (state.is_busy, state.wait_failure) = (true, FAILURE));
            storage.relocation_complete().unwrap_err();
            wait(&mut storage).unwrap_err();
            assert_eq!(device.usage().held_bytes, 512);

            mock(|state| state.wait_failure = None);
            wait(&mut storage).unwrap();
            assert!(!mock(|state| state.is_busy));
            assert_eq!((submitted(), device.usage().held_bytes), (vec![256], 0));
        });
    }
}

#[test]
fn a_drop_waits_for_the_copies_of_a_failed_completion() {
    on(discrete(), |device| {
        let mut storage = VulkanStorage::new(device).unwrap();
        queue_copy(&mut storage, 256);
        mock(|state| (state.is_busy, state.wait_failure) = (true, FAILURE));
        storage.relocation_complete().unwrap_err();
        mock(|state| state.wait_failure = None);
        drop(storage);
        assert!(!mock(|state| state.is_busy));
        assert_eq!(device.usage().held_bytes, 0);
    });
}
