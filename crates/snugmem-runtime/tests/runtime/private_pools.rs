//! The pools of graphs, and `MemPool`s.

use snugmem_runtime::{Block, Error, Order, PoolId, Segment};

use crate::{GIB, LEGACY, MIB, POOL, Process, order};

fn with_pool() -> Process {
    let process = Process::new();
    process.first().retain_pool(POOL);
    process
}

fn segments(process: &Process) -> Vec<(Segment, Vec<Block>)> {
    let mut all = Vec::new();
    (process.first()).visit_segments(|&segment, blocks| all.push((segment, blocks.to_vec())));
    all
}

#[test]
fn a_pool_keeps_its_memory_until_its_release_and_the_end_of_the_work_before_that() {
    let process = with_pool();
    let (stream, replaying) = (process.lasting(), process.external());
    let captured = process.in_pool(stream, 600 * MIB);
    process.free(captured);
    process.empty_cache().unwrap();
    assert!(process.is_short_of(600 * MIB));

    process.fake.hold(replaying.handle);
    (process.fake.write(replaying.handle, captured, 600 * MIB, 1)).unwrap();
    process.first().release_pool(POOL).unwrap();
    process.filled(stream, 300 * MIB, 2);
    process.filled(stream, 600 * MIB, 3);
    let again = process.first().release_pool(POOL);
    assert!(matches!(again, Err(Error::UnknownPool(_))));
}

#[test]
fn its_freed_blocks_never_pass_to_another_stream() {
    let process = with_pool();
    let (first, second) = (process.lasting(), process.lasting());
    let captured = process.in_pool(first, 100 * MIB);
    process.free(captured);
    process.empty_cache().unwrap();
    process.in_pool(second, 100 * MIB);
    assert_eq!(process.fake.held_bytes(0), 200 * MIB);
    assert_eq!(process.in_pool(first, 100 * MIB), captured);
}

#[test]
fn a_new_pool_does_not_keep_the_pages_of_an_old_one() {
    let process = with_pool();
    process.free(process.in_pool(LEGACY, 800 * MIB));
    process.first().release_pool(POOL).unwrap();
    process.first().begin_capture();
    process.first().retain_pool(POOL);
    process.in_pool(LEGACY, MIB);
    process.first().end_capture();
    assert!(!process.is_short_of(900 * MIB));
}

#[test]
fn trimming_one_pool_waits_for_nothing_and_leaves_the_rest() {
    let process = with_pool();
    process.free(process.in_pool(LEGACY, 256 * MIB));
    process.free(process.allocate(LEGACY, 128 * MIB));
    process.free(process.allocate_on_gpu(1, 128 * MIB));
    process.fake.hold(process.fake.stream(1, false));
    process.first().trim_pool(POOL).unwrap();
    assert_eq!(process.fake.held_bytes(0), 384 * MIB);

    process.first().release_pool(POOL).unwrap();
    (process.opened().try_for_each(|gpu| gpu.trim_pool(POOL))).unwrap();
    assert_eq!([0, 1].map(|it| process.fake.held_bytes(it)), [128 * MIB; 2]);
    assert_eq!(process.fake.calls("cuEventSynchronize"), 0);
}

#[test]
fn a_thousand_graphs_fit_in_the_addresses_of_a_process() {
    let process = Process::on(false, [140 * GIB; 2]);
    for first in 1..=1000 {
        let pool = PoolId { first, second: 0 };
        process.first().retain_pool(pool);
        for order in [1, MIB].map(|bytes| order(LEGACY, bytes)) {
            process.try_order(Order { pool, ..order }).unwrap();
        }
    }
    process.allocate_on_gpu(1, 100 * GIB);
}

#[test]
fn a_pool_that_is_offered_serves_a_request_of_its_own_tag_that_would_fail() {
    let process = Process::new();
    let outer = process.tag("cache").make_current();
    process.first().retain_pool(POOL);
    process.first().offer_pool(POOL, true);
    let address = process.in_pool(LEGACY, 600 * MIB);
    process.free(address);
    let tag = outer.make_current();
    assert!(process.is_short_of(600 * MIB));
    tag.make_current();
    assert_eq!(process.allocate(LEGACY, 600 * MIB), address);
    assert_eq!(process.block(address).unwrap().pool, POOL);
    outer.make_current();
}

#[test]
fn blocks_come_back_where_they_were_even_after_their_stream_has_gone() {
    let process = with_pool();
    let (stream, user) = (process.external(), process.lasting());
    let addresses = [1000, 30 * MIB, 5 * MIB, 700].map(|bytes| process.in_pool(stream, bytes));
    let blocks = addresses.map(|address| process.block(address).unwrap());
    (process.fake.write(stream.handle, addresses[2], 5 * MIB, 7)).unwrap();
    process.fake.hold(user.handle);
    process.record_use(addresses[2], 0, user);
    addresses
        .into_iter()
        .for_each(|address| process.free(address));
    process.fake.destroy(stream.handle);

    let restore = |block: &Block| Ok::<_, Error>(process.first().restore_block(block)?.address);
    assert_eq!(restore(&blocks[2]).unwrap(), addresses[2]);
    assert_eq!(restore(&blocks[3]).unwrap(), addresses[3]);
    process.fake.read(0, addresses[2], 5 * MIB, 7).unwrap();
    assert!(
        restore(&blocks[2])
            .unwrap_err()
            .to_string()
            .contains("in use")
    );
    let elsewhere = process.allocate(LEGACY, 30 * MIB);
    process.free(elsewhere);
    for address in [0, elsewhere, addresses[2] + GIB, u64::MAX - 511] {
        let outcome = restore(&Block {
            address,
            ..blocks[1]
        });
        assert!(matches!(outcome, Err(Error::OtherPool(_))), "{outcome:?}");
    }
    let in_pool = segments(&process)
        .into_iter()
        .filter(|it| it.0.pool == POOL);
    let mut live = Vec::from_iter(in_pool.flat_map(|it| it.1).map(|block| block.bytes));
    live.sort_unstable();
    assert_eq!(live, [700, 5 * MIB]);
}

#[test]
fn another_process_gets_a_pools_addresses_back() {
    let (saved, blocks) = {
        let process = with_pool();
        let [_, kept] = [30 * MIB, 10 * MIB].map(|bytes| process.in_pool(LEGACY, bytes));
        (segments(&process)[0].0, [process.block(kept).unwrap()])
    };
    let (process, pool) = (with_pool(), POOL);
    let space = saved.space_address..saved.space_address + saved.space_bytes;
    let mapped = saved.address..saved.address + saved.bytes;
    let request = Order {
        pool,
        ..order(LEGACY, 10 * MIB)
    };
    let restore = || {
        (process.first()).restore_space(
            &request,
            space.clone(),
            false,
            std::slice::from_ref(&mapped),
        )
    };
    restore().unwrap();
    process.empty_cache().unwrap();
    assert_eq!(segments(&process), [(saved, Vec::new())]);
    // SAFETY: that stream always lives.
    unsafe { process.first().allocate_at(blocks[0].address, &request) }.unwrap();
    process
        .fake
        .write(0, saved.address, saved.bytes, 1)
        .unwrap();
    assert!(restore().unwrap_err().to_string().contains("are taken"));
}

#[test]
fn a_dropped_pools_addresses_come_back_in_the_same_process() {
    let process = with_pool();
    let address = process.in_pool(LEGACY, 30 * MIB);
    let saved = segments(&process)[0].0;
    process.free(address);
    let [first, second] = [2, 3].map(|second| PoolId { first: 0, second });
    let request = |pool| Order {
        pool,
        ..order(LEGACY, 30 * MIB)
    };
    // The second has an arena already, so it does not inherit the dropped pool's.
    process.first().retain_pool(first);
    process.first().retain_pool(second);
    // SAFETY: that stream always lives.
    unsafe { process.runtime.allocate(&request(second), || ()) }.unwrap();
    let space = saved.space_address..saved.space_address + saved.space_bytes;
    let mapped = saved.address..saved.address + saved.bytes;
    let restore = |pool| {
        let segments = std::slice::from_ref(&mapped);
        (process.first()).restore_space(&request(pool), space.clone(), false, segments)
    };
    assert!(
        restore(first)
            .unwrap_err()
            .to_string()
            .contains("are taken")
    );

    process.first().release_pool(POOL).unwrap();
    process.empty_cache().unwrap();
    restore(second).unwrap();
    // SAFETY: as above.
    unsafe { process.first().allocate_at(address, &request(second)) }.unwrap();
    process.fake.write(0, address, 30 * MIB, 1).unwrap();
}
