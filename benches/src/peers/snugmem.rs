//! snugmem's managers, each with one pool for all streams.

use std::sync::Arc;

use snugmem::{
    AddressRange, ChunkedManager, ComputeStorage, Config, Handle, IoError, MemoryHandle,
    PagedManager, Progress, Request, StorageHandle, StorageId, StorageUtilization, Stream,
    StreamFences, VirtualMemory,
};

use crate::meter::{ALIGNMENT, Buffers, CAPACITY, Meter};
use crate::replay::Allocator;

const GRANULARITY: u64 = 2 << 20;

macro_rules! peer {
    ($name:ident, $manager:ident, $config:expr) => {
        pub struct $name($manager<Device>);

        impl Allocator for $name {
            type Block = Handle;

            fn new(meter: &Arc<Meter>, _streams: usize) -> crate::Result<Self> {
                Ok(Self($manager::with_config(Device::new(meter), $config)?))
            }

            fn allocate(&mut self, bytes: u64, stream: usize) -> crate::Result<Handle> {
                let request = Request::new(bytes).stream(Stream::new(stream as u64));
                Ok(self.0.reserve_on(request, || ())?)
            }

            fn record_use(&mut self, block: &Handle, stream: usize) -> crate::Result<()> {
                Ok(self
                    .0
                    .record_use(&block.binding(), Stream::new(stream as u64))?)
            }
        }
    };
}

peer!(Chunked, ChunkedManager, Config::new());
peer!(Unmoving, ChunkedManager, Config::new().relocation(false));
peer!(Paged, PagedManager, Config::new());

struct Device {
    meter: Arc<Meter>,
    buffers: Buffers<StorageId>,
    next_address: u64,
}

impl Device {
    fn new(meter: &Arc<Meter>) -> Self {
        Self {
            meter: Arc::clone(meter),
            buffers: Buffers::new(meter),
            next_address: GRANULARITY,
        }
    }
}

impl ComputeStorage for Device {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, _: &StorageHandle) {}

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let id = StorageId::new();
        self.buffers.insert(id, size);
        Ok(StorageHandle::new(id, StorageUtilization::Full(size)))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.buffers.remove(id);
    }

    fn flush(&mut self) {}

    fn total_memory(&self) -> Option<u64> {
        Some(CAPACITY)
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }

    fn supports_relocation(&self) -> bool {
        true
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        Ok(())
    }

    fn relocation_copy(&mut self, _: &StorageHandle, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }
}

impl StreamFences for Device {
    fn record(&mut self, _: Stream) -> Result<Progress, IoError> {
        Ok(Progress::Idle)
    }
}

struct Range {
    address: u64,
    id: StorageId,
}

impl AddressRange for Range {
    fn address(&self) -> u64 {
        self.address
    }

    fn id(&self) -> StorageId {
        self.id
    }
}

impl VirtualMemory for Device {
    type Range = Range;
    /// The page's size.
    type Page = u64;

    fn granularity(&self) -> u64 {
        GRANULARITY
    }

    fn reserve_range(&mut self, size: u64) -> Result<Range, IoError> {
        let (address, id) = (self.next_address, StorageId::new());
        let end = address.checked_add(size);
        self.next_address = end.ok_or(IoError::OutOfMemory { size })?;
        Ok(Range { address, id })
    }

    fn create_page(&mut self, size: u64) -> Result<u64, IoError> {
        self.meter.count_allocation(size);
        Ok(size)
    }

    fn map(&mut self, _: &mut Range, _offset: u64, _page: &u64) -> Result<(), IoError> {
        Ok(())
    }

    fn unmap(&mut self, _: &mut Range, _offset: u64, _size: u64) -> Result<(), IoError> {
        Ok(())
    }

    fn release_page(&mut self, page: &mut u64) -> Result<(), IoError> {
        self.meter.count_release(*page);
        Ok(())
    }
}
