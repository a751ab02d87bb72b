//! Where the pool's memory is, and who can reach it.

use snugmem::Config;

use crate::{KIB, MIB, PAGE, pool_of, pool_with};

#[test]
fn segments_are_the_runs_of_pages_in_address_order() {
    let (_, pool) = pool_with(Config::new().page_size(PAGE).limit(8 * PAGE).spill(PAGE));
    let arena = pool.arena();
    let other = arena.allocate(PAGE).unwrap();
    let [low, hole, high] = [3, 1, 2].map(|pages| pool.allocate(pages * PAGE).unwrap());
    drop(hole);
    pool.trim().unwrap();
    let small = pool.allocate(KIB).unwrap();
    let spilled = pool.allocate(2 * PAGE).unwrap();

    let segments = pool.segments().into_iter();
    let found = Vec::from_iter(segments.map(|it| (it.address, it.size / PAGE, it.is_small)));
    let expected = [
        (other.address(), 1, false),
        (low.address(), 3, false),
        (high.address(), 2, false),
        (small.address(), 1, true),
        (spilled.address(), 2, false),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_peer_is_granted_the_ranges_of_now_and_later_once() {
    let (device, pool) = pool_of(8);
    let earlier = pool.allocate(PAGE).unwrap();
    pool.grant_access(1).unwrap();
    let later = pool.allocate(KIB).unwrap();
    for block in [earlier, later] {
        let is_open = [1, 2].map(|peer| device.is_open_to(peer, block.address()));
        assert_eq!(is_open, [true, false]);
    }
    let calls = device.calls();
    pool.grant_access(1).unwrap();
    assert_eq!(device.calls(), calls);
}

#[test]
fn a_blocks_resource_is_at_its_address() {
    let (_, pool) = pool_of(8);
    for block in [KIB, KIB, MIB, PAGE].map(|bytes| pool.allocate(bytes).unwrap()) {
        assert_eq!(block.resource().unwrap().address(), block.address());
    }
}
