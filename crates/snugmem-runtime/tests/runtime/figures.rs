//! Statistics, events, and the other figures that a framework reads.

use std::sync::{Arc, Mutex};

use snugmem_runtime::{Audience, Error, EventKind, Order, Settings};

use crate::{GIB, LEGACY, MIB, POOL, Process, order};

#[test]
fn each_gpu_has_its_own_memory_statistics_and_fraction() {
    let process = Process::new();
    process.set_fraction(1, 0.25).unwrap();
    assert_eq!(process.opened().count(), 0, "a fraction opened a GPU");
    let blocks = [(0, 600 * MIB), (1, 1000), (1, 0)].map(|it| process.allocate_on_gpu(it.0, it.1));

    let stats = |gpu| process.gpu(gpu).unwrap().stats();
    let allocated = |gpu| stats(gpu).allocated_bytes.map(|stat| stat.current);
    assert_eq!(allocated(0), [600 * MIB, 0, 600 * MIB]);
    assert_eq!(allocated(1), [1024, 1024, 0]);
    assert_eq!(stats(1).requested_bytes[0].current, 1000);
    for gpu in [0, 1] {
        assert_eq!(
            stats(gpu).held_bytes[0].current,
            process.fake.held_bytes(gpu)
        );
    }

    let too_much = process.try_order(Order {
        device: 1,
        ..order(LEGACY, 300 * MIB)
    });
    let start = "CUDA out of memory. Tried to allocate 300.00 MiB. GPU 1";
    assert!(too_much.unwrap_err().to_string().starts_with(start));
    assert!(process.is_short_of(u64::MAX));
    assert_eq!(stats(1).failures, 1);

    let freed = blocks.map(|address| process.runtime.free(address).unwrap().bytes);
    assert_eq!(freed, [600 * MIB, 1024, 0]);
    let again = process.runtime.free(blocks[0]);
    assert!(matches!(again, Err(Error::UnknownAddress(_))));
    process.empty_cache().unwrap();
    assert_eq!([0, 1].map(|gpu| process.fake.held_bytes(gpu)), [0, 0]);
    let held = stats(0).held_bytes[0];
    assert_eq!(
        (held.current, held.peak, held.freed),
        (0, 600 * MIB, 600 * MIB)
    );
    process.first().reset_peaks();
    assert_eq!(stats(0).held_bytes[0].peak, 0);
}

#[test]
fn a_class_of_blocks_never_has_more_allocated_than_reserved() {
    let process = Process::new();
    for bytes in [256 << 10, (256 << 10) + 1, MIB] {
        process.allocate(LEGACY, bytes);
        let stats = process.first().stats();
        for (allocated, held) in stats.allocated_bytes.iter().zip(stats.held_bytes) {
            assert!(allocated.current <= held.current, "{stats:?}");
            assert_eq!(allocated.current == 0, held.current == 0, "{stats:?}");
        }
    }
}

#[test]
fn the_allowed_bytes_are_the_lesser_of_the_limit_and_the_fraction() {
    let process = Process::with(Settings {
        limit: Some(snugmem_runtime::Limit::Bytes(GIB / 2)),
        ..Settings::default()
    });
    assert_eq!(process.first().allowed_bytes(), GIB / 2);
    process.set_fraction(0, 0.25).unwrap();
    assert_eq!(process.first().allowed_bytes(), GIB / 4);
}

#[test]
fn the_room_leaves_out_what_private_pools_keep() {
    let process = Process::new();
    process.first().retain_pool(POOL);
    process.free(process.in_pool(LEGACY, 600 * MIB));
    process.free(process.allocate(LEGACY, 100 * MIB));
    assert_eq!(process.first().room(), 424 * MIB);
    assert!(!process.is_short_of(424 * MIB));

    let held = || {
        process.first().private_pool_stats()[0]
            .1
            .map(|it| (it.current / MIB, it.peak / MIB))
    };
    assert_eq!(held(), [(600, 600), (0, 0), (600, 600)]);
    process.first().release_pool(POOL).unwrap();
    assert_eq!(held(), [(0, 600), (0, 0), (0, 600)]);
}

#[test]
fn a_peer_reaches_old_blocks_new_ones_and_those_of_private_pools() {
    let process = Process::new();
    let peer = process.fake.stream(1, false);
    let old = process.allocate(LEGACY, 10 * MIB);
    assert!(process.fake.write(peer, old, 1, 1).is_err());
    process.grant_access(0, 1).unwrap();
    process.first().retain_pool(POOL);
    for address in [
        old,
        process.allocate(LEGACY, 100),
        process.in_pool(LEGACY, MIB),
    ] {
        process.fake.write(peer, address, 1, 1).unwrap();
    }
    assert!((process.fake.write(0, process.allocate_on_gpu(1, 100), 1, 1)).is_err());
}

#[test]
fn a_front_end_can_have_all_the_gpus_in_use_reach_each_other() {
    let process = Process::new();
    let first = process.allocate(LEGACY, 100);
    process.grant_access_to_all();
    assert_eq!(process.opened().count(), 1);
    let second = process.allocate_on_gpu(1, 100);
    process.fake.write(0, second, 1, 1).unwrap();
    (process
        .fake
        .write(process.fake.stream(1, false), first, 1, 1))
    .unwrap();
}

#[test]
fn the_history_follows_pages_as_they_move() {
    use EventKind::{Allocate, Free, Map, Unmap};

    let process = Process::new();
    let first = (process.try_order(Order {
        note: 7,
        ..order(LEGACY, 100 * MIB)
    }))
    .unwrap();
    let events = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&events);
    process.listen(
        Audience::History,
        Some(Arc::new(move |it| {
            (log.lock().unwrap()).push((it.kind, it.block.bytes / MIB, it.block.note));
        })),
    );
    process.allocate(LEGACY, 20 * MIB);
    process.free(first);
    process.allocate(LEGACY, 120 * MIB);

    let expected = [
        (Map, 20, 0),
        (Allocate, 20, 0),
        (Free, 100, 7),
        (Unmap, 100, 0),
        (Map, 120, 0),
        (Allocate, 120, 0),
    ];
    assert_eq!(*events.lock().unwrap(), expected);
}
