//! Makes driver calls work on any thread, and leaves that thread as it was found.

use alloc::sync::Arc;
use core::ffi::c_uint;
use core::marker::PhantomData;
use core::ops::Deref;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;
use core::{mem, ptr};
use std::process;
use std::time::Instant;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};

use super::driver::Driver;
use super::error::Call;
use crate::{DriverError, IoError};

/// A CUDA context, and the time spent in it.
#[derive(Debug)]
pub(super) struct Context {
    pub driver: &'static Driver,
    pub device: CUdevice,
    pub raw: CUcontext,
    /// What keeps it alive. `None` stands for a reference of our own to the primary context.
    owner: Option<Arc<CudaContext>>,
    /// The only process that may use it. A forked child inherits the handles but not the driver.
    process: u32,
    driver_nanos: AtomicU64,
}

// SAFETY: a context's handle may be used on any thread.
unsafe impl Send for Context {}
// SAFETY: as above, and by many at once.
unsafe impl Sync for Context {}

impl Context {
    /// A context of cudarc's, which always uses the installed driver.
    pub fn of_cudarc(driver: &'static Driver, owner: Arc<CudaContext>) -> Self {
        Self::new(driver, owner.cu_device(), owner.cu_ctx(), Some(owner))
    }

    /// The context that a device's users share unless they make their own, for use with cudarc.
    pub fn primary_of_cudarc(driver: &'static Driver, ordinal: usize) -> Result<Self, IoError> {
        let owner = keeping_current(driver, || CudaContext::new(ordinal));
        let failed = |status| Call::new(driver, "opening the device's context", status).check();
        let owner = owner.map_err(|error| failed(error.0 as c_uint).expect_err("it failed"))?;
        Ok(Self::of_cudarc(driver, owner))
    }

    /// The same, with no call that goes round `driver`.
    pub fn primary(driver: &'static Driver, ordinal: usize) -> Result<Self, IoError> {
        let (device, mut raw) = (driver.device(ordinal)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut raw, device) }.check()?;
        Ok(Self::new(driver, device, raw, None))
    }

    fn new(
        driver: &'static Driver,
        device: CUdevice,
        raw: CUcontext,
        owner: Option<Arc<CudaContext>>,
    ) -> Self {
        Self {
            driver,
            device,
            raw,
            owner,
            process: process::id(),
            driver_nanos: AtomicU64::new(0),
        }
    }

    pub fn cudarc(&self) -> &Arc<CudaContext> {
        (self.owner.as_ref()).expect("every public way to open a device makes cudarc's context")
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
        // SAFETY: the context lives as long as `self`.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.raw) }.check()?;
        let mut entered = Entered {
            context: self,
            callers_mode: None,
            start: None,
            _this_thread: PhantomData,
        };
        // In any other mode, a query or an allocation breaks a capture on an unrelated stream.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: the pointer is to a local.
        unsafe { entered.cuThreadExchangeStreamCaptureMode(&mut mode) }.check()?;
        entered.callers_mode = Some(mode);
        Ok(entered)
    }

    fn is_inherited(&self) -> bool {
        process::id() != self.process
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        match self.owner.take() {
            owner if self.is_inherited() => mem::forget(owner),
            // This may destroy the context, which must not then be made current again.
            Some(owner) if current(self.driver) == self.raw => drop(owner),
            Some(owner) => keeping_current(self.driver, || drop(owner)),
            // SAFETY: this gives up the reference that `primary` took.
            None => _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) },
        }
    }
}

/// The driver, while the context is current on this thread in relaxed capture mode.
pub(super) struct Entered<'a> {
    context: &'a Context,
    callers_mode: Option<c_uint>,
    start: Option<Instant>,
    _this_thread: PhantomData<*const ()>,
}

impl Deref for Entered<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.context.driver
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context, and the pointers are to locals. Both calls fail
        // only when the driver has shut down meanwhile.
        unsafe {
            if let Some(mut mode) = self.callers_mode {
                _ = self.cuThreadExchangeStreamCaptureMode(&mut mode);
            }
            _ = self.cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
        if let Some(start) = self.start {
            let nanos = start.elapsed().as_nanos() as u64;
            let total = &self.context.driver_nanos;
            total.fetch_add(nanos, Ordering::Relaxed);
        }
    }
}

/// This thread's context, or null.
fn current(driver: &Driver) -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local, which stays null if the call fails.
    _ = unsafe { driver.cuCtxGetCurrent(&mut context) };
    context
}

/// Runs `work`, in which cudarc replaces this thread's context, and puts the old one back.
fn keeping_current<T>(driver: &Driver, work: impl FnOnce() -> T) -> T {
    let before = current(driver);
    let result = work();
    if current(driver) != before {
        // SAFETY: `before` is the caller's own context, or null, which unbinds.
        _ = unsafe { driver.cuCtxSetCurrent(before) };
    }
    result
}
