//! `BytesStorage`: lifetimes, borrows and refusals.

use std::sync::{Arc, Barrier};
use std::{mem, thread};

use snugmem::{
    BorrowError, BytesResource, BytesStorage, ComputeStorage, IoError, ManagedMemoryBinding,
    StorageHandle, StorageId, StorageUtilization,
};

fn slice(buffer: &StorageHandle, offset: u64, size: u64) -> StorageHandle {
    StorageHandle::new(buffer.id, StorageUtilization::Slice { offset, size })
}

fn storage_with_buffer(size: u64) -> (BytesStorage, StorageHandle) {
    let mut storage = BytesStorage::new();
    let buffer = storage.alloc(size).unwrap();
    (storage, buffer)
}

fn is_all(resource: &BytesResource, value: u8) -> bool {
    resource.read().iter().all(|&byte| byte == value)
}

#[test]
fn buffers_are_exact_zeroed_and_aligned_even_in_recycled_memory() {
    let mut storage = BytesStorage::new();
    for size in [0, 1, 63, 64, 65, 4096, 1 << 20].repeat(3) {
        let buffer = storage.alloc(size).unwrap();
        let bytes = storage.get(&buffer);
        assert_eq!((buffer.size(), bytes.len() as u64), (size, size));
        assert_eq!(bytes.is_empty(), size == 0);
        assert_eq!(bytes.read().as_ptr().addr() % storage.alignment(), 0);
        assert!(is_all(&bytes, 0));
        bytes.write().fill(0xff);
        storage.dealloc(buffer.id);
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn sizes_that_cannot_be_had_are_errors() {
    let mut storage = BytesStorage::new();
    let max = storage.max_buffer_size();
    assert_eq!(storage.alloc(max), Err(IoError::OutOfMemory { size: max }));
    for size in [max + 1, u64::MAX] {
        assert_eq!(storage.alloc(size), Err(IoError::TooLarge { size, max }));
    }
}

#[test]
fn a_resource_outlives_its_buffer_and_its_storage() {
    let (mut storage, buffer) = storage_with_buffer(256);
    let bytes = storage.get(&buffer);
    let mut guard = bytes.write();
    storage.dealloc(buffer.id);
    let next = storage.alloc(256).unwrap();
    guard.fill(7);
    storage.get(&next).write().fill(9);
    drop((guard, storage));
    assert!(is_all(&bytes, 7));
}

#[test]
fn borrows_conflict_exactly_when_one_writes_a_byte_they_share() {
    let (mut storage, buffer) = storage_with_buffer(4);
    let ranges: Vec<_> = (0..=4)
        .flat_map(|start| (start..=4).map(move |end| start..end))
        .collect();
    for (a, b) in ranges
        .iter()
        .flat_map(|a| ranges.iter().map(move |b| (a, b)))
    {
        let [first, second] =
            [a, b].map(|r| storage.get(&slice(&buffer, r.start, r.end - r.start)));
        let shared = a.clone().any(|byte| b.contains(&byte));

        let reading = first.read();
        assert_eq!(second.try_read().err(), None);
        let expected = shared.then_some(BorrowError::BeingRead);
        assert_eq!(second.try_write().err(), expected, "{a:?} and {b:?}");
        drop(reading);

        let _writing = first.write();
        let expected = shared.then_some(BorrowError::BeingWritten);
        assert_eq!(second.try_read().err(), expected, "{a:?} and {b:?}");
        assert_eq!(second.try_write().err(), expected, "{a:?} and {b:?}");
    }
}

#[test]
#[should_panic(expected = "cannot write the resource")]
fn a_second_writer_panics() {
    let (mut storage, buffer) = storage_with_buffer(8);
    let bytes = storage.get(&buffer);
    let _guards = (bytes.write(), bytes.write());
}

#[test]
fn a_forgotten_guard_keeps_its_range_and_no_other() {
    let (mut storage, buffer) = storage_with_buffer(128);
    mem::forget(storage.get(&slice(&buffer, 0, 64)).write());
    let whole = storage.get(&buffer);
    assert_eq!(whole.try_read().err(), Some(BorrowError::BeingWritten));
    assert!(storage.get(&slice(&buffer, 64, 64)).try_write().is_ok());
}

#[test]
fn threads_write_disjoint_ranges_at_once() {
    let (mut storage, buffer) = storage_with_buffer(4 * 64);
    let all_borrowed = &Barrier::new(4);
    thread::scope(|scope| {
        for index in 0..4 {
            let part = storage.get(&slice(&buffer, u64::from(index) * 64, 64));
            scope.spawn(move || {
                let guard = part.try_write();
                all_borrowed.wait();
                guard.unwrap().fill(index);
            });
        }
    });
    let expected: Vec<u8> = (0..4).flat_map(|index| [index; 64]).collect();
    assert_eq!(*storage.get(&buffer).read(), expected);
}

#[test]
fn threads_that_contend_for_a_range_lose_no_update() {
    let (mut storage, buffer) = storage_with_buffer(4);
    let counter = storage.get(&buffer);
    let increment = || loop {
        if let Ok(mut bytes) = counter.try_write() {
            let count = u32::from_le_bytes(bytes[..].try_into().unwrap());
            return bytes.copy_from_slice(&(count + 1).to_le_bytes());
        }
        thread::yield_now();
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20_000).for_each(|_| increment()));
        }
    });
    assert_eq!(*counter.read(), 80_000_u32.to_le_bytes());
}

#[test]
fn a_copy_fails_while_either_end_is_borrowed() {
    let (mut storage, buffer) = storage_with_buffer(128);
    let (source, target) = (slice(&buffer, 0, 64), slice(&buffer, 64, 64));
    storage.get(&source).write().fill(5);
    for offset in [63, 64] {
        let byte = storage.get(&slice(&buffer, offset, 1));
        let _reading = byte.read();
        let error = storage.relocation_copy(&source, &target).unwrap_err();
        assert!(error.to_string().contains("being read"), "{error}");
        assert!(is_all(&storage.get(&target), 0));
    }
    storage.relocation_copy(&source, &target).unwrap();
    assert!(is_all(&storage.get(&buffer), 5));
}

#[test]
fn a_bad_copy_names_its_fault() {
    let (mut storage, buffer) = storage_with_buffer(128);
    let foreign = StorageHandle::new(StorageId::new(), StorageUtilization::Full(64));
    for (target, fault) in [
        (slice(&buffer, 63, 64), "overlap"),
        (slice(&buffer, 64, 32), "differ in size"),
        (slice(&buffer, 65, 64), "past the end"),
        (slice(&buffer, u64::MAX, 64), "past the end"),
        (foreign, "no buffer"),
    ] {
        let error = storage.relocation_copy(&slice(&buffer, 0, 64), &target);
        assert!(error.unwrap_err().to_string().contains(fault), "{fault}");
    }
}

#[test]
#[should_panic(expected = "names no buffer")]
fn a_stale_handle_panics() {
    let (mut storage, buffer) = storage_with_buffer(8);
    storage.dealloc(buffer.id);
    storage.get(&buffer);
}

#[test]
fn a_pinned_resource_and_its_clones_keep_the_lease() {
    let (mut storage, buffer) = storage_with_buffer(8);
    let guard = Arc::new(());
    let pinned = storage.get_pinned(&buffer, ManagedMemoryBinding::new(guard.clone()));
    let clone = pinned.clone();
    drop(pinned);
    assert_eq!(Arc::strong_count(&guard), 2);
    drop(clone);
    assert_eq!(Arc::strong_count(&guard), 1);
}
