//! A CUDA context that the caller owns.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use snugmem::cuda::CudaDevice;
use snugmem::cuda::cudarc::driver::sys::{self, CUcontext, CUdevice};
use snugmem::cuda::cudarc::driver::{CudaContext, DriverError};

use crate::arguments::create;
use crate::device::{Device, Driver};
use crate::status::{Failure, Status};
use crate::streams::lock;

/// cudarc destroys a context with its last wrapper, so the wrappers of borrowed ones stay here.
/// A wrapper is only a handle and a GPU, so it also fits a later context that has the same two.
static BORROWED: Mutex<BTreeMap<(usize, CUdevice), Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

/// # Safety
///
/// The driver has started, and `context` is alive and current.
unsafe fn wrap_current(context: CUcontext) -> Result<Arc<CudaContext>, DriverError> {
    let mut gpu = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetDevice(&mut gpu) }.result()?;
    let (mut borrowed, key) = (lock(&BORROWED), (context.addr(), gpu));
    if let Some(wrapper) = borrowed.get(&key) {
        return Ok(Arc::clone(wrapper));
    }
    // SAFETY: the context is this GPU's, and the wrapper is never dropped.
    let wrapper = unsafe { CudaContext::from_raw_context(gpu as usize, gpu, context) }?;
    borrowed.insert(key, Arc::clone(&wrapper));
    Ok(wrapper)
}

/// # Safety
///
/// The driver has started, and `context` is alive.
unsafe fn wrap(context: CUcontext) -> Result<Arc<CudaContext>, DriverError> {
    // SAFETY: the caller's promise. The pop undoes the push, and its pointer is to a local.
    unsafe {
        sys::cuCtxPushCurrent_v2(context).result()?;
        let wrapper = wrap_current(context);
        sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        wrapper
    }
}

/// Works in the caller's `CUcontext`, which must outlive the device and its resources.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_device_from_cuda(
    context: *mut c_void,
    device: *mut *mut Device,
) -> Status {
    let make = || {
        if context.is_null() {
            return Err(Failure::bad_argument("context is null"));
        }
        CudaDevice::count()?;
        // SAFETY: counting started the driver, and the caller vouches for the context.
        let context = unsafe { wrap(context.cast()) }.map_err(|error| {
            let message = format!("the CUDA context cannot be used: {:?}", error.0);
            Failure::new(Status::Unavailable, message)
        })?;
        Ok(Device::new(Driver::Cuda(CudaDevice::from_context(
            context,
        )?)))
    };
    // SAFETY: the crate's contract.
    unsafe { create(device, make) }
}
