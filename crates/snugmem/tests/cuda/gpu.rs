//! The GPU, set up for one test at a time.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaStream;
use snugmem::cuda::CudaDevice;
use snugmem::{DeviceSpan, Fence, Progress, Stream, StreamFences};

use crate::kernels::{Gate, Kernels, Mismatch};

pub const MIB: u64 = 1 << 20;

pub struct Gpu {
    pub device: CudaDevice,
    kernels: Arc<Kernels>,
    /// Gates and captures affect the whole context, so tests take turns.
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    /// The first GPU, or `None` if the test should skip.
    pub fn open() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        /// Keeps the context between tests, for making one takes most of a second.
        static FIRST: Mutex<Option<CudaDevice>> = Mutex::new(None);

        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = CudaDevice::open(0)
            .inspect_err(|why| crate::require::skip("cuda", why))
            .ok()?;
        FIRST.lock().unwrap().get_or_insert_with(|| device.clone());
        let kernels = Kernels::load(device.context()).unwrap();
        Some(Self {
            device,
            kernels,
            _turn,
        })
    }

    pub fn lane(&self) -> Lane {
        let cuda = self.device.context().new_stream().unwrap();
        Lane {
            stream: self.device.add_stream(Arc::clone(&cuda)).unwrap(),
            cuda,
            device: self.device.clone(),
            kernels: Arc::clone(&self.kernels),
        }
    }

    /// Waits for all work, and gives the first check that failed.
    pub fn verdict(&self) -> Option<Mismatch> {
        self.device.context().synchronize().unwrap();
        self.kernels.check_gates().unwrap();
        self.kernels.mismatch()
    }
}

/// One stream, and the work that can be queued on it.
pub struct Lane {
    pub stream: Stream,
    pub cuda: Arc<CudaStream>,
    device: CudaDevice,
    kernels: Arc<Kernels>,
}

impl Lane {
    pub fn fill(&self, span: &DeviceSpan, tag: u64) {
        self.kernels.fill(&self.cuda, span, tag).unwrap();
    }

    pub fn check(&self, span: &DeviceSpan, tag: u64) {
        self.kernels.check(&self.cuda, span, tag).unwrap();
    }

    /// Queues a kernel that runs until the gate is dropped.
    pub fn stall(&self) -> Gate {
        self.kernels.shut_gate(&self.cuda).unwrap()
    }

    /// A fence after the work of the stream, which must be busy.
    pub fn fence(&self) -> Arc<dyn Fence> {
        match self.device.clone().record(self.stream).unwrap() {
            Progress::Busy(fence) => fence,
            progress => panic!("expected a busy stream, but it is {progress:?}"),
        }
    }

    pub fn finish(&self) {
        self.cuda.synchronize().unwrap();
    }
}
