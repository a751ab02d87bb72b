//! Storages that are limited, silent or odd.

use snugmem::sim::SimDevice;
use snugmem::{
    BytesResource, BytesStorage, ChunkedManager, ChunkedPool, ComputeStorage, Config, Error,
    MemoryHandle, MemoryManagement,
};

use crate::{
    A, B, BLOCK, KIB, LIMIT, MIB, Quirks, Quirky, assert_clean, assert_intact, filled, limited,
    manager, no_sync, on, out_of_memory, place, places, sparse, whole_chunks,
};

#[test]
fn a_storage_that_cannot_relocate_gives_back_empty_chunks() {
    let mut manager = manager(
        Quirks {
            cannot_relocate: true,
            ..Quirks::default()
        },
        limited(),
    );
    let mut blocks = sparse(&mut manager, 56);
    out_of_memory(manager.reserve(LIMIT / 2, || {}));
    blocks.truncate(4);
    let compaction = manager.compact(u64::MAX, no_sync).unwrap();
    assert_eq!(
        (compaction.moved_blocks, compaction.released_bytes),
        (0, 40 * BLOCK)
    );
    assert_intact(&mut manager, &blocks);
}

#[test]
fn a_buffer_for_each_block_is_still_cached() {
    let mut manager = manager(Quirks::default(), limited().buffer_per_block(true));
    for _ in 0..3 {
        let blocks: Vec<_> = (0..8).map(|tag| filled(&mut manager, KIB, tag)).collect();
        assert!(
            places(&manager, &blocks)
                .iter()
                .all(|place| place.offset() == 0)
        );
        assert_intact(&mut manager, &blocks);
    }
    assert_eq!(manager.stats().device_allocations, 8);
}

#[test]
fn the_pool_gives_back_before_the_driver_would_refuse() {
    let device = SimDevice::new(1024 * MIB);
    let mut manager = ChunkedManager::new(device.clone()).unwrap();
    drop(manager.reserve(10 * MIB, no_sync).unwrap());
    device.set_foreign_bytes(1008 * MIB);
    manager.poll();
    let calls = device.calls();
    let _block = manager.reserve(12 * MIB, no_sync).unwrap();
    assert_eq!(device.calls(), calls + 1);
    assert_eq!(device.usage().held_bytes, 12 * MIB);
}

#[test]
fn a_refusal_leads_to_giving_back_compacting_and_retrying() {
    let quirks = Quirks {
        capacity: Some(LIMIT),
        ..Quirks::default()
    };
    let mut manager = manager(quirks, Config::new().limit(2 * LIMIT));
    let mut blocks = sparse(&mut manager, 64);
    blocks.truncate(14);
    blocks.push(filled(&mut manager, LIMIT / 2, 100));
    assert!(manager.storage().refusals > 0 && manager.stats().moved_bytes > 0);
    assert_intact(&mut manager, &blocks);
}

#[test]
fn compaction_goes_on_with_less_room_after_a_refusal() {
    let mut manager = manager(
        Quirks {
            capacity: Some(32 * BLOCK),
            ..Quirks::default()
        },
        limited(),
    );
    let blocks = sparse(&mut manager, 32);
    manager.compact(u64::MAX, || {}).unwrap();
    assert_eq!(manager.stats().held_bytes, 8 * BLOCK);
    assert_intact(&mut manager, &blocks);
}

#[test]
fn a_storage_that_rounds_up_does_not_make_blocks_move_for_ever() {
    let mut manager = manager(
        Quirks {
            granule: Some(LIMIT / 4),
            ..Quirks::default()
        },
        limited(),
    );
    let blocks = [filled(&mut manager, BLOCK, 1)];
    out_of_memory(manager.reserve(LIMIT - 4 * BLOCK, || {}));
    out_of_memory(manager.alloc(LIMIT - 4 * BLOCK, || {}));
    assert_intact(&mut manager, &blocks);
}

#[test]
fn chunks_keep_to_the_largest_buffer_whether_it_is_told_or_not() {
    for hides_max_buffer in [false, true] {
        let quirks = Quirks {
            max_buffer: Some(2 * BLOCK),
            hides_max_buffer,
            ..Quirks::default()
        };
        let mut manager = manager(quirks, limited());
        let blocks = sparse(&mut manager, 16);
        for outcome in [
            manager.reserve(3 * BLOCK, no_sync),
            manager.alloc(LIMIT - 4 * BLOCK, || assert!(hides_max_buffer)),
        ] {
            assert!(matches!(outcome, Err(Error::TooLarge { max, .. }) if max == 2 * BLOCK));
        }
        manager.compact(u64::MAX, || {}).unwrap();
        assert_eq!(manager.stats().held_bytes, 4 * BLOCK);
        assert_intact(&mut manager, &blocks);
    }
}

#[test]
fn without_fences_memory_changes_stream_only_after_sync() {
    let mut manager = manager(whole_chunks(), limited());
    let mut blocks: Vec<_> = (0..64)
        .map(|_| manager.reserve_on(on(A, BLOCK), no_sync).unwrap())
        .collect();
    let hole = place(&manager, &blocks.swap_remove(1));
    drop(manager.reserve_on(on(A, BLOCK), no_sync).unwrap());
    let mut has_synced = false;
    let handle = manager
        .reserve_on(on(B, BLOCK), || has_synced = true)
        .unwrap();
    assert_eq!((place(&manager, &handle), has_synced), (hole, true));
}

#[test]
fn without_fences_or_a_limit_pending_memory_is_bounded() {
    let (mut manager, mut syncs) = (manager(Quirks::default(), Config::new()), 0);
    for _ in 0..100 {
        let handle = manager.reserve(MIB, || syncs += 1).unwrap();
        manager.record_use(&handle.binding(), A).unwrap();
    }
    assert!(manager.stats().peak_held_bytes <= 20 * MIB);
    assert_eq!(syncs, 5);
}

#[test]
fn a_boxed_storage_relocates() {
    let storage: Box<dyn ComputeStorage<Resource = BytesResource>> = Box::new(BytesStorage::new());
    let mut manager = ChunkedManager::with_config(storage, limited()).unwrap();
    let mut blocks = sparse(&mut manager, 56);
    blocks.push(filled(&mut manager, LIMIT / 2, 100));
    assert!(manager.stats().moved_bytes > 0);
    assert_intact(&mut manager, &blocks);
}

#[test]
fn the_shared_pool_waits_at_its_limit_and_never_moves_a_block() {
    let device = SimDevice::new(LIMIT);
    let pool = ChunkedPool::new(Quirky::new(device.clone(), whole_chunks())).unwrap();
    device.hold(A);
    let blocks: Vec<_> = (0..64)
        .map(|_| pool.allocate(on(A, BLOCK)).unwrap())
        .collect();
    for block in &blocks {
        device.write(A, &block.resource().unwrap(), 1).unwrap();
    }
    let kept: Vec<_> = blocks.into_iter().step_by(4).collect();
    let other = pool.allocate(on(B, 3 * BLOCK)).unwrap();
    device.write(B, &other.resource().unwrap(), 2).unwrap();
    out_of_memory(pool.allocate(LIMIT / 2));
    for block in &kept {
        device.read(A, &block.resource().unwrap(), 1).unwrap();
    }
    assert_eq!((pool.stats().waits, pool.stats().barriers), (1, 0));
    drop((kept, other, pool));
    assert_clean(&device);
}
