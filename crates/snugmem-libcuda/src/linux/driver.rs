//! The real driver, as the hooks call it. A handle is an integer here, which the C calling
//! convention passes as it does a pointer.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{c_char, c_void};
use std::mem;
use std::sync::OnceLock;

use snugmem::cuda::internal::installed_function;

/// A `CUresult`.
pub type Status = u32;
pub type Outcome<T = ()> = Result<T, Status>;
pub type Handle = usize;
/// Where a call writes a result. The caller may give null.
pub type Out<'a, T> = Option<&'a mut mem::MaybeUninit<T>>;

pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
pub const MAP_FAILED: Status = 205;
pub const NOT_FOUND: Status = 500;
pub const NOT_SUPPORTED: Status = 801;
pub const UNKNOWN: Status = 999;

pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;

pub fn outcome(status: Status) -> Outcome {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// Calls the real function `$name`, which must have the signature that the types give.
macro_rules! call_real {
    ($name:ident($($argument:ident: $kind:ty),*)) => {{
        static FUNCTION: $crate::linux::driver::Function = $crate::linux::driver::Function::new();
        match FUNCTION.get::<unsafe extern "C" fn($($kind),*) -> u32>(stringify!($name)) {
            Some(function) => $crate::linux::driver::outcome(function($($argument),*)),
            None => Err($crate::linux::driver::NOT_FOUND),
        }
    }};
}
pub(super) use call_real;

/// One of the real driver's functions, which is looked up at its first call.
pub struct Function(OnceLock<usize>);

impl Function {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// # Safety
    ///
    /// `F` is the type of a pointer to the function `name`.
    #[inline]
    pub unsafe fn get<F>(&self, name: &str) -> Option<F> {
        let address = (self.0).get_or_init(|| installed_function(name).expose_provenance());
        // SAFETY: the caller's promise, and null stands for `None`.
        unsafe { mem::transmute_copy(address) }
    }
}

macro_rules! functions {
    (
        safe { $($safe:ident($($value:ident: $value_kind:ty),*);)* }
        unsafe { $($name:ident($($argument:ident: $kind:ty),*);)* }
    ) => {
        $(
            #[inline]
            pub fn $safe($($value: $value_kind),*) -> Outcome {
                // SAFETY: the signature is the driver's, its pointers are references, and it checks
                // the rest.
                unsafe { call_real!($safe($($value: $value_kind),*)) }
            }
        )*
        $(
            /// # Safety
            ///
            /// Its handles are alive, and its pointers are as the driver's manual says.
            #[inline]
            #[allow(clippy::too_many_arguments, reason = "they are the driver's")]
            pub unsafe fn $name($($argument: $kind),*) -> Outcome {
                // SAFETY: the signature is the driver's, and the caller promises the rest.
                unsafe { call_real!($name($($argument: $kind),*)) }
            }
        )*
    };
}

functions! {
    safe {
        cuCtxGetCurrent(context: &mut Handle);
        cuCtxGetDevice(device: &mut i32);
        cuCtxGetFlags(flags: &mut u32);
        cuCtxSetFlags(flags: u32);
        cuCtxSynchronize();
        cuDeviceGetCount(count: &mut i32);
        cuDeviceGetDefaultMemPool(pool: &mut Handle, device: i32);
        cuDeviceGetMemPool(pool: &mut Handle, device: i32);
        cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, is_active: &mut i32);
        cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
        cuEventCreate(event: &mut Handle, flags: u32);
        cuMemAlloc_v2(address: &mut u64, bytes: usize);
        cuMemGetInfo_v2(free: &mut u64, total: &mut u64);
        cuMemHostAlloc(pointer: &mut *mut u64, bytes: usize, flags: u32);
    }
    unsafe {
        cuDevicePrimaryCtxRelease_v2(device: i32);
        cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
        cuEventQuery(event: Handle);
        cuEventRecord(event: Handle, stream: Handle);
        cuEventSynchronize(event: Handle);
        cuFuncGetParamInfo(function: Handle, index: usize, offset: &mut usize, bytes: &mut usize);
        cuKernelGetParamInfo(kernel: Handle, index: usize, offset: &mut usize, bytes: &mut usize);
        cuLaunchKernel(
            function: Handle, x: u32, y: u32, z: u32, threads_x: u32, threads_y: u32, threads_z: u32,
            shared_bytes: u32, stream: Handle, arguments: *const *const u64, extra: usize
        );
        cuMemFree_v2(address: u64);
        cuMemGetAddressRange_v2(base: Out<u64>, bytes: Out<u64>, address: u64);
        cuMemcpyDtoHAsync_v2(to: *mut u64, from: u64, bytes: usize, stream: Handle);
        cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
        cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
        cuModuleLoadData(module: &mut Handle, image: *const c_char);
        cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: u64);
        cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut c_void, address: u64);
        cuStreamGetCaptureInfo_v2(
            stream: Handle, status: &mut u32, id: usize, graph: &mut Handle, nodes: usize, count: usize
        );
        cuStreamGetCtx(stream: Handle, context: &mut Handle);
        cuStreamGetId(stream: Handle, id: &mut u64);
        cuStreamIsCapturing(stream: Handle, status: &mut u32);
        cuStreamSynchronize(stream: Handle);
    }
}

/// The value that `call` writes.
#[inline]
pub fn ask<T: Default>(call: impl FnOnce(&mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// A program's call, which a hook may pass on to the driver as it is.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub real: &'a dyn Fn() -> Outcome,
    /// Whether it came by a name in which the null stream is the thread's own.
    pub is_per_thread: bool,
}

impl Call<'_> {
    #[inline]
    pub fn pass(self) -> Outcome {
        (self.real)()
    }

    /// The handle that means the same stream in any other call.
    #[inline]
    pub fn stream(self, handle: Handle) -> Handle {
        match handle {
            0 if self.is_per_thread => PER_THREAD_STREAM,
            0 => LEGACY_STREAM,
            _ => handle,
        }
    }
}
