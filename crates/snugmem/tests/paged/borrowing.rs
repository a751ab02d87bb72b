//! Which idle pages a block borrows, and which go back first.

use snugmem::sim::SimDevice;
use snugmem::{Config, PagedPool};

use crate::{GIB, MIB, PAGE, SimPool, backed, out_of_memory, pool_of, pool_with, walled};

/// Which of the idle pages of these sizes are left by a block of `mib`, where a new page would
/// have `page` MiB.
fn left_by(mib: u64, idle: &[u64], page: u64) -> Vec<u64> {
    let device = SimDevice::new(16 * GIB);
    let pool = PagedPool::new(device.clone()).unwrap();
    let hint = pool.arena().allocate(128 * MIB).unwrap();
    let arenas = Vec::from_iter(idle.iter().map(|_| pool.arena()));
    let blocks = Vec::from_iter(arenas.iter().zip(idle).map(|(arena, mib)| {
        // With no more room than this, the page has the size of its block.
        device.set_foreign_bytes(16 * GIB - pool.stats().held_bytes - mib * MIB);
        arena.allocate(mib * MIB).unwrap()
    }));
    // From then on the limit decides the size of a page.
    out_of_memory(pool.allocate(MIB));
    drop(blocks);
    device.set_foreign_bytes(0);
    pool.set_limit(512 * page * MIB).unwrap();

    let made = pool.stats().device_allocations;
    let block = pool.allocate(mib * MIB).unwrap();
    assert_eq!(pool.stats().device_allocations, made);
    let segments = pool.segments().into_iter();
    let left = segments.filter(|it| ![hint.address(), block.address()].contains(&it.address));
    left.map(|segment| segment.size / MIB).collect()
}

#[test]
fn a_block_borrows_the_smallest_page_that_ends_it_or_else_the_largest() {
    let idle = [2, 4, 8, 16];
    assert_eq!(left_by(4, &idle, 16), [2, 8, 16]);
    assert_eq!(left_by(6, &idle, 16), [2, 4, 16]);
    assert_eq!(left_by(20, &idle, 16), [2, 8]);
    assert_eq!(left_by(22, &idle, 16), [2, 4]);
}

#[test]
fn a_page_that_would_pass_the_block_by_more_than_a_new_one_comes_last() {
    assert_eq!(left_by(8, &[2, 6, 12], 4), [2, 6]);
    assert_eq!(left_by(8, &[2, 6, 14], 4), [14]);
    assert_eq!(left_by(2, &[14, 16], 4), [16]);
}

/// Three idle pages, at pages 0, 2 and 4 of the range, each below a live one.
fn with_three_idle_pages(action: impl Fn(&SimPool)) -> Vec<(u64, u64)> {
    let (_, pool) = pool_of(64);
    let (holes, _walls) = walled(&pool, &[1, 1, 1]);
    let base = holes[0].address();
    drop(holes);
    action(&pool);
    backed(&pool, base)
}

#[test]
fn the_highest_idle_pages_are_borrowed_first() {
    let segments = with_three_idle_pages(|pool| drop(pool.allocate(2 * PAGE).unwrap()));
    assert_eq!(segments, [(0, 2), (3, 1), (5, 3)]);
}

#[test]
fn a_lower_limit_gives_back_the_highest_idle_pages_and_no_more() {
    let under = |pages| with_three_idle_pages(|pool| pool.set_limit(pages * PAGE).unwrap());
    assert_eq!(under(6), [(0, 6)]);
    assert_eq!(under(5), [(0, 4), (5, 1)]);
    assert_eq!(under(0), [(1, 1), (3, 1), (5, 1)]);
}

#[test]
fn a_page_that_is_mapped_twice_is_kept_longest() {
    let (_, pool) = pool_with(Config::new().page_size(PAGE));
    let lent = pool.arena().allocate(PAGE).unwrap();
    let low = pool.allocate(PAGE).unwrap();
    drop(lent);
    let (base, high) = (low.address(), pool.allocate(PAGE).unwrap());
    drop((low, high));
    pool.set_limit(PAGE).unwrap();
    assert_eq!(backed(&pool, base), [(1, 1)]);
}

#[test]
fn the_pages_of_a_hole_that_could_not_be_backed_stay_idle() {
    let (device, pool) = pool_of(4);
    let [low, bare, high] = [2, 1, 1].map(|pages| pool.allocate(pages * PAGE).unwrap());
    drop(bare);
    pool.trim().unwrap();
    drop((low, high));
    device.set_foreign_bytes(PAGE);
    out_of_memory(pool.allocate(4 * PAGE));
    assert_eq!(pool.trim(), Ok(3 * PAGE));
}
