//! Very many streams that are busy at once, and consumers that have temporaries.

use snugmem::{Config, Stream};

use crate::{A, B, C, GIB, KIB, MIB, assert_clean, filled, on, pool_with};

#[test]
fn busy_streams_share_pages() {
    for bytes in [KIB, 300 * KIB, 3 * MIB] {
        let (device, pool) = pool_with(Config::new());
        for number in 1..=1000 {
            device.hold(Stream::new(number));
            drop(filled(&device, &pool, Stream::new(number), bytes, number));
        }
        assert!(pool.stats().held_bytes <= 1000 * bytes + 4 * MIB, "{bytes}");
        pool.check_invariants();
        drop(pool);
        assert_clean(&device);
    }
}

#[test]
fn a_request_asks_about_few_of_them_but_finds_each_in_turn() {
    let (device, pool) = pool_with(Config::new());
    for stream in (1..=1000).map(Stream::new) {
        device.hold(stream);
        drop(pool.allocate(on(stream, 2 * MIB)).unwrap());
    }
    device.finish(Stream::new(500));
    let before = pool.stats();
    let mut blocks = Vec::new();
    while pool.stats().pending_bytes >= 1000 * 2 * MIB || blocks.is_empty() {
        blocks.push(pool.allocate(2 * MIB).unwrap());
        assert!(blocks.len() <= 125);
    }
    assert!(pool.stats().fence_calls - before.fence_calls <= 12 * blocks.len() as u64);
}

#[test]
fn a_busy_consumer_reuses_its_own_room_before_a_better_fit() {
    let (device, pool) = pool_with(Config::new().page_size(2 * MIB));
    let [own, _wall, other, _second_wall, open, _third_wall] =
        [(A, 8), (C, 2), (B, 2), (C, 2), (C, 4), (C, 2)]
            .map(|(stream, mib)| pool.allocate(on(stream, mib * MIB)).unwrap());
    let address = own.address();
    device.hold(A);
    device.hold(B);
    drop((own, other, open));
    pool.poll();
    assert_eq!(pool.allocate(on(A, 4 * MIB)).unwrap().address(), address);
}

#[test]
fn new_pages_that_fill_small_gaps_are_paid_for_with_idle_ones() {
    let (_, pool) = pool_with(Config::new());
    let small = Vec::from_iter((0..400).map(|_| pool.allocate(6 * MIB).unwrap()));
    let _walls = Vec::from_iter(small.into_iter().step_by(2));
    pool.trim().unwrap();
    drop(pool.allocate(8 * GIB).unwrap());
    let before = pool.stats().peak_held_bytes;
    let _in_gaps = Vec::from_iter((0..200).map(|_| pool.allocate(6 * MIB).unwrap()));
    assert!(pool.stats().peak_held_bytes <= before + before / 100);
}
