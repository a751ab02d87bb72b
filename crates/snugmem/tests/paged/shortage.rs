//! What a pool says when it runs out of memory.

use snugmem::sim::SimDevice;
use snugmem::{Config, PagedPool, Remedy, Request};

use crate::{KIB, MIB, PAGE, out_of_memory, pool_of};

#[test]
fn the_message_has_the_figures_the_tags_and_the_next_step() {
    let (device, pool) = pool_of(32);
    device.set_foreign_bytes(4 * MIB);
    let cache = pool.tagged("kv_cache");
    let _blocks = (
        [4, 16, 8, 6].map(|mib| cache.allocate(mib * MIB).unwrap()),
        pool.allocate(20 * MIB).unwrap(),
    );
    assert_eq!(
        out_of_memory(pool.allocate(10 * MIB)).to_string(),
        "out of memory: asked for 10.00 MiB with 54.00 MiB live, 0 B pending and 54.00 MiB held, \
         under a limit of 64.00 MiB. Outside the pool: 4.00 MiB. \
         Tag \"kv_cache\": 34.00 MiB in 4 blocks, the largest 16.00 MiB, 8.00 MiB, 6.00 MiB. \
         Tag \"default\": 20.00 MiB in 1 block. To serve it, set spill to 120MiB."
    );
}

#[test]
fn the_remedy_serves_the_request() {
    // Fills 30 of 64 MiB in pieces, and asks for more.
    let run = |config: Config, host: u64, foreign: u64, bytes: u64| {
        let device = SimDevice::new(64 * MIB);
        device.set_host_capacity(host);
        device.set_foreign_bytes(foreign);
        let pool = PagedPool::with_config(device, config.page_size(2 * PAGE)).unwrap();
        let mut blocks =
            Vec::from_iter([KIB, 7 * MIB, 9 * MIB, 13 * MIB].map(|it| pool.allocate(it).unwrap()));
        blocks.remove(2);
        pool.allocate(bytes).map(drop)
    };
    let (plenty, limited) = (1 << 40, || Config::new().limit(36 * MIB));
    for bytes in (15..28).map(|mib| mib * MIB + 5) {
        let remedy =
            |config, host, foreign| out_of_memory(run(config, host, foreign, bytes)).remedy;
        let remedies = [
            remedy(Config::new(), plenty, 28 * MIB),
            remedy(limited(), plenty, 0),
            remedy(Config::new(), 0, 30 * MIB),
        ];
        let [
            Remedy::Spill(spill),
            Remedy::Limit(limit),
            Remedy::FreeOutside(freed),
        ] = remedies
        else {
            panic!("{remedies:?}");
        };
        run(Config::new().spill(spill), plenty, 28 * MIB, bytes).unwrap();
        run(Config::new().limit(limit), 0, 0, bytes).unwrap();
        run(Config::new(), 0, 30 * MIB - freed, bytes).unwrap();
    }
    let hopeless = out_of_memory(run(Config::new(), 0, 0, 60 * MIB));
    assert!(
        hopeless.to_string().contains("host has too little"),
        "{hopeless}"
    );
    assert!(matches!(hopeless.remedy, Remedy::FreeLive(_)), "{hopeless}");
}

#[test]
fn a_higher_limit_has_room_for_whole_pages() {
    let run = |limit| {
        let config = Config::new().page_size(20 * MIB).limit(limit);
        let pool = PagedPool::with_config(SimDevice::new(1 << 30), config).unwrap();
        let _full = pool.allocate(40 * MIB).unwrap();
        pool.allocate(Request::new(MIB).spill(false)).map(drop)
    };
    let Remedy::Limit(limit) = out_of_memory(run(40 * MIB)).remedy else {
        panic!("the device has room");
    };
    run(limit).unwrap();
}

#[test]
fn no_limit_is_advised_that_the_device_could_not_reach() {
    #[derive(Debug)]
    struct Untouched;
    impl crate::tampered::Tamper for Untouched {}

    // This device tells its size, but not what it has free.
    let pool = crate::pool_on(crate::tampered::Tampered::new(
        &SimDevice::new(2 * PAGE),
        Untouched,
    ));
    let _full = pool.allocate(2 * PAGE).unwrap();
    let remedy = out_of_memory(pool.allocate(Request::new(PAGE).spill(false))).remedy;
    assert_eq!(remedy, Remedy::FreeLive(2 * PAGE));
}
