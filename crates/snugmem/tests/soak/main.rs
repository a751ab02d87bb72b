//! A job that goes on and on makes nothing grow. This replaces the global allocator, so it is a
//! binary of its own. `SNUGMEM_SOAK_EVENTS` sets how many allocations and frees each test makes.

#![cfg(feature = "sim")]

#[path = "../common/mod.rs"]
#[expect(dead_code, reason = "the soak needs only part of it")]
mod common;
#[path = "../common/heap.rs"]
mod heap;
mod job;
#[path = "../common/random.rs"]
mod random;
mod subject;

use common::{MIB, assert_clean};
use job::Job;
use snugmem::sim::SimDevice;
use snugmem::{ChunkedManager, ChunkedPool, Config, PagedPool, Stats};
use subject::{Subject, WithArena};

const QUICK_EVENTS: u64 = 1_000_000;
/// The run is cut into this many parts, of which the first warms up and the second sets the level.
const PARTS: u64 = 5;
const EVENTS_PER_READING: u64 = 100;
/// A little over the job's live peak, so that requests must wait.
const LIMIT: u64 = 1152 * MIB;

const GAUGES: [&str; 6] = [
    "heap bytes",
    "held bytes",
    "spanned bytes",
    "ranges",
    "mappings",
    "fences",
];

/// The heap has the device's records as well as the pool's.
fn read_gauges(device: &SimDevice, heap_at_start: i64) -> [u64; GAUGES.len()] {
    [
        (heap::usage().bytes - heap_at_start) as u64,
        device.usage().held_bytes,
        device.spanned_bytes(),
        device.ranges() as u64,
        device.mappings() as u64,
        device.fences() as u64,
    ]
}

/// Tables follow the job's peaks, which chance raises ever more slowly. So a gauge may pass its
/// level by a quarter. A steady leak is three times as large in the last part as in the second.
fn soak<S: Subject>(name: &str, make: impl Fn(SimDevice) -> S) -> Stats {
    let events = std::env::var("SNUGMEM_SOAK_EVENTS");
    let events = events.map_or(QUICK_EVENTS, |text| text.parse().unwrap());
    let readings = events / PARTS / EVENTS_PER_READING;
    let (heap_at_start, device) = (heap::usage().bytes, SimDevice::unlimited());
    let mut job = Job::new(make(device.clone()), device.clone());
    let means = [(); PARTS as usize].map(|()| {
        let mut sums = [0; GAUGES.len()];
        for _ in 0..readings {
            (0..EVENTS_PER_READING).for_each(|_| job.step());
            for (sum, gauge) in sums.iter_mut().zip(read_gauges(&device, heap_at_start)) {
                *sum += gauge;
            }
        }
        sums.map(|sum| sum.div_ceil(readings))
    });
    let stats = job.end();
    assert_clean(&device);

    let rows: [_; GAUGES.len()] = std::array::from_fn(|at| (GAUGES[at], means.map(|it| it[at])));
    let table = rows.map(|(gauge, means)| format!("{gauge:>14} {means:12?}\n"));
    println!("{name}: means over {events} events\n{}", table.concat());
    for (gauge, [_, level, later @ ..]) in rows {
        assert!(
            later.iter().all(|&mean| mean <= level + level.div_ceil(4)),
            "growth in {gauge}"
        );
    }
    stats
}

#[test]
fn paged_pool() {
    soak("paged pool", |device| {
        WithArena::new(PagedPool::new(device).unwrap())
    });
}

#[test]
fn paged_pool_at_its_limit() {
    let stats = soak("paged pool at its limit", |device| {
        WithArena::new(PagedPool::with_config(device, Config::new().limit(LIMIT)).unwrap())
    });
    assert!(stats.waits > 0, "{stats:?}");
}

#[test]
fn chunked_pool() {
    soak("chunked pool", |device| ChunkedPool::new(device).unwrap());
}

#[test]
fn chunked_manager_at_its_limit() {
    let stats = soak("chunked manager at its limit", |device| {
        ChunkedManager::with_config(device, Config::new().limit(LIMIT)).unwrap()
    });
    assert!(stats.waits > 0 && stats.moved_bytes > 0, "{stats:?}");
}
