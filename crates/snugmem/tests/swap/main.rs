//! Swap, through the public API.

#![cfg(feature = "sim")]

mod allowance;
#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "the other suites use the rest")]
mod common;
mod gate;
#[cfg(all(feature = "host", target_os = "linux"))]
mod queued;
#[cfg(all(feature = "host", target_os = "linux"))]
mod random;
mod rest;
#[path = "../common/random.rs"]
#[cfg(all(feature = "host", target_os = "linux"))]
mod seeded;
mod sleep;

use common::{A, B, MIB, PAGE, assert_clean, on, out_of_memory};
use snugmem::sim::SimDevice;
use snugmem::{Block, Config, DeviceSpan, Paged, PagedPool, Stream};

type SimBlock = Block<Paged<SimDevice>>;

/// A pool on a simulated device. Each block's tag is its address.
struct Job {
    pool: PagedPool<SimDevice>,
    device: SimDevice,
}

fn span(block: &SimBlock) -> DeviceSpan {
    DeviceSpan::new(block.address(), block.size())
}

impl Job {
    /// Both sizes are in pages.
    fn new(device: u64, allowance: u64) -> Self {
        let device = SimDevice::new(device * PAGE);
        let config = Config::new().page_size(PAGE).swap(allowance * PAGE);
        let pool = PagedPool::with_config(device.clone(), config).unwrap();
        Self { pool, device }
    }

    fn filled(&self, pages: u64) -> SimBlock {
        let block = self.pool.allocate(pages * PAGE).unwrap();
        self.write(Stream::DEFAULT, &block);
        block
    }

    fn write(&self, stream: Stream, block: &SimBlock) {
        let _pass = self.pool.gate(stream, [block]).unwrap();
        self.device
            .write(stream, &span(block), block.address())
            .unwrap();
    }

    fn read<'a>(&self, blocks: impl IntoIterator<Item = &'a SimBlock> + Clone) {
        let _pass = self.pool.gate(Stream::DEFAULT, blocks.clone()).unwrap();
        for block in blocks {
            self.device
                .read(Stream::DEFAULT, &span(block), block.address())
                .unwrap();
        }
    }

    /// Its blocks must have been dropped.
    fn end(self) {
        self.pool.check_invariants();
        drop(self.pool);
        assert_clean(&self.device);
    }
}
