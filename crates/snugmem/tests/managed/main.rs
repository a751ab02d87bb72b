//! The managers and the chunked pool, through their public API.

#![cfg(feature = "sim")]

mod alignment;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod handles;
mod locks;
mod model;
mod policy;
mod quirky;
mod random;
mod relocation;
mod shortage;
mod storages;

use common::{A, B, KIB, MIB, PAGE, assert_clean, on, out_of_memory};
use model::pattern;
use quirky::{Quirks, Quirky};
use snugmem::{
    BytesResource, BytesStorage, ChunkedManager, ComputeStorage, Config, Handle, MemoryHandle,
    MemoryManagement, StorageHandle,
};

type BytesManager = ChunkedManager<Quirky<BytesStorage>>;

/// Under this limit a shared chunk has 64 KiB, which is four blocks of [`BLOCK`] bytes.
const LIMIT: u64 = MIB;
const BLOCK: u64 = 16 * KIB;

fn limited() -> Config {
    Config::new().limit(LIMIT)
}

/// A storage whose buffers are all whole shared chunks, so that blocks can fill [`LIMIT`] exactly.
fn whole_chunks() -> Quirks {
    Quirks {
        granule: Some(4 * BLOCK),
        ..Quirks::default()
    }
}

fn manager(quirks: Quirks, config: Config) -> BytesManager {
    ChunkedManager::with_config(Quirky::new(BytesStorage::new(), quirks), config).unwrap()
}

/// The `sync` of a call that has no reason to wait.
fn no_sync() {
    panic!("sync was not needed");
}

fn place<S: ComputeStorage>(manager: &ChunkedManager<S>, handle: &Handle) -> StorageHandle {
    manager.locate(&handle.binding()).unwrap()
}

/// A block that holds the pattern of its tag.
struct Tagged {
    handle: Handle,
    tag: u64,
}

trait Bytes: ComputeStorage<Resource = BytesResource> {}
impl<S: ComputeStorage<Resource = BytesResource>> Bytes for S {}

#[track_caller]
fn filled(manager: &mut ChunkedManager<impl Bytes>, size: u64, tag: u64) -> Tagged {
    let handle = manager.reserve(size, || {}).unwrap();
    let bytes = manager.get(handle.binding());
    bytes.write().copy_from_slice(&pattern(tag, bytes.len()));
    Tagged { handle, tag }
}

#[track_caller]
fn assert_intact(manager: &mut ChunkedManager<impl Bytes>, blocks: &[Tagged]) {
    for Tagged { handle, tag } in blocks {
        let bytes = manager.get(handle.binding());
        let expected = pattern(*tag, handle.size() as usize);
        assert!(*bytes.read() == *expected, "block {tag} has changed");
    }
}

/// Makes `count` blocks and frees three in four, which leaves every chunk sparse.
fn sparse(manager: &mut ChunkedManager<impl Bytes>, count: u64) -> Vec<Tagged> {
    let blocks: Vec<_> = (0..count).map(|tag| filled(manager, BLOCK, tag)).collect();
    blocks.into_iter().step_by(4).collect()
}

fn places<S: ComputeStorage>(manager: &ChunkedManager<S>, blocks: &[Tagged]) -> Vec<StorageHandle> {
    let place = |block: &Tagged| place(manager, &block.handle);
    blocks.iter().map(place).collect()
}
