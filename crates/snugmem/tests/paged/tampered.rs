//! The simulated device, with a way to interfere between it and the pool.

use std::fmt::Debug;
use std::sync::Arc;

use snugmem::sim::{SimDevice, SimPage, SimRange};
use snugmem::{
    ComputeStorage, DeviceSpan, Fence, IoError, Progress, StorageHandle, StorageId, Stream,
    StreamFences, VirtualMemory,
};

/// Each default passes the call on unchanged.
pub trait Tamper: Debug + Send + Sync + 'static {
    fn skips_map(&self, _offset: u64) -> bool {
        false
    }

    fn record(&self, device: &mut SimDevice, stream: Stream) -> Result<Progress, IoError> {
        device.record(stream)
    }

    fn has_passed(&self, fence: &dyn Fence) -> Result<bool, IoError> {
        fence.has_passed()
    }

    fn wait(&self, fence: &dyn Fence) -> Result<(), IoError> {
        fence.wait()
    }
}

pub struct Tampered<const CLAIMS_HOST: bool = false> {
    device: SimDevice,
    tamper: Arc<dyn Tamper>,
}

impl Tampered {
    pub fn new(device: &SimDevice, tamper: impl Tamper) -> Self {
        Self {
            device: device.clone(),
            tamper: Arc::new(tamper),
        }
    }

    /// The same, but it says that its addresses are the host's.
    pub fn claiming_host(self) -> Tampered<true> {
        let Self { device, tamper } = self;
        Tampered { device, tamper }
    }
}

#[derive(Debug)]
struct TamperedFence {
    fence: Arc<dyn Fence>,
    tamper: Arc<dyn Tamper>,
}

impl Fence for TamperedFence {
    fn has_passed(&self) -> Result<bool, IoError> {
        self.tamper.has_passed(&*self.fence)
    }

    fn wait(&self) -> Result<(), IoError> {
        self.tamper.wait(&*self.fence)
    }
}

impl<const CLAIMS_HOST: bool> StreamFences for Tampered<CLAIMS_HOST> {
    fn record(&mut self, stream: Stream) -> Result<Progress, IoError> {
        Ok(match self.tamper.record(&mut self.device, stream)? {
            Progress::Busy(fence) => {
                let tamper = Arc::clone(&self.tamper);
                Progress::Busy(Arc::new(TamperedFence { fence, tamper }))
            }
            other => other,
        })
    }
}

impl<const CLAIMS_HOST: bool> ComputeStorage for Tampered<CLAIMS_HOST> {
    type Resource = DeviceSpan;

    fn alignment(&self) -> usize {
        self.device.alignment()
    }

    fn get(&mut self, handle: &StorageHandle) -> DeviceSpan {
        self.device.get(handle)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        self.device.alloc(size)
    }

    fn dealloc(&mut self, id: StorageId) {
        self.device.dealloc(id);
    }

    fn flush(&mut self) {
        self.device.flush();
    }

    fn total_memory(&self) -> Option<u64> {
        self.device.total_memory()
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }
}

impl<const CLAIMS_HOST: bool> VirtualMemory for Tampered<CLAIMS_HOST> {
    type Range = SimRange;
    type Page = SimPage;

    const IS_HOST: bool = CLAIMS_HOST;

    fn granularity(&self) -> u64 {
        self.device.granularity()
    }

    fn reserve_range(&mut self, size: u64) -> Result<SimRange, IoError> {
        self.device.reserve_range(size)
    }

    fn create_page(&mut self, size: u64) -> Result<SimPage, IoError> {
        self.device.create_page(size)
    }

    fn map(&mut self, range: &mut SimRange, offset: u64, page: &SimPage) -> Result<(), IoError> {
        if self.tamper.skips_map(offset) {
            return Ok(());
        }
        self.device.map(range, offset, page)
    }

    fn unmap(&mut self, range: &mut SimRange, offset: u64, size: u64) -> Result<(), IoError> {
        self.device.unmap(range, offset, size)
    }

    fn release_page(&mut self, page: &mut SimPage) -> Result<(), IoError> {
        self.device.release_page(page)
    }
}
