//! The runtime that PyTorch and CuPy use, on the fake driver.

use std::sync::Arc;

use snugmem_fake_driver::{Fake, driver};
use snugmem_runtime::{Order, RawStream, Runtime};

use crate::Result;
use crate::meter::Meter;
use crate::replay::Allocator;

/// Streams of one GPU. A [`Fake`] must be running.
pub struct RuntimeOnFake {
    runtime: Arc<Runtime>,
    device: usize,
    streams: Vec<RawStream>,
}

impl RuntimeOnFake {
    /// New streams, in the same process.
    pub fn on_gpu(&self, fake: &Fake, device: usize, streams: usize) -> Self {
        let stream = |_| RawStream {
            handle: fake.stream(device, false),
            is_lasting: true,
        };
        Self {
            runtime: Arc::clone(&self.runtime),
            device,
            streams: (0..streams).map(stream).collect(),
        }
    }
}

impl Allocator for RuntimeOnFake {
    type Block = u64;

    /// It has no stream yet.
    fn new(_: &Arc<Meter>, _streams: usize) -> Result<Self> {
        Ok(Self {
            runtime: Arc::new(Runtime::new(driver)),
            device: 0,
            streams: Vec::new(),
        })
    }

    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<u64> {
        let order = Order {
            device: self.device,
            bytes,
            stream: self.streams[stream],
            ..Order::default()
        };
        // SAFETY: the stream is that GPU's, and is never destroyed.
        Ok(unsafe { self.runtime.allocate(&order, || ()) }?.address)
    }

    fn record_use(&mut self, block: &u64, stream: usize) -> Result<()> {
        // SAFETY: as above.
        Ok(unsafe { (self.runtime).record_use(*block, self.device, self.streams[stream]) }?)
    }

    fn free(&mut self, block: u64) {
        self.runtime.free(block).expect("the block is live");
    }
}
