//! What happens at the limit, and when the device is full.

use snugmem::sim::SimDevice;
use snugmem::{Config, PagedPool};

use crate::{A, B, KIB, MIB, PAGE, filled, on, out_of_memory, pool_of, span};

#[test]
fn out_of_memory_gives_the_state_of_the_pool() {
    let device = SimDevice::new(64 * MIB);
    let pool = PagedPool::with_config(device.clone(), Config::new().limit(16 * MIB)).unwrap();
    let kept = filled(&device, &pool, A, 5 * MIB, 1);
    device.hold(B);
    drop(filled(&device, &pool, B, 3 * MIB, 2));
    pool.poll();

    let report = out_of_memory(pool.allocate(12 * MIB));
    assert_eq!(report.requested_bytes, 12 * MIB);
    assert_eq!(report.live_bytes, 5 * MIB);
    assert_eq!(report.pending_bytes, 3 * MIB);
    assert_eq!(report.held_bytes, 8 * MIB);
    assert_eq!(report.limit_bytes, Some(16 * MIB));
    assert_eq!(
        report.to_string(),
        "out of memory: asked for 12.00 MiB with 5.00 MiB live, 3.00 MiB pending and \
         8.00 MiB held, under a limit of 16.00 MiB. Outside the pool: 0 B. \
         Tag \"default\": 5.00 MiB in 1 block. To serve it, raise the limit to 64MiB."
    );
    assert_eq!(pool.stats().waits, 0, "no wait could have made room");

    let _rest = filled(&device, &pool, A, 11 * MIB, 3);
    device.read(A, &span(&kept), 1).unwrap();
}

#[test]
fn a_full_device_is_treated_as_the_limit() {
    let (device, pool) = pool_of(16);
    device.set_foreign_bytes(12 * PAGE);
    device.hold(A);
    drop(filled(&device, &pool, A, KIB, 1));
    drop(filled(&device, &pool, A, 2 * PAGE, 2));

    // This takes waiting, and the page of the small blocks.
    let block = filled(&device, &pool, B, 4 * PAGE, 3);
    assert!(pool.stats().waits > 0);
    assert_eq!(out_of_memory(pool.allocate(KIB)).held_bytes, 4 * PAGE);
    drop(block);
    assert_eq!(out_of_memory(pool.allocate(5 * PAGE)).held_bytes, 4 * PAGE);

    device.set_foreign_bytes(0);
    drop(filled(&device, &pool, B, 16 * PAGE, 4));
}

#[test]
fn scattered_idle_pages_serve_one_block() {
    let (device, pool) = pool_of(8);
    let mut blocks: Vec<_> = (0..8)
        .map(|tag| (filled(&device, &pool, A, PAGE, tag), tag))
        .collect();
    blocks.retain(|(_, tag)| tag % 2 == 0);
    let _large = filled(&device, &pool, A, 4 * PAGE, 8);
    assert_eq!(pool.stats().device_allocations, 8);
    for (block, tag) in &blocks {
        device.read(A, &span(block), *tag).unwrap();
    }
}

#[test]
fn at_the_limit_a_loose_fit_that_needs_fewer_pages_is_taken() {
    for (spare_pages, is_at_top) in [(0, false), (0, true), (1, false), (1, true)] {
        let (device, pool) = pool_of(128);
        let allocate = |bytes| pool.allocate(on(A, bytes)).unwrap();
        // Many holes of whole slots fit better than the room that starts in the middle of a page.
        let (holes, _walls): (Vec<_>, Vec<_>) = (0..20)
            .map(|_| (allocate(2 * PAGE), allocate(PAGE)))
            .unzip();
        let half = allocate(MIB);
        let _last_wall = (!is_at_top).then(|| (allocate(MIB + 2 * PAGE), allocate(PAGE)).1);
        drop(holes);
        pool.trim().unwrap();
        device.set_foreign_bytes((128 - spare_pages) * PAGE - pool.stats().held_bytes);
        let block = filled(&device, &pool, A, MIB + spare_pages * PAGE, 1);
        assert_eq!(block.address(), half.address() + MIB);
    }
}
