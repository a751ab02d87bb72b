//! Alignment of addresses, on storages whose buffers are less aligned than a request.

use snugmem::sim::SimDevice;
use snugmem::{
    BytesStorage, ChunkedManager, ComputeStorage, Config, Error, MemoryHandle, MemoryManagement,
    Request,
};

use crate::{KIB, MIB, no_sync};

fn check<S: ComputeStorage>(storage: impl Fn() -> S, address: impl Fn(S::Resource) -> u64) {
    let configs = [
        Config::new(),
        Config::new().relocation(false),
        Config::new().buffer_per_block(true),
    ];
    for (config, align) in configs
        .iter()
        .flat_map(|it| [(it, 8 * KIB), (it, 16 * MIB)])
    {
        let mut manager = ChunkedManager::with_config(storage(), config.clone()).unwrap();
        let mut handles =
            Vec::from_iter([100, 64 * KIB, 8 * MIB].repeat(4).into_iter().map(|bytes| {
                manager
                    .reserve_on(Request::new(bytes).align(align), || ())
                    .unwrap()
            }));
        for _ in 0..2 {
            for handle in &handles {
                assert_eq!(address(manager.get(handle.binding())) % align, 0);
            }
            handles = handles.into_iter().step_by(2).collect();
            manager.compact(u64::MAX, || ()).unwrap();
            manager.check_invariants();
        }
        let absurd = manager.reserve_on(Request::new(1).align(1 << 31), no_sync);
        assert!(matches!(absurd, Err(Error::BadAlignment { .. })));
    }
}

#[test]
fn addresses_are_aligned_before_and_after_a_move() {
    check(SimDevice::unlimited, |span| span.address());
    check(
        || Box::new(BytesStorage::new()),
        |bytes| bytes.read().as_ptr().addr() as u64,
    );
    #[cfg(all(feature = "host", target_os = "linux"))]
    check(
        || snugmem::host::HostDevice::new().unwrap(),
        |span| span.address(),
    );
}
