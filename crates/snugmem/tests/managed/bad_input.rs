//! Mistakes by the caller, and by the storage.

use std::panic::{AssertUnwindSafe, catch_unwind};

use snugmem::{Config, Error, MemoryHandle, MemoryManagement, Request};

use crate::{
    A, BLOCK, LIMIT, Quirks, assert_intact, filled, limited, manager, no_sync, out_of_memory,
    place, sparse,
};

#[test]
fn stale_and_foreign_bindings_reach_no_memory() {
    let [mut ours, mut theirs] = [(); 2].map(|()| manager(Quirks::default(), limited()));
    let foreign = theirs.alloc(BLOCK, no_sync).unwrap().binding();
    let stale = ours.alloc(BLOCK, no_sync).unwrap().binding();
    ours.dealloc(stale.clone()).unwrap();
    assert_eq!(ours.storage().held(), 0);
    let successor = [filled(&mut ours, BLOCK, 1)];

    for (binding, error) in [
        (foreign, Error::ForeignBinding),
        (stale, Error::StaleBinding),
    ] {
        assert_eq!(ours.try_get(&binding).unwrap_err(), error);
        assert_eq!(ours.get_pinned(&binding).unwrap_err(), error);
        assert_eq!(ours.record_use(&binding, A).unwrap_err(), error);
        assert_eq!(ours.dealloc(binding.clone()).unwrap_err(), error);
        let panic = catch_unwind(AssertUnwindSafe(|| ours.get(binding))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&error.to_string()));
    }
    assert_eq!(ours.stats().live_blocks, 1);
    assert_intact(&mut ours, &successor);
}

#[test]
fn pooled_and_leased_blocks_cannot_be_deallocated() {
    let mut manager = manager(Quirks::default(), limited());
    let pooled = [filled(&mut manager, BLOCK, 1)];
    assert_eq!(
        manager.dealloc(pooled[0].handle.binding()),
        Err(Error::Pooled)
    );
    assert_intact(&mut manager, &pooled);

    let own = manager.alloc(BLOCK, no_sync).unwrap();
    let pinned = manager.get_pinned(&own.binding()).unwrap();
    assert_eq!(manager.dealloc(own.binding()), Err(Error::Leased));
    drop(pinned);
    assert_eq!(manager.dealloc(own.binding()), Ok(()));
}

#[test]
fn a_short_buffer_is_an_error_and_goes_back() {
    let mut manager = manager(
        Quirks {
            shortfall: 1,
            ..Quirks::default()
        },
        limited(),
    );
    for outcome in [
        manager.reserve(BLOCK, no_sync),
        manager.alloc(BLOCK, no_sync),
    ] {
        assert!(matches!(outcome, Err(Error::ShortBuffer { .. })));
    }
    assert_eq!(
        (manager.storage().held(), manager.stats().held_bytes),
        (0, 0)
    );
}

#[test]
fn a_panic_in_sync_leaves_the_manager_usable() {
    let mut manager = manager(Quirks::default(), limited());
    let mut blocks = sparse(&mut manager, 56);
    assert!(catch_unwind(AssertUnwindSafe(|| manager.reserve(LIMIT / 2, no_sync))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| manager.alloc(LIMIT / 2, no_sync))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| manager.compact(LIMIT, no_sync))).is_err());
    blocks.push(filled(&mut manager, LIMIT / 2, 100));
    assert_intact(&mut manager, &blocks);
}

#[test]
fn absurd_sizes_and_limits_give_errors() {
    for limit in [0, 1, 63, LIMIT] {
        let mut manager = manager(Quirks::default(), Config::new().limit(limit));
        assert!(matches!(
            manager.reserve(u64::MAX, no_sync),
            Err(Error::TooLarge { .. })
        ));
        assert!(matches!(
            manager.alloc(u64::MAX, no_sync),
            Err(Error::TooLarge { .. })
        ));
        out_of_memory(manager.reserve(limit + 1, no_sync));
        out_of_memory(manager.alloc(limit + 1, no_sync));
        assert_eq!(manager.reserve(0, no_sync).is_ok(), limit >= 64);
    }
}

#[test]
fn any_power_of_two_is_an_alignment() {
    let mut manager = manager(Quirks::default(), limited());
    let odd = manager.reserve_on(Request::new(1).align(3), no_sync);
    assert!(matches!(odd, Err(Error::BadAlignment { .. })));
    let blocks = [(); 3].map(|()| {
        manager
            .reserve_on(Request::new(1).align(1 << 56), no_sync)
            .unwrap()
    });
    manager.compact(u64::MAX, || {}).unwrap();
    assert!(
        blocks
            .iter()
            .all(|block| place(&manager, block).offset() == 0)
    );
}
