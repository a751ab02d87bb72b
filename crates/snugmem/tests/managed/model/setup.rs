//! The settings of a run, and the managers and storages that it can be made on.

use std::sync::Arc;

use snugmem::sim::SimDevice;
use snugmem::{BytesStorage, ChunkedManager, Config, Manager, MemoryManagement, PagedManager};

use super::{Model, Op, Promises, Reach, Subject};
use crate::assert_clean;
use crate::quirky::{Quirks, Quirky};

/// Sizes on real bytes are in this unit, and on the simulated device in MiB.
pub const BYTES_UNIT: u64 = 512;
/// The largest block, in units.
pub const LARGEST: u64 = 40;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub limit: u64,
    pub capacity: Option<u64>,
    pub relocation: bool,
    pub buffer_per_block: bool,
    pub page_size: Option<u64>,
    pub quirks: Quirks,
}

impl Setup {
    pub fn run_paged(self, ops: &[Op], reach: &mut Reach) {
        let make = |device, config| PagedManager::with_config(device, config).unwrap();
        self.run_on_sim(make, false, ops, reach);
    }

    pub fn run_chunked(self, ops: &[Op], reach: &mut Reach) {
        let make = |device, config| ChunkedManager::with_config(device, config).unwrap();
        self.run_on_sim(make, true, ops, reach);
    }

    /// Runs the chunked manager on the simulated device with the quirks.
    pub fn run_quirky(self, ops: &[Op], reach: &mut Reach) {
        let device = self.device();
        let storage = Quirky::new(device.clone(), self.quirks);
        let manager = ChunkedManager::with_config(storage, self.config()).unwrap();
        let mut manager = Model::new(manager, &device, self.promises(), reach).run(ops);
        manager.storage().mend();
        drop(manager);
        assert_clean(&device);
    }

    /// Runs the chunked manager on real bytes with the quirks.
    pub fn run_on_bytes(self, ops: &[Op], reach: &mut Reach) {
        let storage = Quirky::new(BytesStorage::new(), self.quirks);
        let token = Arc::clone(&storage.token);
        let manager = ChunkedManager::with_config(storage, self.config()).unwrap();
        let mut manager = Model::new(manager, &self.device(), self.promises(), reach).run(ops);
        manager.storage().mend();
        drop(manager);
        assert_eq!(Arc::strong_count(&token), 1);
    }

    /// Runs a manager straight on the simulated device, whose fences and copies can fail too.
    fn run_on_sim<P: Subject>(
        mut self,
        make: impl Fn(SimDevice, Config) -> Manager<P>,
        has_chunks: bool,
        ops: &[Op],
        reach: &mut Reach,
    ) {
        self.quirks = Quirks::default();
        self.buffer_per_block &= has_chunks;
        self.relocation &= has_chunks;
        let device = self.device();
        let manager = make(device.clone(), self.config());
        let promises = Promises {
            origin: None,
            ..self.promises()
        };
        let manager = Model::new(manager, &device, promises, reach).run(ops);
        device.clear_failures();
        drop(manager);
        assert_clean(&device);
    }

    fn config(&self) -> Config {
        let config = Config::new().limit(self.limit);
        let config = self.page_size.into_iter().fold(config, Config::page_size);
        config
            .relocation(self.relocation)
            .buffer_per_block(self.buffer_per_block)
    }

    fn device(&self) -> SimDevice {
        self.capacity
            .map_or_else(SimDevice::unlimited, SimDevice::new)
    }

    fn promises(&self) -> Promises {
        Promises {
            limit: self.limit,
            moves_unasked: self.relocation,
            shares_buffers: !self.buffer_per_block,
            origin: Some(self.quirks.offset),
        }
    }
}
