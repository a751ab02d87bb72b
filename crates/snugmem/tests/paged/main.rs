//! The paged pool, through its public API.

#![cfg(feature = "sim")]

mod arenas;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod faults;
#[cfg(all(feature = "host", target_os = "linux"))]
mod host;
mod lag;
mod limits;
mod model;
mod random;
mod room;
mod sabotage;
mod shortage;
mod sleep;
mod spill;
mod streams;
mod tampered;

use common::{A, B, KIB, MIB, PAGE, assert_clean, on, out_of_memory};
use snugmem::sim::SimDevice;
use snugmem::{Block, Config, DeviceSpan, Paged, PagedPool, Stream, VirtualMemory};

const C: Stream = Stream::new(3);

type SimPool = PagedPool<SimDevice>;
type SimBlock = Block<Paged<SimDevice>>;

/// A device with room for `pages` pages, and a pool that may fill it.
fn pool_of(pages: u64) -> (SimDevice, SimPool) {
    let device = SimDevice::new(pages * PAGE);
    (device.clone(), pool_on(device))
}

fn pool_on<D: VirtualMemory + 'static>(device: D) -> PagedPool<D> {
    PagedPool::with_config(device, Config::new().page_size(PAGE)).unwrap()
}

fn span<D: VirtualMemory>(block: &Block<Paged<D>>) -> DeviceSpan {
    DeviceSpan::new(block.address(), block.size())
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

/// Asserts that the pool and the device have counted the same.
#[track_caller]
fn assert_counts_agree(device: &SimDevice, pool: &SimPool) {
    let (stats, usage) = (pool.stats(), device.usage());
    assert_eq!(stats.held_bytes, usage.held_bytes);
    assert_eq!(stats.peak_held_bytes, usage.peak_held_bytes);
    assert_eq!(stats.host_bytes, usage.host_bytes);
    assert_eq!(stats.device_allocations, usage.allocations);
    assert_eq!(stats.device_releases, usage.releases);
    assert_eq!((stats.maps, stats.unmaps), (usage.maps, usage.unmaps));
}
