//! Requests and settings that make no sense get a typed error, and change nothing.

use snugmem::sim::SimDevice;
use snugmem::{Config, Error, PagedPool, Request, Stats};

use crate::{A, B, MIB, PAGE, assert_clean, on, out_of_memory, pool_of};

#[test]
fn zero_bytes_take_no_memory() {
    let (device, pool) = pool_of(1);
    let block = pool.allocate(Request::new(0).align(4096)).unwrap();
    assert_eq!((block.address(), block.size()), (0, 0));
    assert!(block.resource().is_none());
    block.record_use(A).unwrap();
    drop(block);

    let address = pool.allocate_raw(0).unwrap();
    pool.record_use_raw(address, A).unwrap();
    pool.free_raw(address).unwrap();
    assert_eq!(pool.stats(), Stats::default());
    assert_eq!(device.calls(), 0);
}

#[test]
fn huge_sizes_are_too_large_and_are_told_the_true_most() {
    let (device, pool) = pool_of(8);
    for bytes in [u64::MAX, u64::MAX - 511, 1 << 63, 1 << 56, 1 << 50] {
        let Err(Error::TooLarge { size, max, .. }) = pool.allocate(bytes) else {
            panic!("{bytes} bytes were not too large");
        };
        assert_eq!(size, bytes);
        assert!(matches!(
            pool.allocate(max + 1),
            Err(Error::TooLarge { .. })
        ));
        out_of_memory(pool.allocate(max));
    }
    assert_eq!(pool.stats(), Stats::default());
    drop(pool);
    assert_clean(&device);
}

#[test]
fn a_bad_alignment_is_refused_whatever_the_pool_holds() {
    let (_, pool) = pool_of(8);
    // The device's first range starts at 1 << 40, so this hole happens to suit that alignment.
    drop(pool.allocate(MIB).unwrap());
    let before = pool.stats();
    for bad in [0, 3, 513, 1 << 40, 1 << 63, u64::MAX] {
        let outcome = pool.allocate(Request::new(MIB).align(bad));
        let is_refused = matches!(outcome, Err(Error::BadAlignment { align, .. }) if align == bad);
        assert!(is_refused, "{bad}: {outcome:?}");
    }
    let outcome = pool.allocate(Request::new(0).align(3));
    assert!(matches!(outcome, Err(Error::BadAlignment { .. })));
    assert_eq!(pool.stats(), before);
}

#[test]
fn a_large_alignment_costs_only_addresses() {
    let (_, pool) = pool_of(2);
    let blocks = [(); 2].map(|()| pool.allocate(Request::new(MIB).align(1 << 30)).unwrap());
    assert!(blocks.iter().all(|block| block.address() % (1 << 30) == 0));
}

#[test]
fn a_bad_page_size_is_refused() {
    for size in [0, 1, 3 * MIB, 1 << 41, u64::MAX] {
        let outcome = PagedPool::with_config(SimDevice::unlimited(), Config::new().page_size(size));
        assert!(
            matches!(
                outcome,
                Err(Error::BadSetting {
                    name: "page_size",
                    ..
                })
            ),
            "{size}"
        );
    }
}

#[test]
fn a_raw_block_is_freed_once_and_only_by_its_own_address() {
    let (_, pool) = pool_of(8);
    let (raw, owned) = (
        pool.allocate_raw(PAGE).unwrap(),
        pool.allocate(PAGE).unwrap(),
    );
    let assert_unknown = |bad: u64| {
        let before = pool.stats();
        for outcome in [pool.free_raw(bad), pool.record_use_raw(bad, A)] {
            assert!(
                matches!(outcome, Err(Error::UnknownAddress { address, .. }) if address == bad)
            );
        }
        assert_eq!(pool.stats(), before);
    };
    for foreign in [1, raw + 512, owned.address(), u64::MAX] {
        assert_unknown(foreign);
    }
    pool.free_raw(raw).unwrap();
    assert_unknown(raw);
    assert_eq!(pool.stats().live_bytes, PAGE);
}

#[test]
fn a_stream_that_the_device_lacks_is_refused() {
    let (device, pool) = pool_of(8);
    device.destroy_stream(B);
    assert_eq!(
        pool.allocate(on(B, MIB)).unwrap_err(),
        Error::UnknownStream(B)
    );
    let block = pool.allocate(on(A, MIB)).unwrap();
    assert_eq!(block.record_use(B), Err(Error::UnknownStream(B)));
    drop((block, pool));
    assert_clean(&device);
}
