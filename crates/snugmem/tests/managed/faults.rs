//! What a failed relocation leaves behind.

use std::sync::Arc;

use snugmem::{Config, Error, MemoryManagement};

use crate::quirky::Call;
use crate::{
    BLOCK, BytesManager, KIB, LIMIT, Quirks, Tagged, assert_intact, filled, limited, manager,
    places, sparse, whole_chunks,
};

/// A sparse manager whose compaction has just failed, with every block where it was.
fn after_failure(config: Config, fails: fn(&[Call]) -> bool) -> (BytesManager, Vec<Tagged>) {
    let mut manager = manager(whole_chunks(), config);
    let blocks = sparse(&mut manager, 32);
    let before = places(&manager, &blocks);
    manager.storage().calls.clear();
    manager.storage().fails = Box::new(fails);
    assert!(matches!(
        manager.compact(u64::MAX, || {}),
        Err(Error::Device(_))
    ));
    assert_eq!(places(&manager, &blocks), before);
    assert_eq!(manager.stats().moved_bytes, 0);
    assert_intact(&mut manager, &blocks);
    (manager, blocks)
}

fn completion(calls: &[Call]) -> bool {
    calls.ends_with(&[Call::Complete])
}

/// Reserves and fills blocks until there is no room.
fn fill_up(manager: &mut BytesManager, blocks: &mut Vec<Tagged>) {
    while manager.reserve(BLOCK, || {}).is_ok() {
        blocks.push(filled(manager, BLOCK, 100 + blocks.len() as u64));
    }
}

#[test]
fn a_failed_barrier_moves_nothing() {
    let (mut manager, _blocks) =
        after_failure(limited(), |calls| calls.ends_with(&[Call::Barrier]));
    assert_eq!(manager.storage().calls.last(), Some(&Call::Barrier));
    let stats = manager.stats();
    assert_eq!((stats.held_bytes, stats.quarantined_bytes), (32 * BLOCK, 0));
}

#[test]
fn a_failed_copy_is_completed_and_frees_its_targets() {
    let (mut manager, mut blocks) =
        after_failure(limited(), |calls| calls.ends_with(&[Call::Copy; 2]));
    assert!(
        manager
            .storage()
            .calls
            .ends_with(&[Call::Copy, Call::Copy, Call::Complete])
    );
    let stats = manager.stats();
    assert_eq!((stats.held_bytes, stats.quarantined_bytes), (32 * BLOCK, 0));
    fill_up(&mut manager, &mut blocks);
    assert_eq!(manager.stats().live_bytes, LIMIT);
    assert_intact(&mut manager, &blocks);
}

#[test]
fn a_failed_completion_quarantines_both_ends_until_a_wait_succeeds() {
    for relocation in [true, false] {
        let (mut manager, mut blocks) = after_failure(limited().relocation(relocation), completion);
        let quarantined = manager.stats().quarantined_bytes;
        assert_eq!(quarantined, 2 * BLOCK * blocks.len() as u64);

        // Freed sources stay out of use too.
        blocks.clear();
        assert!(manager.trim().is_err());
        fill_up(&mut manager, &mut blocks);
        assert_eq!(manager.stats().live_bytes, LIMIT - quarantined);

        // The copies run now, and must find nothing in their way.
        manager.storage().mend();
        fill_up(&mut manager, &mut blocks);
        let stats = manager.stats();
        assert_eq!((stats.live_bytes, stats.quarantined_bytes), (LIMIT, 0));
        assert_intact(&mut manager, &blocks);
    }
}

#[test]
fn a_dropped_manager_leaks_rather_than_free_what_a_copy_uses() {
    for is_mended in [true, false] {
        let (mut manager, _blocks) = after_failure(limited(), completion);
        let token = Arc::clone(&manager.storage().token);
        if is_mended {
            manager.storage().mend();
        }
        drop(manager);
        assert_eq!(Arc::strong_count(&token) == 1, is_mended);
    }
}

#[test]
fn a_failed_relocation_does_not_fail_a_request_that_can_grow() {
    for call in [Call::Barrier, Call::Copy, Call::Complete] {
        let mut manager = manager(Quirks::default(), Config::new());
        let blocks: Vec<_> = (0..48)
            .map(|tag| filled(&mut manager, 512 * KIB, tag))
            .collect();
        let mut blocks: Vec<_> = blocks.into_iter().step_by(4).collect();
        manager.storage().fail_every(call);
        blocks.push(filled(&mut manager, 18 << 20, 100));
        assert!(manager.storage().calls.contains(&call));
        assert_eq!(manager.stats().moved_bytes, 0);
        assert_intact(&mut manager, &blocks);
    }
}

#[test]
fn a_failure_at_any_call_keeps_every_byte() {
    // Returns the calls made.
    let run = |failing: usize| {
        let mut manager = manager(Quirks::default(), limited());
        let mut blocks = sparse(&mut manager, 56);
        manager.storage().calls.clear();
        manager.storage().fail_call(failing);
        let large = manager.reserve(LIMIT / 2, || {});
        assert_intact(&mut manager, &blocks);
        let compaction = manager.compact(u64::MAX, || {});
        assert_intact(&mut manager, &blocks);
        assert!(large.is_ok() || compaction.is_ok());
        let calls = manager.storage().calls.clone();

        manager.storage().mend();
        drop(large);
        fill_up(&mut manager, &mut blocks);
        assert_eq!(manager.stats().live_bytes, LIMIT);
        assert_intact(&mut manager, &blocks);
        blocks.clear();
        manager.trim().unwrap();
        assert_eq!(manager.storage().held(), 0);
        calls
    };
    let calls = run(0);
    for call in [Call::Alloc, Call::Barrier, Call::Copy, Call::Complete] {
        assert!(calls.contains(&call));
    }
    for failing in 1..=calls.len() {
        assert_eq!(run(failing)[..failing], calls[..failing]);
    }
}
