//! Makes driver calls work on any thread, and leaves that thread as it was found.

use alloc::sync::Arc;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;
use core::{mem, ptr};
use std::process;
use std::time::Instant;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUcontext, CUstreamCaptureMode};

use super::error::{check, failure};
use crate::{DriverError, IoError};

/// A CUDA context, and the time spent in it.
#[derive(Debug)]
pub(super) struct Context {
    cuda: mem::ManuallyDrop<Arc<CudaContext>>,
    /// The only process that may use it. A forked child inherits the handles but not the driver.
    process: u32,
    driver_nanos: AtomicU64,
}

impl Context {
    pub fn new(cuda: Arc<CudaContext>) -> Self {
        Self {
            cuda: mem::ManuallyDrop::new(cuda),
            process: process::id(),
            driver_nanos: AtomicU64::new(0),
        }
    }

    /// The context that a device's users share unless they make their own.
    pub fn primary(ordinal: usize) -> Result<Self, IoError> {
        keeping_current(|| CudaContext::new(ordinal))
            .map(Self::new)
            .map_err(|error| failure("opening the device's context", error.0))
    }

    pub fn cuda(&self) -> &Arc<CudaContext> {
        &self.cuda
    }

    pub fn driver_time(&self) -> Duration {
        Duration::from_nanos(self.driver_nanos.load(Ordering::Relaxed))
    }

    /// Readies this thread for driver calls until the guard drops, and counts that as driver time.
    ///
    /// It fails in a forked child and once the driver has shut down. A destructor then does
    /// nothing, for there is nothing left to give back.
    pub fn enter(&self) -> Result<Entered<'_>, IoError> {
        let start = Instant::now();
        let mut entered = self.enter_untimed()?;
        entered.start = Some(start);
        Ok(entered)
    }

    /// As [`enter`](Self::enter), for set-up and for waits on the caller's work.
    pub fn enter_untimed(&self) -> Result<Entered<'_>, IoError> {
        if self.is_inherited() {
            return Err(IoError::DeviceLost(DriverError::new(
                "CUDA cannot be used in a forked child",
            )));
        }
        // SAFETY: `self.cuda` keeps the context alive.
        check("cuCtxPushCurrent", unsafe {
            sys::cuCtxPushCurrent_v2(self.cuda.cu_ctx())
        })?;
        let mut entered = Entered {
            context: self,
            callers_mode: None,
            start: None,
            _this_thread: PhantomData,
        };
        // In any other mode, a query or an allocation breaks a capture on an unrelated stream.
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        entered.callers_mode = Some(exchange_capture_mode(relaxed)?);
        Ok(entered)
    }

    fn is_inherited(&self) -> bool {
        process::id() != self.process
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // SAFETY: the field is not used again.
        let cuda = unsafe { mem::ManuallyDrop::take(&mut self.cuda) };
        if current() == cuda.cu_ctx() {
            // This may destroy the context, which must not then be made current again.
            drop(cuda);
        } else {
            keeping_current(|| drop(cuda));
        }
    }
}

/// Proof that the context is current on this thread, in relaxed capture mode.
pub(super) struct Entered<'a> {
    context: &'a Context,
    callers_mode: Option<CUstreamCaptureMode>,
    start: Option<Instant>,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // Both calls fail only when the driver has shut down meanwhile.
        if let Some(mode) = self.callers_mode {
            let _ = exchange_capture_mode(mode);
        }
        // SAFETY: this thread pushed the context, and the pointer is to a local.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        if let Some(start) = self.start {
            let nanos = start.elapsed().as_nanos() as u64;
            let total = &self.context.driver_nanos;
            total.fetch_add(nanos, Ordering::Relaxed);
        }
    }
}

fn exchange_capture_mode(mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode, IoError> {
    // SAFETY: the pointer is to a local.
    let status = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    check("cuThreadExchangeStreamCaptureMode", status).map(|()| mode)
}

/// This thread's context, or null.
fn current() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local, which stays null if the call fails.
    unsafe { sys::cuCtxGetCurrent(&mut context) };
    context
}

/// Runs `work`, in which cudarc replaces this thread's context, and puts the old one back.
fn keeping_current<T>(work: impl FnOnce() -> T) -> T {
    let before = current();
    let result = work();
    if current() != before {
        // SAFETY: `before` is the caller's own context, or null, which unbinds.
        unsafe { sys::cuCtxSetCurrent(before) };
    }
    result
}
