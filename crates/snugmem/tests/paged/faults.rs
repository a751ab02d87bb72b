//! A failure at any driver call leaves the pool whole.

use snugmem::sim::SimDevice;
use snugmem::{Error, IoError};

use crate::{
    A, B, KIB, PAGE, SimBlock, SimPool, assert_clean, assert_counts_agree, filled, on, pool_of,
    span,
};

/// A pool with idle pages of both kinds, some mapped twice, around two live blocks.
struct Scene {
    device: SimDevice,
    pool: SimPool,
    kept: [(SimBlock, u64); 2],
}

impl Scene {
    fn new() -> Self {
        let (device, pool) = pool_of(10);
        drop(filled(&device, &pool, A, KIB, 1));
        let low = filled(&device, &pool, A, 2 * PAGE, 2);
        let wall = filled(&device, &pool, A, PAGE, 3);
        drop(low);
        let high = filled(&device, &pool, A, 3 * PAGE, 4);
        let other = filled(&device, &pool, A, PAGE, 5);
        drop(high);
        Self {
            device,
            pool,
            kept: [(wall, 3), (other, 5)],
        }
    }

    /// Checks that the live blocks are intact, and that all the rest of the device can be had.
    fn check_and_end(self) {
        let Self { device, pool, kept } = self;
        assert_counts_agree(&device, &pool);
        assert_eq!(pool.stats().live_bytes, 2 * PAGE);
        drop(filled(&device, &pool, B, 8 * PAGE, 6));
        for (block, tag) in &kept {
            device.read(A, &span(block), *tag).unwrap();
        }
        pool.trim().unwrap();
        assert_eq!(pool.stats().held_bytes, 2 * PAGE);
        drop((kept, pool));
        assert_clean(&device);
    }
}

/// Runs `action` once for each of its driver calls, with that call failing. Returns the errors.
fn fail_each_call(
    fail: impl Fn(&SimDevice, u64),
    action: impl Fn(&SimPool) -> Result<(), Error>,
) -> Vec<Error> {
    let scene = Scene::new();
    let before = scene.device.calls();
    action(&scene.pool).unwrap();
    let errors = (1..=scene.device.calls() - before).filter_map(|call| {
        let scene = Scene::new();
        fail(&scene.device, call);
        let outcome = action(&scene.pool);
        scene.check_and_end();
        outcome.err()
    });
    errors.collect()
}

fn allocate_the_rest(pool: &SimPool) -> Result<(), Error> {
    let held = pool.stats().held_bytes;
    let outcome = pool.allocate(on(B, 8 * PAGE)).map(drop);
    assert!(outcome.is_ok() || pool.stats().held_bytes <= held);
    outcome
}

#[test]
fn a_block_of_many_pages_can_fail_at_any_call() {
    let errors = fail_each_call(SimDevice::fail_call, allocate_the_rest);
    assert!(errors.len() >= 10, "{errors:?}");
    assert!(
        errors
            .iter()
            .all(|error| matches!(error, Error::Device(IoError::Driver(_))))
    );
}

#[test]
fn trim_can_fail_at_any_call() {
    let errors = fail_each_call(SimDevice::fail_call, |pool| pool.trim().map(drop));
    assert!(errors.len() >= 8, "{errors:?}");
    assert!(
        errors
            .iter()
            .all(|error| matches!(error, Error::Device(IoError::Driver(_))))
    );
}

#[test]
fn a_driver_with_no_room_for_a_range_a_page_or_a_mapping_is_out_of_memory() {
    // A range is halved for as long as the block would fit.
    for calls in [1..=11, 2..=2, 3..=3] {
        let (device, pool) = pool_of(8);
        for call in calls {
            device.fail_call_with(call, IoError::OutOfMemory { size: PAGE });
        }
        crate::out_of_memory(pool.allocate(PAGE));
        assert_eq!(pool.stats().held_bytes, 0);
        drop(filled(&device, &pool, A, 8 * PAGE, 1));
    }
}

#[test]
fn a_free_whose_fence_fails_keeps_the_block_pending() {
    let (device, pool) = pool_of(2);
    let block = filled(&device, &pool, A, PAGE, 1);
    device.hold(B);
    block.record_use(B).unwrap();
    device.read(B, &span(&block), 1).unwrap();
    device.fail_call(1);
    drop(block);
    assert_eq!(pool.stats().pending_bytes, PAGE);
    drop(filled(&device, &pool, A, 2 * PAGE, 2));
    assert_eq!(pool.stats().waits, 1);
}

#[test]
fn a_drop_that_cannot_fence_waits_for_the_whole_device() {
    let (device, pool) = pool_of(2);
    device.hold(A);
    drop(filled(&device, &pool, A, PAGE, 1));
    device.fail_call(1);
    drop(pool);
    assert_eq!(device.usage().barriers, 1);
    assert_clean(&device);
}
