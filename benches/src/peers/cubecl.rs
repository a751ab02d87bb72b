//! CubeCL's memory manager, driven as its own servers drive it.

use std::sync::Arc;

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::relocation::{
    CopyQueue, RelocatingStreams, RelocationNeed, RelocationReason, StorageCopy,
};
use cubecl_server::memory_management::{
    Cleanup, ErrorGraph, ManagedMemoryHandle, MemoryConfiguration, MemoryManagement,
    MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};

use crate::meter::{ALIGNMENT, Buffers, CAPACITY, Meter};
use crate::replay::Allocator;

/// A manager for each stream, over one device.
pub struct Streams {
    managers: Vec<MemoryManagement<Storage>>,
    current: usize,
    failures: ErrorGraph,
    meter: Arc<Meter>,
}

impl Allocator for Streams {
    type Block = ManagedMemoryHandle;

    fn new(meter: &Arc<Meter>, streams: usize) -> crate::Result<Self> {
        let device = MemoryDeviceProperties::new(CAPACITY / 4, ALIGNMENT).with_max_memory(CAPACITY);
        let manager = |_| {
            MemoryManagement::from_configuration(
                Storage(Buffers::new(meter)),
                &device,
                MemoryConfiguration::default(),
                Default::default(),
                MemoryManagementOptions::new("replay"),
            )
        };
        Ok(Self {
            managers: (0..streams).map(manager).collect(),
            current: 0,
            failures: ErrorGraph::default(),
            meter: Arc::clone(meter),
        })
    }

    fn allocate(&mut self, bytes: u64, stream: usize) -> crate::Result<ManagedMemoryHandle> {
        self.current = stream;
        self.relocate_when_wanted();
        let (manager, failures) = (&mut self.managers[stream], &mut self.failures);
        let reserved = manager.reserve(bytes, PageUpdate::Allow, failures)?;
        let handle = ManagedMemoryHandle::new();
        manager.bind(reserved, handle.clone(), 0, failures)?;
        Ok(handle)
    }
}

impl RelocatingStreams for Streams {
    fn recording(&mut self) -> bool {
        false
    }

    fn has_outdated(&mut self) -> bool {
        self.managers[self.current].has_outdated()
    }

    fn relocation_need(&mut self) -> RelocationNeed {
        self.managers[self.current].relocation_need()
    }

    fn bytes_allocated(&mut self) -> u64 {
        self.meter.held_bytes()
    }

    fn finish(&mut self) {}

    fn relocate_memory(&mut self, reason: RelocationReason) {
        self.managers[self.current].relocate(&mut InstantCopies, reason, &mut self.failures);
    }

    fn device_has_outdated(&mut self) -> bool {
        self.managers.iter().any(MemoryManagement::has_outdated)
    }

    fn relocate_device_memory(&mut self, reason: RelocationReason) {
        for manager in &mut self.managers {
            manager.relocate(&mut InstantCopies, reason, &mut self.failures);
        }
    }

    fn cleanup_memory(&mut self) {
        self.managers[self.current].cleanup(Cleanup::Explicit, &mut self.failures);
    }
}

struct Storage(Buffers<StorageId>);

impl ComputeStorage for Storage {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let id = StorageId::new();
        self.0.insert(id, size);
        Ok(StorageHandle::new(
            id,
            StorageUtilization { offset: 0, size },
        ))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.0.remove(id);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.0.bytes()
    }
}

struct InstantCopies;

impl CopyQueue<Storage> for InstantCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, _: &mut Storage, _: &StorageCopy) -> Result<(), IoError> {
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}
