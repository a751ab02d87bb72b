//! The runtime and the CUDA back end, on the fake driver.

mod back_end;
mod captures;
mod figures;
mod header;
mod private_pools;
mod random;
#[cfg(target_os = "linux")]
mod sharing;
mod shortage;
mod sleep;
mod streams;

use std::ops::Deref;
use std::sync::Arc;

use snugmem_fake_driver::{Fake, driver, old_driver};
use snugmem_runtime::{Error, Gpu, Order, PoolId, RawStream, Runtime, Settings};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const POOL: PoolId = PoolId {
    first: 1,
    second: 0,
};
const LEGACY: RawStream = RawStream {
    handle: 0,
    is_lasting: true,
};

/// A runtime on two GPUs of 1 GiB. Its drop checks that no rule was broken.
struct Process {
    runtime: Arc<Runtime>,
    fake: Fake,
}

impl Process {
    fn new() -> Self {
        Self::on(false, [GIB; 2])
    }

    fn on(is_old_driver: bool, capacities: [u64; 2]) -> Self {
        let fake = Fake::start(&capacities);
        let runtime = Runtime::new(if is_old_driver { old_driver } else { driver }).into();
        Self { runtime, fake }
    }

    fn with(settings: Settings) -> Self {
        let process = Self::new();
        process.configure(settings);
        process
    }

    /// One of the framework's own streams, on GPU 0.
    fn lasting(&self) -> RawStream {
        RawStream {
            is_lasting: true,
            ..self.external()
        }
    }

    fn external(&self) -> RawStream {
        RawStream {
            handle: self.fake.stream(0, false),
            is_lasting: false,
        }
    }

    fn first(&self) -> &Gpu {
        self.gpu(0).unwrap()
    }

    fn try_order(&self, order: Order) -> Result<u64, Error> {
        // SAFETY: the fake driver reports a stream that is gone.
        Ok(unsafe { self.runtime.allocate(&order, || ()) }?.address)
    }

    #[track_caller]
    fn allocate(&self, stream: RawStream, bytes: u64) -> u64 {
        self.try_order(order(stream, bytes)).unwrap()
    }

    #[track_caller]
    fn allocate_on_gpu(&self, device: usize, bytes: u64) -> u64 {
        let order = order(LEGACY, bytes);
        self.try_order(Order { device, ..order }).unwrap()
    }

    #[track_caller]
    fn in_pool(&self, stream: RawStream, bytes: u64) -> u64 {
        let (order, pool) = (order(stream, bytes), POOL);
        self.try_order(Order { pool, ..order }).unwrap()
    }

    /// Allocates a block, and queues work on its stream that fills it with `tag`.
    #[track_caller]
    fn filled(&self, stream: RawStream, bytes: u64, tag: u64) -> u64 {
        let address = self.allocate(stream, bytes);
        (self.fake.write(stream.handle, address, bytes, tag)).unwrap();
        address
    }

    #[track_caller]
    fn free(&self, address: u64) {
        self.runtime.free(address).unwrap();
    }

    #[track_caller]
    fn record_use(&self, address: u64, user: usize, stream: RawStream) {
        // SAFETY: the fake driver reports a stream that is gone.
        unsafe { self.runtime.record_use(address, user, stream) }.unwrap();
    }

    fn is_short_of(&self, bytes: u64) -> bool {
        let outcome = self.try_order(order(LEGACY, bytes)).map(|it| self.free(it));
        matches!(outcome, Err(Error::OutOfMemory(_)))
    }
}

fn order(stream: RawStream, bytes: u64) -> Order {
    Order {
        stream,
        bytes,
        ..Order::default()
    }
}

impl Deref for Process {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.runtime
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.opened().for_each(Gpu::check_invariants);
            assert_eq!(self.fake.violations(), [""; 0]);
        }
    }
}
