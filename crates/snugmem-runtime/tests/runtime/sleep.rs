//! Tags that sleep on several GPUs.

use snugmem_runtime::Error;

use crate::{LEGACY, MIB, POOL, Process, order};

fn sleep(process: &Process, tags: Option<&[&str]>, discard: &[&str]) -> Result<(), Error> {
    // SAFETY: the fake driver reports any use of a sleeping block.
    unsafe { process.sleep(tags, discard) }
}

#[test]
fn tags_sleep_on_every_gpu_and_take_their_private_pools_along() {
    let process = Process::new();
    let weights = process.allocate_on_gpu(1, 100 * MIB);
    let outer = process.tag("graph").make_current();
    process.first().retain_pool(POOL);
    outer.make_current();
    let captured = process.in_pool(LEGACY, 50 * MIB);
    let blocks = [
        (0, captured, 50 * MIB),
        (process.fake.stream(1, false), weights, 100 * MIB),
    ];
    for (stream, address, bytes) in blocks {
        process.fake.write(stream, address, bytes, 7).unwrap();
    }
    let held = || [0, 1].map(|gpu| process.fake.held_bytes(gpu));

    assert!(sleep(&process, Some(&["grape"]), &[]).is_err());
    sleep(&process, Some(&["graph"]), &[]).unwrap();
    assert_eq!(held(), [0, 100 * MIB]);
    sleep(&process, None, &[]).unwrap();
    assert_eq!(held(), [0, 0]);
    let refused = process.try_order(order(LEGACY, 1)).unwrap_err().to_string();
    assert!(refused.contains("\"default\" is asleep"), "{refused}");

    process.wake(None).unwrap();
    for (stream, address, bytes) in blocks {
        process.fake.read(stream, address, bytes, 7).unwrap();
    }
}

#[test]
fn a_sleep_that_fails_on_one_gpu_leaves_all_awake_and_discards_nothing() {
    let process = Process::new();
    let outer = process.tag("cache").make_current();
    let cache = process.filled(LEGACY, MIB, 1);
    outer.make_current();
    let saved = process.filled(LEGACY, MIB, 2);
    process.allocate_on_gpu(1, 100 * MIB);
    process.fake.set_host_capacity(50 * MIB);
    let error = sleep(&process, None, &["cache"]).unwrap_err();
    assert!(error.is_out_of_memory(), "{error}");
    process.fake.read(0, cache, MIB, 1).unwrap();
    process.fake.read(0, saved, MIB, 2).unwrap();
}
