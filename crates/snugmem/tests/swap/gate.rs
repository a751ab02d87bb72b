//! What a pass promises.

use snugmem::sim::{SimDevice, Violation};
use snugmem::{Config, Error, MemoryResource, PagedPool, Stream};

use crate::{A, B, Job, MIB, PAGE, on, span};

#[test]
fn a_job_of_three_times_the_device_keeps_its_contents() {
    let job = Job::new(8, 32);
    let blocks = [(); 12].map(|()| job.filled(2));
    (0..3).flat_map(|_| &blocks).for_each(|it| job.read([it]));
    let stats = job.pool.stats();
    assert_eq!(job.device.usage().peak_held_bytes, 8 * PAGE);
    assert!(stats.peak_swapped_bytes >= 16 * PAGE && stats.fetched_bytes >= 3 * 16 * PAGE);
    assert_eq!(stats.read_in_place_bytes, 0);
    drop(blocks);
    job.end();
}

#[test]
fn with_room_a_block_is_mapped_at_once_and_the_host_gives_nothing() {
    let job = Job::new(8, 32);
    let block = job.pool.allocate(8 * PAGE).unwrap();
    job.device.write(A, &span(&block), 1).unwrap();
    drop(job.pool.gate(A, [&block]).unwrap());
    assert_eq!(job.device.usage().peak_host_bytes, 0);
    drop(block);
    assert_eq!(job.pool.trim(), Ok(8 * PAGE));
    job.end();
}

#[test]
fn a_launch_that_is_wider_than_the_device_gets_the_rest_on_the_host() {
    let job = Job::new(8, 32);
    let blocks = [(); 3].map(|()| job.filled(4));
    job.read(&blocks);
    assert_eq!(job.pool.stats().read_in_place_bytes, 4 * PAGE);
    blocks.iter().for_each(|it| job.read([it]));
    assert_eq!(job.pool.stats().read_in_place_bytes, 4 * PAGE);
    drop(blocks);
    job.end();
}

#[test]
fn a_pass_never_waits_for_another() {
    let job = Job::new(4, 32);
    let blocks = [(); 2].map(|()| job.filled(4));
    let first = job.pool.gate(A, [&blocks[0]]).unwrap();
    job.read([&blocks[1]]);
    job.device
        .read(A, &span(&blocks[0]), blocks[0].address())
        .unwrap();
    drop((first, blocks));
    job.end();
}

#[test]
fn nor_does_it_wait_for_good_for_work_that_never_finishes() {
    let job = Job::new(4, 32);
    let blocks = [(); 2].map(|()| job.filled(4));
    job.device.hold(B);
    job.write(B, &blocks[0]);
    job.read([&blocks[1]]);
    assert_eq!(job.pool.stats().read_in_place_bytes, 4 * PAGE);
    job.device.finish(B);
    drop(blocks);
    job.end();
}

#[test]
fn a_block_that_is_kept_or_is_a_resources_needs_no_pass() {
    let job = Job::new(8, 32);
    let (kept, others) = (job.filled(2), [(); 6].map(|()| job.filled(2)));
    kept.keep_mapped().unwrap();
    let raw = MemoryResource::allocate_on(&job.pool, 2 * PAGE, 512, A).unwrap();
    let raw_span = snugmem::DeviceSpan::new(raw.device_address().unwrap(), 2 * PAGE);
    job.device.write(A, &raw_span, 1).unwrap();
    for other in &others {
        job.read([other]);
        job.device.read(A, &span(&kept), kept.address()).unwrap();
        job.device.read(A, &raw_span, 1).unwrap();
    }
    // SAFETY: it is this resource's, and its work has finished.
    unsafe { job.pool.deallocate(raw, 2 * PAGE, 512) }.unwrap();
    drop((kept, others));
    job.end();
}

#[test]
fn small_blocks_take_frames_from_large_ones_and_never_leave() {
    let job = Job::new(4, 32);
    let large = [(); 2].map(|()| job.filled(2));
    let small = [(); 8].map(|()| job.pool.allocate(MIB / 2).unwrap());
    for block in &small {
        job.device.write(A, &span(block), 1).unwrap();
    }
    large.iter().for_each(|it| job.read([it]));
    for block in &small {
        job.device.read(A, &span(block), 1).unwrap();
    }
    drop((small, large));
    job.end();
}

#[test]
fn a_frozen_arena_keeps_the_contents_of_its_freed_blocks() {
    let job = Job::new(4, 32);
    let arena = job.pool.arena();
    arena.freeze();
    let block = arena.allocate(2 * PAGE).unwrap();
    job.write(A, &block);
    drop(block);
    let others = [(); 3].map(|()| job.filled(4));
    let again = arena.allocate(2 * PAGE).unwrap();
    job.read([&again]);
    drop((again, arena, others));
    job.end();
}

#[test]
fn the_address_of_a_frozen_arenas_freed_block_still_names_it() {
    let device = SimDevice::new(4 * PAGE);
    let config = Config::new().page_size(PAGE).swap(32 * PAGE);
    let pool = PagedPool::with_config(device, config).unwrap();
    let (arena, gate) = (pool.arena(), pool.swap_gate().unwrap());
    arena.freeze();
    let start = arena.allocate(3 * PAGE).unwrap().address();
    drop(arena.allocate(PAGE).unwrap());
    let smaller = arena.allocate(2 * PAGE).unwrap();
    assert_eq!(smaller.address(), start);
    let named = gate.blocks_around(&[start + 8]);
    assert_eq!(named, [start..start + 2 * PAGE, start..start + 3 * PAGE]);
    drop((smaller, arena));
    assert_eq!(gate.blocks_around(&[start + 8]), []);
}

#[test]
fn work_that_was_queued_before_a_free_never_finds_other_bytes_there() {
    let job = Job::new(2, 32);
    let evicted = job.pool.allocate(on(A, 2 * PAGE)).unwrap();
    job.write(A, &evicted);
    let (other, hidden) = (job.filled(2), span(&evicted));
    job.device.hold(A);
    drop(job.pool.gate(A, []).unwrap());
    drop(evicted);
    let next = job.pool.allocate(on(A, 2 * PAGE)).unwrap();
    job.write(A, &next);
    let read = job.device.read(A, &hidden, hidden.address());
    assert!(matches!(read, Err(Violation::Unbacked { .. })) && next.address() != hidden.address());
    job.device.finish(A);
    job.read([&other]);
}

#[test]
fn a_lower_limit_is_kept_by_evicting() {
    let job = Job::new(16, 32);
    let blocks = [(); 6].map(|()| job.filled(2));
    job.pool.set_limit(4 * PAGE).unwrap();
    blocks.iter().for_each(|it| job.read([it]));
    while job.pool.stats().held_bytes > 4 * PAGE {
        std::thread::yield_now();
    }
    blocks.iter().for_each(|it| job.read([it]));
    drop(blocks);
    job.end();
}

#[test]
fn a_pool_that_does_not_swap_has_a_gate_that_does_nothing() {
    let device = SimDevice::new(8 * PAGE);
    let pool = PagedPool::new(device.clone()).unwrap();
    let (block, calls) = (pool.allocate(PAGE).unwrap(), device.calls());
    drop(pool.gate(Stream::DEFAULT, [&block]).unwrap());
    block.keep_mapped().unwrap();
    assert_eq!(device.calls(), calls);
}

#[test]
fn settings_that_cannot_swap_are_refused_by_name() {
    let (device, config) = (SimDevice::new(1 << 30), Config::new().swap(1 << 30));
    for error in [
        PagedPool::with_config(device.clone(), config.clone().spill(PAGE)).unwrap_err(),
        PagedPool::with_config(device.clone(), Config::new().swap(PAGE)).unwrap_err(),
        snugmem::PagedManager::with_config(device.clone(), config.clone()).unwrap_err(),
        snugmem::ChunkedPool::with_config(device, config).unwrap_err(),
    ] {
        assert!(
            matches!(error, Error::BadSetting { name: "swap", .. }),
            "{error}"
        );
    }
}

#[test]
fn with_room_a_freed_block_keeps_its_pages_for_work_that_the_gate_never_saw() {
    let job = Job::new(8, 8);
    job.device.hold(A);
    let block = job.pool.allocate(on(A, 2 * PAGE)).unwrap();
    job.device.write(A, &span(&block), 1).unwrap();
    drop(block);
    assert_eq!(job.pool.trim().unwrap(), 0);
    job.device.finish(A);
    assert_eq!(job.pool.trim().unwrap(), 2 * PAGE);
    job.end();
}

#[test]
fn what_was_launched_while_there_was_room_counts_once_there_is_none() {
    let job = Job::new(6, 32);
    let [held, running, idle] = [(); 3].map(|()| job.filled(2));
    let pass = job.pool.gate(B, [&held]).unwrap();
    job.device.hold(A);
    job.write(A, &running);
    // These leave the other two the least recently used.
    (0..20_000).for_each(|_| drop(job.pool.gate(Stream::DEFAULT, [&idle]).unwrap()));
    let new = job.filled(2);
    assert!(job.device.read(B, &span(&held), held.address()).is_ok());
    job.device.finish(A);
    drop(pass);
    for block in [&held, &running, &idle] {
        job.read([block]);
    }
    drop((held, running, idle, new));
    job.end();
}

#[test]
fn threads_that_seldom_need_a_swapped_block_find_it_when_they_do() {
    let job = Job::new(64, 128);
    let blocks = [(); 3].map(|()| [(); 12].map(|()| job.filled(2)));
    std::thread::scope(|scope| {
        for [hot, cold @ ..] in &blocks {
            scope.spawn(|| {
                for block in cold.iter().cycle().take(24) {
                    for _ in 0..200 {
                        job.read([&*hot, &job.filled(1)]);
                        // The pager's thread needs a core too.
                        std::thread::yield_now();
                    }
                    job.read([block]);
                }
            });
        }
    });
    assert!(job.pool.stats().fetched_bytes > 0);
    drop(blocks);
    job.end();
}
