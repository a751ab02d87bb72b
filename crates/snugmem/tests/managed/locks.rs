//! `MemoryLock`, and the fault that it prevents.

use snugmem::{BytesResource, Config, MemoryHandle, MemoryLock, MemoryManagement, StorageId};

use crate::{
    BLOCK, LIMIT, Quirks, filled, limited, manager, no_sync, out_of_memory, pattern, place,
    whole_chunks,
};

/// A queue that, like wgpu's, runs all the uploads of a submission before its kernels.
#[derive(Default)]
struct Queue {
    uploads: Vec<(BytesResource, Vec<u8>)>,
    /// Each copies its input to its output.
    kernels: Vec<[BytesResource; 2]>,
}

impl Queue {
    fn submit(self) {
        for (target, bytes) in self.uploads {
            target.write().copy_from_slice(&bytes);
        }
        for [input, output] in self.kernels {
            output.write().copy_from_slice(&input.read());
        }
    }
}

/// Queues a kernel, frees its input and uploads a new block. Returns the kernel's output.
fn kernel_then_upload(config: Config, heeds_lock: bool) -> Vec<u8> {
    let mut manager = manager(Quirks::default(), config);
    let (mut queue, mut lock) = (Queue::default(), MemoryLock::new(8));
    let [input, output] = [1, 0].map(|tag| filled(&mut manager, 64, tag).handle);
    queue.kernels.push([&input, &output].map(|handle| {
        lock.add_locked(place(&manager, handle).id);
        manager.get(handle.binding())
    }));
    drop(input);

    let upload = if heeds_lock {
        manager.reserve_unlocked(64, &lock, no_sync)
    } else {
        manager.reserve(64, no_sync)
    };
    queue
        .uploads
        .push((manager.get(upload.unwrap().binding()), pattern(2, 64)));
    queue.submit();
    manager.get(output.binding()).read().to_vec()
}

#[test]
fn an_upload_overwrites_a_queued_input_unless_it_heeds_the_lock() {
    for config in [limited(), limited().buffer_per_block(true)] {
        assert_eq!(kernel_then_upload(config.clone(), false), pattern(2, 64));
        assert_eq!(kernel_then_upload(config, true), pattern(1, 64));
    }
}

#[test]
fn the_threshold_counts_distinct_buffers() {
    let (mut lock, [first, second]) = (MemoryLock::new(2), [(); 2].map(|()| StorageId::new()));
    lock.add_locked(first);
    lock.add_locked(first);
    assert!(lock.is_locked(&first) && !lock.is_locked(&second) && !lock.has_reached_threshold());
    lock.add_locked(second);
    assert!(lock.has_reached_threshold());
    lock.clear_locked();
    assert!(!lock.is_locked(&first) && !lock.has_reached_threshold());
}

#[test]
fn locked_room_serves_plain_requests_and_returns_with_the_clearing() {
    let mut manager = manager(whole_chunks(), limited());
    let mut blocks: Vec<_> = (0..LIMIT / BLOCK)
        .map(|_| manager.reserve(BLOCK, no_sync).unwrap())
        .collect();
    let hole = place(&manager, &blocks.swap_remove(1));
    let mut lock = MemoryLock::new(8);
    lock.add_locked(hole.id);

    out_of_memory(manager.reserve_unlocked(BLOCK, &lock, || {}));
    let plain = manager.reserve(BLOCK, no_sync).unwrap();
    assert_eq!(place(&manager, &plain), hole);
    drop(plain);
    out_of_memory(manager.reserve_unlocked(BLOCK, &lock, || {}));
    lock.clear_locked();
    let upload = manager.reserve_unlocked(BLOCK, &lock, no_sync).unwrap();
    assert_eq!(place(&manager, &upload), hole);
}
