//! The paged pool, through its public API.

#![cfg(feature = "sim")]

mod allowance;
mod arenas;
mod bad_input;
mod borrowing;
mod busy;
mod choice;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod fixed_addresses;
#[cfg(all(feature = "host", target_os = "linux"))]
mod host;
mod host_pages;
mod lag;
mod layout;
mod limits;
mod loads;
mod model;
mod page_sizes;
mod random;
mod ranges;
mod room;
mod sabotage;
#[path = "../common/random.rs"]
mod seeded;
mod shared_pages;
mod shortage;
mod simulated;
mod sleep;
mod spill;
mod streams;
mod tampered;
mod tiers;
mod waiting;
mod waking;

use common::{A, B, KIB, MIB, PAGE, assert_clean, on, out_of_memory};
use simulated::{SimBlock, SimPool, assert_counts_agree, span};
use snugmem::sim::SimDevice;
use snugmem::{Config, PagedPool, Stream, VirtualMemory};

const C: Stream = Stream::new(3);
const GIB: u64 = 1 << 30;

/// A device with room for `pages` pages, and a pool that may fill it.
fn pool_of(pages: u64) -> (SimDevice, SimPool) {
    let device = SimDevice::new(pages * PAGE);
    (device.clone(), pool_on(device))
}

fn pool_on<D: VirtualMemory + 'static>(device: D) -> PagedPool<D> {
    PagedPool::with_config(device, Config::new().page_size(PAGE)).unwrap()
}

/// A device that never fills up, and a pool with these settings.
fn pool_with(config: Config) -> (SimDevice, SimPool) {
    let device = SimDevice::unlimited();
    let pool = PagedPool::with_config(device.clone(), config).unwrap();
    (device, pool)
}

/// Ends the pool's first load, so that blocks share pages. It leaves one page of 2 MiB in use.
fn end_load(pool: &SimPool) {
    let arena = pool.arena();
    arena.allocate_raw(300 * KIB).unwrap();
    (0..2).for_each(|_| drop(arena.allocate(300 * KIB).unwrap()));
}

/// Blocks of so many pages, and a block of one page above each, which keeps their holes apart.
fn walled(pool: &SimPool, pages: &[u64]) -> (Vec<SimBlock>, Vec<SimBlock>) {
    let allocate = |pages| pool.allocate(pages * PAGE).unwrap();
    pages.iter().map(|&it| (allocate(it), allocate(1))).unzip()
}

/// The start and the size of each segment, in pages from `base`.
fn backed(pool: &SimPool, base: u64) -> Vec<(u64, u64)> {
    let segments = pool.segments().into_iter();
    Vec::from_iter(segments.map(|it| ((it.address - base) / PAGE, it.size / PAGE)))
}

/// Allocates a block, and queues work on its stream that fills it with `tag`.
#[track_caller]
fn filled(device: &SimDevice, pool: &SimPool, stream: Stream, bytes: u64, tag: u64) -> SimBlock {
    let block = pool.allocate(on(stream, bytes)).unwrap();
    device.write(stream, &span(&block), tag).unwrap();
    block
}

/// Runs `case` with a failure planned at its first driver call, then at its second, and so on,
/// until it ends before the failure. It may ask for a second one, some calls later. Returns how
/// many runs had a failure.
fn at_every_call(
    mut case: impl FnMut(&dyn Fn(&SimDevice, Option<u64>)) -> (SimDevice, u64),
) -> u64 {
    let mut nth = 0;
    loop {
        nth += 1;
        let planned = std::cell::Cell::new(0);
        let (device, last_call) = case(&|device, second| {
            device.fail_call(nth);
            second.inspect(|later| device.fail_call(nth + later));
            planned.set(device.calls() + nth);
        });
        assert_clean(&device);
        if planned.get() > last_call {
            return nth - 1;
        }
    }
}
