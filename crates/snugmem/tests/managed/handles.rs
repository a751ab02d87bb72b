//! What keeps a block live, and what frees it.

use std::thread;

use snugmem::sim::SimDevice;
use snugmem::{MemoryHandle, MemoryManagement, PagedManager};

use crate::{
    BLOCK, LIMIT, Quirks, assert_clean, assert_intact, filled, limited, manager, no_sync, pattern,
};

#[test]
fn only_other_handles_forbid_work_in_place() {
    let mut manager = manager(Quirks::default(), limited());
    let handle = manager.reserve(BLOCK, no_sync).unwrap();
    let binding = handle.binding();
    let (_, lease) = manager.get_pinned(&binding).unwrap();
    assert!(handle.can_mut());
    let clone = handle.clone();
    assert!(!handle.can_mut() && !clone.can_mut());
    drop(handle);
    assert!(clone.can_mut());

    drop((clone, binding));
    assert_eq!(manager.stats().live_blocks, 1);
    drop(lease);
    assert_eq!(manager.stats().live_blocks, 0);
}

#[test]
fn sync_may_free_what_only_a_queued_kernel_keeps() {
    let mut manager = manager(Quirks::default(), limited());
    let queued = manager.reserve(LIMIT, no_sync).unwrap().binding();
    manager.reserve(LIMIT, || drop(queued)).unwrap();
    assert_eq!(manager.stats().device_allocations, 1);
}

#[test]
fn other_threads_may_drop_at_any_time() {
    let mut manager = manager(Quirks::default(), limited());
    let mut kept = Vec::new();
    thread::scope(|scope| {
        for tag in 0..32 {
            let handle = filled(&mut manager, BLOCK, tag).handle;
            let rest = (
                handle.clone(),
                manager.get_pinned(&handle.binding()).unwrap(),
            );
            scope.spawn(|| drop(handle));
            scope.spawn(|| drop(rest));
            kept.push(filled(&mut manager, BLOCK / 4, tag));
            manager.compact(BLOCK, || {}).unwrap();
        }
    });
    assert_eq!(manager.stats().live_blocks, 32);
    assert_intact(&mut manager, &kept);
}

#[test]
fn handles_and_resources_outlive_their_manager() {
    let mut manager = manager(Quirks::default(), limited());
    let handle = filled(&mut manager, 100, 7).handle;
    let (bytes, lease) = manager.get_pinned(&handle.binding()).unwrap();
    drop(manager);
    assert_eq!(*bytes.read(), *pattern(7, 100));
    thread::spawn(move || drop((handle.clone(), handle, lease)))
        .join()
        .unwrap();

    let device = SimDevice::unlimited();
    let mut manager = PagedManager::new(device.clone()).unwrap();
    let _handles = [
        manager.reserve(BLOCK, no_sync).unwrap(),
        manager.alloc(BLOCK, no_sync).unwrap(),
    ];
    drop(manager);
    assert_clean(&device);
}
