//! A device with the fence check taken out, to show that the tests would notice.

use snugmem::cuda::{CudaDevice, CudaPage, CudaRange};
use snugmem::{
    ComputeStorage, DeviceSpan, IoError, Progress, StorageHandle, StorageId, Stream, StreamFences,
    VirtualMemory,
};

/// Says that every stream is idle.
pub struct AlwaysIdle(pub CudaDevice);

impl StreamFences for AlwaysIdle {
    fn record(&mut self, _: Stream) -> Result<Progress, IoError> {
        Ok(Progress::Idle)
    }
}

impl ComputeStorage for AlwaysIdle {
    type Resource = DeviceSpan;

    fn alignment(&self) -> usize {
        self.0.alignment()
    }
    fn get(&mut self, handle: &StorageHandle) -> DeviceSpan {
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
    fn total_memory(&self) -> Option<u64> {
        self.0.total_memory()
    }
    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }
}

impl VirtualMemory for AlwaysIdle {
    type Range = CudaRange;
    type Page = CudaPage;

    fn granularity(&self) -> u64 {
        self.0.granularity()
    }
    fn reserve_range(&mut self, size: u64) -> Result<CudaRange, IoError> {
        self.0.reserve_range(size)
    }
    fn create_page(&mut self, size: u64) -> Result<CudaPage, IoError> {
        self.0.create_page(size)
    }
    fn map(&mut self, range: &mut CudaRange, offset: u64, page: &CudaPage) -> Result<(), IoError> {
        self.0.map(range, offset, page)
    }
    fn unmap(&mut self, range: &mut CudaRange, offset: u64, size: u64) -> Result<(), IoError> {
        // An unmap under a running kernel is a fault, which would end every other test too.
        self.0.relocation_barrier()?;
        self.0.unmap(range, offset, size)
    }
    fn release_page(&mut self, page: &mut CudaPage) -> Result<(), IoError> {
        self.0.release_page(page)
    }
}
