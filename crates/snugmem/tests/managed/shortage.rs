//! Where a manager's room ends, and what it says then.

use std::sync::{Arc, Mutex};

use snugmem::sim::SimDevice;
use snugmem::{
    BytesResource, BytesStorage, ChunkedManager, ComputeStorage, Config, Error, Fence, Handle,
    IoError, MemoryManagement, Progress, Remedy, StorageHandle, StorageId, Stream, StreamFences,
};

use crate::{A, BLOCK, KIB, LIMIT, MIB, Quirks, limited, manager, no_sync, on, out_of_memory};

#[test]
fn the_headroom_stays_free_whatever_else_is_on_the_device() {
    let device = SimDevice::new(64 * MIB);
    device.set_foreign_bytes(20 * MIB);
    let config = Config::new().headroom(16 * MIB);
    let mut manager = ChunkedManager::with_config(device, config).unwrap();
    for outcome in [
        manager.alloc(29 * MIB, no_sync),
        manager.reserve(29 * MIB, no_sync),
    ] {
        let report = out_of_memory(outcome);
        assert_eq!(report.limit_bytes, Some(48 * MIB));
        assert_eq!(report.remedy, Remedy::FreeOutside(2 * MIB));
    }
    manager.alloc(28 * MIB, no_sync).unwrap();
    manager.reserve(28 * MIB, no_sync).unwrap();
}

#[test]
fn the_remedy_is_not_a_limit_that_is_already_set() {
    let quirks = Quirks {
        capacity: Some(4 * MIB),
        ..Quirks::default()
    };
    let mut manager = manager(quirks, Config::new().limit(8 * MIB));
    let _full = manager.reserve(4 * MIB, no_sync).unwrap();
    let report = out_of_memory(manager.reserve(4 * MIB, no_sync));
    assert!(matches!(report.remedy, Remedy::FreeLive(_)), "{report}");
}

#[test]
fn a_limit_in_a_remedy_is_never_rounded_down() {
    let remedy = Remedy::Limit(MIB + 1);
    assert_eq!(remedy.to_string(), "raise the limit to 2MiB");
}

#[test]
fn pooled_and_dedicated_blocks_are_reported_under_the_default_tag() {
    let mut manager = manager(Quirks::default(), limited());
    let _pooled = manager.reserve(BLOCK, no_sync).unwrap();
    let _dedicated = manager.alloc(2 * BLOCK, no_sync).unwrap();
    let report = out_of_memory(manager.reserve(LIMIT, no_sync));
    assert_eq!(
        report.details().to_string(),
        " Tag \"default\": 48.00 KiB in 2 blocks, the largest 32.00 KiB, 16.00 KiB."
    );
}

#[test]
fn a_block_may_have_the_whole_of_the_largest_buffer() {
    let quirks = Quirks {
        max_buffer: Some(BLOCK),
        ..Quirks::default()
    };
    let mut manager = manager(quirks, limited());
    let _blocks = [
        manager.reserve(BLOCK, no_sync).unwrap(),
        manager.alloc(BLOCK, no_sync).unwrap(),
    ];
    assert_eq!(manager.stats().held_bytes, 2 * BLOCK);
}

#[test]
fn only_a_size_that_no_pool_could_serve_is_too_large_rather_than_out_of_memory() {
    let (mut manager, most) = (manager(Quirks::default(), limited()), 1 << 56);
    assert!(manager.alloc(most, no_sync).unwrap_err().is_out_of_memory());
    let error = manager.alloc(most + 1, no_sync).unwrap_err();
    assert!(matches!(error, Error::TooLarge { max, .. } if max == most));
    assert!(!error.is_out_of_memory());
}

#[test]
fn the_fence_calls_are_those_that_the_device_saw() {
    let device = SimDevice::unlimited();
    let mut manager = ChunkedManager::new(device.clone()).unwrap();
    device.hold(A);
    drop(manager.reserve_on(on(A, BLOCK), no_sync).unwrap());
    let before = device.calls();
    // The first poll records a fence, and the second queries it.
    manager.poll();
    manager.poll();
    let calls = (manager.stats().fence_calls, device.calls() - before);
    assert_eq!(calls, (2, 2));
}

/// A storage whose streams are never idle.
struct Restless(BytesStorage, Arc<Frees>);

/// A fence during each wait for which a block is freed, as by another thread.
#[derive(Debug, Default)]
struct Frees(Mutex<Vec<Handle>>);

impl Fence for Frees {
    fn has_passed(&self) -> Result<bool, IoError> {
        Ok(false)
    }

    fn wait(&self) -> Result<(), IoError> {
        self.0.lock().unwrap().pop();
        Ok(())
    }
}

impl StreamFences for Restless {
    fn record(&mut self, _: Stream) -> Result<Progress, IoError> {
        Ok(Progress::Busy(self.1.clone()))
    }
}

impl ComputeStorage for Restless {
    type Resource = BytesResource;

    fn alignment(&self) -> usize {
        self.0.alignment()
    }

    fn get(&mut self, handle: &StorageHandle) -> BytesResource {
        self.0.get(handle)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        self.0.alloc(size)
    }

    fn dealloc(&mut self, id: StorageId) {
        self.0.dealloc(id);
    }

    fn flush(&mut self) {
        self.0.flush();
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }
}

#[test]
fn a_hopeless_request_stops_waiting_though_frees_keep_coming() {
    let frees = Arc::new(Frees::default());
    let storage = Restless(BytesStorage::new(), Arc::clone(&frees));
    let mut manager = ChunkedManager::with_config(storage, limited()).unwrap();
    let mut reserve = || manager.reserve_on(on(A, KIB), no_sync).unwrap();
    // Every other block stays, so no chunk ever empties.
    let (_kept, mut freed): (Vec<_>, Vec<_>) = (0..400).map(|_| (reserve(), reserve())).unzip();
    freed.truncate(200);
    *frees.0.lock().unwrap() = freed;

    out_of_memory(manager.reserve(LIMIT / 4, || {}));
    // One for the fence that was unfinished at the start, one for its stream, and 64 more.
    assert_eq!(manager.stats().waits, 66);
}
