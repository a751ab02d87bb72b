//! How many addresses there are, and when the pool spends them to save memory.

use snugmem::{Config, Error, IoError, Request};

use crate::{A, GIB, MIB, PAGE, SimBlock, SimPool, on, out_of_memory, pool_of, pool_with, span};

/// How many GiB of addresses `allocate` has, by the blocks that it can align to one.
fn gib_of_addresses(allocate: impl Fn(Request) -> Result<SimBlock, Error>) -> usize {
    let request = Request::new(PAGE).align(GIB);
    let blocks = Vec::from_iter(std::iter::from_fn(|| allocate(request).ok()));
    out_of_memory(allocate(request));
    blocks.len()
}

#[test]
fn large_blocks_have_sixteen_times_the_device_and_in_an_arena_twice() {
    let pool = || pool_of(4 * GIB / PAGE).1;
    let (main, arena) = (pool(), pool().arena());
    assert_eq!(gib_of_addresses(|request| main.allocate(request)), 64);
    assert_eq!(gib_of_addresses(|request| arena.allocate(request)), 8);
}

#[test]
fn a_range_that_the_driver_refuses_is_halved_and_the_rest_reserved_later() {
    let (device, pool) = pool_of(4 * GIB / PAGE);
    for call in [1, 2] {
        device.fail_call_with(call, IoError::OutOfMemory { size: GIB });
    }
    drop(pool.allocate(PAGE).unwrap());
    let space = &pool.segments()[0].space;
    assert_eq!(space.end - space.start, 16 * GIB + PAGE);
    assert_eq!(gib_of_addresses(|request| pool.allocate(request)), 64);
}

#[test]
fn a_size_or_an_alignment_that_a_range_might_lack_is_refused() {
    let (_, pool) = pool_of(8);
    let outcome = pool.allocate(Request::new(MIB).align(2 * GIB));
    assert!(matches!(outcome, Err(Error::BadAlignment { .. })));
    let outcome = pool.allocate(u64::MAX);
    assert!(matches!(outcome, Err(Error::TooLarge { max, .. }) if max == 8 << 40));
}

/// A pool at its limit, with bare holes of these MiB that each lie below a block of 4 MiB. Its one
/// idle page has 16 MiB, and was last used on `A`.
fn with_holes(holes: &[u64], is_busy: bool) -> (SimPool, Vec<SimBlock>) {
    let (device, pool) = pool_with(Config::new().page_size(16 * MIB));
    // The limit cuts each page to its block.
    let allow = |mib| pool.set_limit(pool.stats().held_bytes + mib * MIB).unwrap();
    let exact = |mib| {
        allow(mib);
        pool.allocate(mib * MIB).unwrap()
    };
    let (holes, walls): (Vec<_>, _) = holes.iter().map(|&mib| (exact(mib), exact(4))).unzip();
    drop(holes);
    pool.trim().unwrap();
    allow(16);
    if is_busy {
        device.hold(A);
    }
    let idle = pool.arena().allocate(on(A, 16 * MIB)).unwrap();
    device.write(A, &span(&idle), 1).unwrap();
    (pool, walls)
}

#[test]
fn a_busy_page_that_fits_no_hole_goes_to_the_top_until_the_range_is_twice_what_is_held() {
    let (pool, walls) = with_holes(&[12; 3], true);
    let block = pool.allocate(on(A, 12 * MIB)).unwrap();
    assert_eq!(block.address(), walls[2].address() + 4 * MIB);
    let stats = pool.stats();
    assert_eq!((stats.held_bytes, stats.waits), (28 * MIB, 0));

    // Otherwise the page goes back, and one is made that fits.
    for (holes, is_busy) in [(3, false), (4, true)] {
        let (pool, walls) = with_holes(&vec![12; holes], is_busy);
        let block = pool.allocate(on(A, 12 * MIB)).unwrap();
        assert_eq!(block.address(), walls[0].address() - 12 * MIB);
        let stats = pool.stats();
        let held = (4 * holes as u64 + 12) * MIB;
        assert_eq!((stats.held_bytes, stats.waits), (held, is_busy.into()));
    }
}

#[test]
fn a_hole_that_an_idle_page_fits_is_cheaper_than_a_tighter_one() {
    let (pool, walls) = with_holes(&[8, 16], false);
    pool.set_limit(GIB).unwrap();
    let block = pool.allocate(8 * MIB).unwrap();
    assert_eq!(block.address(), walls[0].address() + 4 * MIB);
    assert_eq!(pool.stats().held_bytes, 24 * MIB);
}

#[test]
fn without_an_allowance_a_full_device_costs_no_range_for_spills() {
    let (device, pool) = pool_of(8);
    device.set_foreign_bytes(8 * PAGE);
    out_of_memory(pool.allocate(4 * PAGE));
    assert_eq!(device.ranges(), 1);
}

#[test]
fn a_thousand_arenas_take_few_addresses_and_each_can_still_fill_the_device() {
    let (device, pool) = pool_of(140 * GIB / PAGE);
    let arenas = Vec::from_iter((0..1000).map(|_| pool.arena()));
    let mut blocks = Vec::new();
    for arena in &arenas {
        blocks.extend([1, PAGE].map(|bytes| arena.allocate(bytes).unwrap()));
    }
    let spaces = pool.segments().into_iter().map(|it| it.space);
    let reserved: u64 = spaces.map(|space| space.end - space.start).sum();
    assert!(reserved < 32 << 40, "{} TiB", reserved >> 40);

    blocks.clear();
    let last = arenas.last().unwrap();
    blocks.extend((0..14).map(|_| last.allocate(on(A, 10 * GIB - PAGE)).unwrap()));
    for (tag, block) in (0..).zip(&blocks) {
        device.write(A, &span(block), tag).unwrap();
    }
    pool.check_invariants();
}
