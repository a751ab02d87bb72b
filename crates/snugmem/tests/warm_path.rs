//! A step that repeats calls neither the driver nor the heap. This replaces the global allocator,
//! so it is a binary of its own.

#![cfg(feature = "sim")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use snugmem::sim::SimDevice;
use snugmem::{PagedPool, Request, Stream};

const MIB: u64 = 1 << 20;

thread_local! {
    static HEAP_CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same, and `System` made the allocation.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

/// Warms a pool up with `step` on a busy stream, and asserts that repeats are then free.
fn assert_warm(step: impl Fn(&PagedPool<SimDevice>, Stream)) {
    let (device, stream) = (SimDevice::unlimited(), Stream::new(1));
    let pool = PagedPool::new(device.clone()).unwrap();
    device.hold(stream);
    let calls = || (HEAP_CALLS.get(), device.calls());
    let cold = calls();
    for _ in 0..3 {
        step(&pool, stream);
        device.advance(stream, 0);
    }
    let warm = calls();
    assert!(warm.0 > cold.0 && warm.1 > cold.1);
    (0..100).for_each(|_| step(&pool, stream));
    assert_eq!(calls(), warm);
}

const SIZES: [u64; 8] = [1, 700, 4096, 200_000, MIB, 3 * MIB + 5, 64 * MIB, 500 * MIB];

#[test]
fn blocks_on_backed_addresses() {
    assert_warm(|pool, stream| {
        drop(SIZES.map(|bytes| pool.allocate(Request::new(bytes).stream(stream)).unwrap()));
    });
}

#[test]
fn raw_blocks_on_backed_addresses() {
    assert_warm(|pool, stream| {
        let allocate = |bytes| pool.allocate_raw(Request::new(bytes).stream(stream));
        for address in SIZES.map(allocate) {
            pool.free_raw(address.unwrap()).unwrap();
        }
    });
}

#[test]
fn pages_that_move_between_slots_where_they_are_mapped() {
    assert_warm(|pool, stream| {
        let allocate = |bytes| pool.allocate(Request::new(bytes).stream(stream)).unwrap();
        let (low, _wall) = (allocate(40 * MIB), allocate(20 * MIB));
        drop(low);
        drop(allocate(60 * MIB));
        assert_eq!(pool.stats().held_bytes, 80 * MIB);
    });
}
