//! Arenas share the limit and idle pages, and a frozen one lends nothing.

use crate::{A, B, KIB, PAGE, assert_clean, filled, on, out_of_memory, pool_of, span};

#[test]
fn arenas_share_idle_pages_but_not_a_page_in_use() {
    let (device, pool) = pool_of(1);
    let arena = pool.arena();
    let block = arena.allocate(KIB).unwrap();
    out_of_memory(pool.allocate(KIB));
    drop(block);
    drop(filled(&device, &pool, A, KIB, 1));
    assert_eq!(pool.stats().device_allocations, 1);
}

#[test]
fn a_frozen_arena_keeps_its_freed_addresses_until_it_thaws() {
    let (device, pool) = pool_of(4);
    let arena = pool.arena();
    arena.freeze();
    let captured = span(&arena.allocate(on(A, 2 * PAGE)).unwrap());
    device.write(A, &captured, 1).unwrap();

    assert_eq!(pool.trim(), Ok(0));
    drop(filled(&device, &pool, A, 2 * PAGE, 2));
    out_of_memory(pool.allocate(on(A, 3 * PAGE)));
    device.read(B, &captured, 1).unwrap();
    assert_eq!(
        arena.allocate(on(A, PAGE)).unwrap().address(),
        captured.address()
    );

    arena.thaw();
    drop(filled(&device, &pool, A, 4 * PAGE, 3));
}

#[test]
fn a_frozen_arena_takes_no_page_with_unfinished_work() {
    let (device, pool) = pool_of(1);
    device.hold(A);
    drop(filled(&device, &pool, A, PAGE, 1));
    let arena = pool.arena();
    arena.freeze();
    let block = arena.allocate(on(A, PAGE)).unwrap();
    // A graph can be replayed on any stream.
    device.write(B, &span(&block), 2).unwrap();
}

#[test]
fn blocks_outlive_their_arena_and_closed_arenas_do_not_pile_up() {
    let (device, pool) = pool_of(2);
    let survivor = pool.arena().allocate(on(A, PAGE)).unwrap();
    device.write(A, &span(&survivor), 0).unwrap();
    for tag in 1..100 {
        let arena = pool.arena();
        arena.freeze();
        let block = arena.allocate(on(A, PAGE)).unwrap();
        device.write(A, &span(&block), tag).unwrap();
    }
    assert_eq!(device.ranges(), 2);
    device.read(A, &span(&survivor), 0).unwrap();
    drop((survivor, pool));
    assert_clean(&device);
}

#[test]
fn a_freeze_keeps_nothing_that_was_freed_before_it() {
    for is_same_arena in [false, true] {
        let (_, pool) = pool_of(512);
        let mut arena = pool.arena();
        drop(arena.allocate(400 * PAGE).unwrap());
        if !is_same_arena {
            drop(arena);
            arena = pool.arena();
        }
        arena.freeze();
        drop(arena.allocate(PAGE).unwrap());
        drop(pool.allocate(511 * PAGE).unwrap());
        out_of_memory(pool.allocate(512 * PAGE));
    }
}
