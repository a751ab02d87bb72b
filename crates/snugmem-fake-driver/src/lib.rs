//! A CUDA driver for tests, over the simulated device. It has addresses but no bytes.
//!
//! A Rust test holds a [`Fake`]. As a library named `libcuda.so.1` it has two GPUs of 1 GiB.
//!
//! | As the real driver does, it | And a test learns of it by |
//! |---|---|
//! | Gives a destroyed stream's handle to the next new one, while the old one's work goes on | A violation, if a dead handle is used |
//! | Breaks a capture at a query of its stream or its id, at a fence or a wait for the context, and at an unsafe call outside relaxed mode | The end of that capture |
//! | Unmaps and releases at once, whatever work is unfinished | A violation |
//! | Lets a peer reach only the mappings that were opened to it | A failed read or write |
//! | Destroys a context's streams and events at its reset | A violation, if one is used |
//! | Has 128 TiB of addresses | A failed reservation |

#![allow(clippy::missing_panics_doc, reason = "a panic fails the test")]

mod allocators;
mod calls;
mod machine;
mod memory;
mod streams;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use machine::{Machine, machine};
use snugmem::IoError;
use snugmem::cuda::internal::Driver;

/// The driver, as its test sees it. Tests take turns, since the driver's calls have no argument
/// that could tell them apart.
#[derive(Debug)]
pub struct Fake {
    _turn: Option<MutexGuard<'static, ()>>,
}

/// The functions of a driver for CUDA 13.
///
/// # Errors
///
/// When the fake lacks one that the back end needs.
pub fn driver() -> Result<&'static Driver, IoError> {
    static DRIVER: LazyLock<Result<Driver, IoError>> = LazyLock::new(|| calls::without(""));
    DRIVER.as_ref().map_err(Clone::clone)
}

/// Those of one from before CUDA 12.5, which cannot fence a context.
///
/// # Errors
///
/// As for [`driver`].
pub fn old_driver() -> Result<&'static Driver, IoError> {
    static DRIVER: LazyLock<Result<Driver, IoError>> =
        LazyLock::new(|| calls::without("cuCtxRecordEvent"));
    DRIVER.as_ref().map_err(Clone::clone)
}

impl Fake {
    /// A new machine, with GPUs of these sizes.
    pub fn start(capacities: &[u64]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let old = std::mem::replace(&mut *machine(), Machine::new(capacities));
        drop(old);
        Self { _turn: Some(_turn) }
    }

    /// The handle of a new stream. Only a blocking one is tied to the legacy stream.
    pub fn stream(&self, gpu: usize, is_blocking: bool) -> u64 {
        machine().create_stream(gpu, is_blocking)
    }

    /// Destroys a stream. Returns a handle by which the test alone can still finish its work.
    pub fn destroy(&self, stream: u64) -> u64 {
        machine().destroy_stream(stream)
    }

    /// Makes a stream busy: its work stays unfinished until it is waited for.
    pub fn hold(&self, stream: u64) {
        machine().set_busy(stream, true);
    }

    /// Finishes a stream's work, and makes it idle.
    pub fn finish(&self, stream: u64) {
        machine().set_busy(stream, false);
    }

    /// Queues work that fills a block with `tag`. In a capture it only adds a node.
    ///
    /// # Errors
    ///
    /// When that would fault, or race with other work.
    pub fn write(&self, stream: u64, address: u64, bytes: u64, tag: u64) -> Result<(), String> {
        machine().launch(stream, address, bytes, tag, true)
    }

    /// Queues work that expects `tag` in a block.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write), and when it has another.
    pub fn read(&self, stream: u64, address: u64, bytes: u64, tag: u64) -> Result<(), String> {
        machine().launch(stream, address, bytes, tag, false)
    }

    /// Begins a capture in global mode.
    pub fn begin_capture(&self, stream: u64) {
        machine().begin_capture(stream);
    }

    /// Makes `stream` follow the captured work of `other`, and so join its capture.
    pub fn follow(&self, stream: u64, other: u64) {
        machine().follow(stream, other);
    }

    /// Ends a capture.
    ///
    /// # Errors
    ///
    /// With the call that broke it.
    pub fn end_capture(&self, stream: u64) -> Result<(), &'static str> {
        machine().end_capture(stream)
    }

    /// The bytes in a GPU's pages.
    pub fn held_bytes(&self, gpu: usize) -> u64 {
        machine().gpus[gpu].held
    }

    /// The bytes in the host's pages.
    pub fn host_bytes(&self) -> u64 {
        machine().sim.usage().host_bytes
    }

    /// Sets how much host memory there is for pages.
    pub fn set_host_capacity(&self, bytes: u64) {
        machine().sim.set_host_capacity(bytes);
    }

    /// How many calls there have been of the functions whose names begin so.
    pub fn calls(&self, prefix: &str) -> u64 {
        machine().calls(prefix)
    }

    /// Makes the `nth` call from now fail with this status, and says whether the last failure that
    /// was planned has happened. Zero plans none.
    pub fn fail_call(&self, nth: u64, status: u32) -> bool {
        let failure = (nth > 0).then_some((nth, status));
        std::mem::replace(&mut machine().failure, failure).is_none()
    }

    /// Runs `action` once, just before the next call of `function`, as another thread might.
    pub fn before(&self, function: &'static str, action: impl FnOnce(&Self) + Send + 'static) {
        machine().hook = Some((function, Box::new(action)));
    }

    /// The rules broken so far.
    pub fn violations(&self) -> Vec<String> {
        machine().violations()
    }
}
