//! Giving the device back from under live blocks.

use snugmem::sim::{SimDevice, Violation};
use snugmem::{Config, Error, PagedPool, Remedy};

use crate::{
    A, KIB, MIB, PAGE, assert_counts_agree, at_every_call, filled, out_of_memory, pool_of, span,
};

#[test]
fn saved_blocks_come_back_and_discarded_ones_take_no_host_memory() {
    let (device, pool) = pool_of(16);
    device.hold(A);
    let saved = [(3 * PAGE, 1), (KIB, 2)].map(|(bytes, tag)| filled(&device, &pool, A, bytes, tag));
    let cache = pool.tagged("cache").allocate(8 * PAGE).unwrap();
    device.write(A, &span(&cache), 3).unwrap();
    for _ in 0..2 {
        // SAFETY: nothing uses the blocks meanwhile.
        unsafe { pool.sleep(&["cache"]) }.unwrap();
        let stats = pool.stats();
        assert_eq!((stats.held_bytes, device.usage().held_bytes), (0, 0));
        assert_eq!(
            (stats.sleeping_bytes, stats.host_bytes),
            (12 * PAGE, 4 * PAGE)
        );

        pool.wake().unwrap();
        device.read(A, &span(&saved[0]), 1).unwrap();
        device.read(A, &span(&saved[1]), 2).unwrap();
    }
    assert_eq!(device.usage().peak_host_bytes, 4 * PAGE);
    let found = device.read(A, &span(&cache), 3);
    assert!(matches!(
        found,
        Err(Violation::WrongTag { found: None, .. })
    ));
    assert_eq!(pool.trim_host(), Ok(4 * PAGE));
}

#[test]
fn a_sleeping_tag_refuses_requests_and_the_others_go_on() {
    let (device, pool) = pool_of(8);
    let arena = pool.tagged("weights");
    let _weights = arena.allocate(6 * PAGE).unwrap();
    // SAFETY: nothing uses the blocks meanwhile.
    unsafe { pool.sleep_tags(&["weights"], &[]) }.unwrap();
    assert_eq!(pool.sleeping_tags(), ["weights"]);
    for arena in [&arena, &pool.tagged("weights")] {
        let error = arena.allocate(KIB).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the tag \"weights\" is asleep: wake it before allocating under it"
        );
    }
    drop(filled(&device, &pool, A, 8 * PAGE, 1));
    pool.wake_tags(&["weights"]).unwrap();
    arena.allocate(KIB).unwrap();
}

#[test]
fn a_frozen_arena_gets_back_even_its_freed_blocks() {
    let (device, pool) = pool_of(8);
    let graph = pool.arena();
    graph.freeze();
    let freed = span(&graph.allocate(3 * PAGE).unwrap());
    device.write(A, &freed, 1).unwrap();
    // SAFETY: nothing uses the blocks meanwhile.
    unsafe { pool.sleep(&[]) }.unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
    pool.wake().unwrap();
    device.read(A, &freed, 1).unwrap();
}

#[test]
fn a_wake_with_too_little_memory_takes_none_and_can_be_tried_again() {
    let (device, pool) = pool_of(8);
    let kept = filled(&device, &pool, A, 4 * PAGE, 1);
    let freed = filled(&device, &pool, A, 2 * PAGE, 2);
    // SAFETY: nothing uses the blocks meanwhile.
    unsafe { pool.sleep(&[]) }.unwrap();
    device.set_foreign_bytes(3 * PAGE);
    let report = out_of_memory(pool.wake());
    assert_eq!(
        (report.requested_bytes, report.remedy),
        (6 * PAGE, Remedy::FreeOutside(PAGE))
    );
    assert!(
        report.to_string().contains("Asleep: 12.00 MiB."),
        "{report}"
    );
    assert_eq!(pool.stats().held_bytes, 0);

    drop(freed);
    pool.wake().unwrap();
    assert_eq!(pool.stats().held_bytes, 4 * PAGE);
    device.read(A, &span(&kept), 1).unwrap();
}

#[test]
fn a_wake_succeeds_although_others_have_used_the_headroom() {
    let device = SimDevice::new(8 * PAGE);
    let pool = PagedPool::with_config(device.clone(), Config::new().headroom(2 * PAGE)).unwrap();
    let _block = pool.allocate(6 * PAGE).unwrap();
    device.set_foreign_bytes(2 * PAGE);
    // SAFETY: nothing uses the block meanwhile.
    unsafe { pool.sleep(&[]) }.unwrap();
    pool.wake().unwrap();
}

#[test]
fn a_sleep_that_cannot_be_done_changes_nothing() {
    let (device, pool) = pool_of(8);
    let block = filled(&device, &pool, A, 4 * PAGE, 1);
    device.set_host_capacity(512 * MIB + 3 * PAGE);
    // SAFETY: nothing uses the blocks meanwhile.
    let errors = unsafe { [pool.sleep(&["cahce"]), pool.sleep(&[])] };
    assert_eq!(
        errors.map(|outcome| outcome.unwrap_err().to_string()),
        [
            "there is no tag \"cahce\"",
            "out of host memory: saving needs 8.00 MiB more, and the host can spare 6.00 MiB"
        ]
    );
    assert_eq!(
        (pool.sleeping_tags().len(), pool.stats().host_bytes),
        (0, 0)
    );
    device.read(A, &span(&block), 1).unwrap();
}

#[test]
fn a_failure_at_any_call_of_a_sleep_and_a_wake_loses_nothing() {
    // A second failure close behind hits the recovery from the first.
    for second in [None, Some(1), Some(2), Some(3)] {
        let failures = at_every_call(|plan_failure| {
            let (device, pool) = pool_of(80);
            device.hold(A);
            // This block takes two batches, and its pages have been mapped elsewhere before.
            drop(pool.arena().allocate(2 * PAGE).unwrap());
            let large = filled(&device, &pool, A, 66 * PAGE, 1);
            let small = filled(&device, &pool, A, KIB, 2);
            let cache = pool.tagged("cache").allocate(2 * PAGE).unwrap();
            device.write(A, &span(&cache), 3).unwrap();
            plan_failure(&device, second);
            // SAFETY: nothing uses the blocks meanwhile.
            while let Err(error) = unsafe { pool.sleep(&["cache"]) } {
                assert!(matches!(error, Error::Device(_)), "{error}");
                if pool.sleeping_tags().is_empty() {
                    device.read(A, &span(&large), 1).unwrap();
                    device.read(A, &span(&cache), 3).unwrap();
                }
            }
            assert_eq!(pool.stats().held_bytes, 0);
            while pool.wake().is_err() {
                assert_eq!(pool.sleeping_tags().len(), 2);
            }
            let last_call = device.calls();
            device.clear_failures();
            device.read(A, &span(&large), 1).unwrap();
            device.read(A, &span(&small), 2).unwrap();
            device.write(A, &span(&cache), 3).unwrap();
            pool.trim_host().unwrap();
            assert_eq!(
                (pool.stats().held_bytes, pool.stats().host_bytes),
                (69 * PAGE, 0)
            );
            assert_counts_agree(&device, &pool);
            (device, last_call)
        });
        assert!(failures >= 7 * 67, "{failures}");
    }
}
