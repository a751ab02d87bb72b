//! A block at a given address, as a replayed graph needs.

use snugmem::internal::{ArenaId, Grant, Refusal, Terms};
use snugmem::sim::SimDevice;
use snugmem::{Config, DeviceSpan, Error, Paged, Request};

use crate::{A, B, MIB, PAGE, on};

type Pool = Paged<SimDevice>;

fn frozen_arena() -> (SimDevice, Pool, ArenaId) {
    let device = SimDevice::new(8 * PAGE);
    let mut pool = Paged::new(device.clone(), &Config::new().page_size(PAGE)).unwrap();
    let arena = pool.open_arena("default");
    pool.set_frozen(arena, true);
    (device, pool, arena)
}

fn allocate(pool: &mut Pool, arena: ArenaId, bytes: u64) -> Grant {
    let request = on(A, bytes);
    pool.allocate_in(arena, &request, Terms::ON_DEVICE).unwrap()
}

#[track_caller]
fn assert_served(pool: &mut Pool, address: u64, request: Request) {
    assert_eq!(
        pool.allocate_at(address, &request).unwrap().address,
        address
    );
    pool.check();
}

#[track_caller]
fn assert_unavailable(pool: &mut Pool, address: u64, request: Request) {
    let outcome = pool.allocate_at(address, &request);
    let is_refused = matches!(outcome,
        Err(Refusal::Failed(Error::AddressUnavailable { address: at, .. })) if at == address);
    assert!(is_refused, "{outcome:?}");
    pool.check();
}

#[test]
fn a_block_comes_back_at_its_address_with_its_contents() {
    let (device, mut pool, arena) = frozen_arena();
    let [below, block, _above] = [(); 3].map(|()| allocate(&mut pool, arena, MIB));
    let again = DeviceSpan::new(block.address, MIB);
    device.write(A, &again, 1).unwrap();
    pool.free_block(below.id);
    pool.free_block(block.id);
    pool.trim_idle().unwrap();

    assert_served(&mut pool, block.address, on(A, MIB));
    // The address decides the tier, and not the size.
    assert_served(&mut pool, below.address, on(A, 1000));
    device.read(A, &again, 1).unwrap();
    assert_eq!(pool.stats().live_bytes, 2 * MIB + 1000);
}

#[test]
fn an_address_must_be_free_aligned_and_one_that_the_pool_has_used() {
    let (_, mut pool, arena) = frozen_arena();
    let [freed, live] = [(); 2].map(|()| allocate(&mut pool, arena, PAGE));
    pool.free_block(freed.id);

    assert_unavailable(&mut pool, live.address, on(A, MIB));
    assert_unavailable(&mut pool, freed.address, on(A, PAGE + 1));
    assert_unavailable(&mut pool, freed.address + 256, on(A, MIB));
    assert_unavailable(&mut pool, freed.address + 512, on(A, MIB).align(1024));
    for outside in [0, live.address + PAGE, u64::MAX - 511] {
        assert_unavailable(&mut pool, outside, on(A, MIB));
    }
    assert_served(&mut pool, freed.address, on(A, PAGE));
}

#[test]
fn addresses_that_have_lost_their_pages_get_others() {
    let (device, mut pool, _) = frozen_arena();
    let freed = allocate(&mut pool, ArenaId::MAIN, 2 * PAGE);
    pool.free_block(freed.id);
    assert_eq!(pool.trim_idle(), Ok(2 * PAGE));
    let span = DeviceSpan::new(freed.address + MIB, 3 * PAGE);
    assert_served(&mut pool, span.address(), on(A, span.size()));
    device.write(A, &span, 1).unwrap();
}

#[test]
fn an_address_with_another_streams_work_is_worth_waiting_for() {
    let (device, mut pool, arena) = frozen_arena();
    device.hold(A);
    let used = allocate(&mut pool, arena, PAGE);
    pool.free_block(used.id);
    let outcome = pool.allocate_at(used.address, &on(B, PAGE));
    assert!(matches!(outcome, Err(Refusal::Short)), "{outcome:?}");
    device.finish(A);
    assert_served(&mut pool, used.address, on(B, PAGE));
}

#[test]
fn a_block_at_a_spilled_address_counts_as_spilled_and_is_freed_there() {
    let config = Config::new().page_size(PAGE).limit(PAGE).spill(PAGE);
    let pool = Paged::new(SimDevice::unlimited(), &config).unwrap();
    let (pool, request) = (snugmem::internal::Guarded::new(pool, ()), on(A, PAGE));
    let [_full, spilled] = [(); 2].map(|()| {
        let served = pool.serve(&request, |it, terms| {
            it.pool.allocate_in(ArenaId::MAIN, &request, terms)
        });
        served.unwrap().0
    });
    let pool = &mut pool.lock().pool;
    pool.free_block(spilled.id);
    let again = pool.allocate_at(spilled.address, &request).unwrap();
    assert_eq!(pool.stats().spilled_bytes, PAGE);
    pool.free_block(again.id);
    assert_eq!(pool.stats().spilled_bytes, 0);
}
