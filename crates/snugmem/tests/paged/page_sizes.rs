//! How large new pages are.

use snugmem::sim::SimDevice;
use snugmem::{Config, DeviceSpan, PagedPool, Stream};

use crate::{GIB, KIB, MIB, PAGE, SimPool, end_load, out_of_memory, pool_with};

/// How many pages are made for a block of `bytes`, and their size in MiB.
fn pages_for(pool: &SimPool, bytes: u64) -> (u64, u64) {
    let before = pool.stats();
    let _block = pool.allocate(bytes).unwrap();
    let after = pool.stats();
    (
        after.device_allocations - before.device_allocations,
        (after.held_bytes - before.held_bytes) / MIB,
    )
}

fn default_pool() -> SimPool {
    let (_, pool) = pool_with(Config::new());
    end_load(&pool);
    pool
}

#[test]
fn a_small_block_has_a_small_page() {
    assert_eq!(pages_for(&default_pool(), 256 * KIB), (1, 2));
    assert_eq!(pages_for(&default_pool(), 256 * KIB + 1), (1, 4));
}

#[test]
fn first_pages_are_an_eighth_of_the_block_and_from_4_to_16_mib() {
    for (mib, pages) in [(16, 4), (32, 8), (64, 8), (96, 12), (128, 8), (256, 16)] {
        assert_eq!(pages_for(&default_pool(), mib * MIB), (pages, mib));
    }
}

#[test]
fn only_the_blocks_of_the_first_256_mib_hint_at_the_size() {
    for (earlier, pages) in [(7, 12), (8, 24), (9, 24)] {
        let pool = default_pool();
        let _blocks = Vec::from_iter((0..earlier).map(|_| pool.allocate(32 * MIB).unwrap()));
        assert_eq!(pages_for(&pool, 96 * MIB), (pages, 96));
    }
}

#[test]
fn a_trim_that_leaves_under_256_mib_forgets_the_hint() {
    for (kept, page) in [(240, 4), (256, 16), (272, 16)] {
        let pool = default_pool();
        let _kept = pool.allocate(kept * MIB).unwrap();
        pool.trim().unwrap();
        end_load(&pool);
        assert_eq!(pages_for(&pool, MIB), (1, page));
    }
}

#[test]
fn pages_grow_with_the_job() {
    // With the new block, the second job has 208 pages of 32 MiB.
    for (live, pages) in [(6608 * MIB, 2), (6624 * MIB, 1)] {
        let pool = default_pool();
        let _live = pool.allocate(live).unwrap();
        assert_eq!(pages_for(&pool, 32 * MIB), (pages, 32));
    }
}

#[test]
fn pages_are_small_beside_a_limit_that_a_request_has_met() {
    for (limit, is_met, pages) in [
        (8 * GIB - 1, false, 8),
        (8 * GIB - 1, true, 16),
        (8 * GIB, true, 8),
    ] {
        let device = SimDevice::new(16 * GIB);
        let pool = PagedPool::with_config(device.clone(), Config::new().limit(limit)).unwrap();
        end_load(&pool);
        if is_met {
            device.set_foreign_bytes(16 * GIB - PAGE);
            out_of_memory(pool.allocate(MIB));
            device.set_foreign_bytes(0);
        }
        assert_eq!(pages_for(&pool, 128 * MIB), (pages, 128));
    }
}

#[test]
fn with_an_allowance_they_are_small_beside_what_the_device_can_give() {
    for (spill, pages) in [(0, 8), (PAGE, 16)] {
        let device = SimDevice::new(16 * GIB);
        device.set_foreign_bytes(10 * GIB);
        let pool = PagedPool::with_config(device, Config::new().spill(spill)).unwrap();
        end_load(&pool);
        assert_eq!(pages_for(&pool, 128 * MIB), (pages, 128));
    }
}

#[test]
fn pages_of_up_to_16_mib_are_doubled_deep_inside_a_block() {
    for (mib, pages) in [(496, 31), (512, 31), (1024, 16 + 17 + 14), (7168, 224)] {
        assert_eq!(pages_for(&default_pool(), mib * MIB), (pages, mib));
    }
}

#[test]
fn a_chosen_size_holds_for_a_block_of_any_size() {
    for mib in [2, 6, 16] {
        let (_, pool) = pool_with(Config::new().page_size(mib * MIB));
        assert_eq!(pages_for(&pool, 40 * mib * MIB), (40, 40 * mib));
    }
}

#[test]
fn the_last_of_many_pages_is_cut_if_it_would_make_a_wasteful_peak() {
    for (mib, pages) in [(282, (15, 300)), (302, (16, 302)), (318, (16, 320))] {
        let (_, pool) = pool_with(Config::new().page_size(20 * MIB));
        assert_eq!(pages_for(&pool, mib * MIB), pages);
    }
}

#[test]
fn a_page_is_cut_to_the_hole_that_it_lies_in() {
    for (mib, pages) in [(1, (1, 8)), (8, (1, 8)), (10, (2, 12)), (12, (2, 12))] {
        let pool = default_pool();
        let [_below, hole, _above] = [4, 12, 256].map(|mib| pool.allocate(mib * MIB).unwrap());
        drop(hole);
        pool.trim().unwrap();
        assert_eq!(pages_for(&pool, mib * MIB), pages);
    }
}

#[test]
fn a_page_is_cut_to_the_block_at_the_limit() {
    let (_, pool) = pool_with(Config::new().page_size(16 * MIB).limit(26 * MIB));
    assert_eq!(pages_for(&pool, 21 * MIB), (2, 22));
}

#[test]
fn after_a_trim_an_earlier_peak_excuses_no_waste() {
    let pool = default_pool();
    drop(pool.allocate(4096 * MIB).unwrap());
    let before = pool.stats();
    pool.trim().unwrap();
    // The small blocks cannot use the large block's idle pages, which must go back.
    drop(pool.allocate(256 * MIB).unwrap());
    let _small = Vec::from_iter((0..1024).map(|_| pool.allocate(MIB / 4).unwrap()));
    let stats = pool.stats();
    assert!(stats.held_bytes < 300 * MIB);
    assert_eq!(
        [stats.peak_live_bytes, stats.peak_held_bytes],
        [before.peak_live_bytes, before.peak_held_bytes]
    );
}

#[test]
fn a_busy_job_that_has_grown_wastefully_gets_smaller_pages() {
    let pages = |is_busy: bool| {
        let (device, pool) = pool_with(Config::new());
        end_load(&pool);
        let _first = pool.allocate(256 * MIB).unwrap();
        let after_a_free = |_| {
            end_load(&pool);
            pool.allocate(6 * MIB).ok()
        };
        let mut blocks = Vec::from_iter((0..64).map(after_a_free));
        blocks.iter_mut().step_by(2).for_each(|it| *it = None);
        let _second = pool.allocate(256 * MIB).unwrap();
        let temporary = pool.allocate(KIB).unwrap();
        if is_busy {
            device.hold(Stream::DEFAULT);
        }
        let span = DeviceSpan::new(temporary.address(), KIB);
        device.write(Stream::DEFAULT, &span, 1).unwrap();
        drop(temporary);
        let (pages, _) = pages_for(&pool, 128 * MIB);
        device.finish(Stream::DEFAULT);
        pages
    };
    assert_eq!([false, true].map(pages), [4, 8]);
}
