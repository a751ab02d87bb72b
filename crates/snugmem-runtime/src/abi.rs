//! The runtime for C++, through which the shim for PyTorch reaches it. Each function only passes
//! its call on, and that call documents it.
//!
//! # Safety
//!
//! Every pointer is valid for its type, and a stream is as [`Runtime::allocate`] asks.
//!
//! [`Runtime::allocate`]: crate::Runtime::allocate

#![allow(missing_docs, clippy::missing_safety_doc, reason = "see above")]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use crate::{
    Audience, Block, Error, Event, Gpu, Listener, Order, PoolId, RawStream, Receipt, Segment, Stat,
    Stats, runtime,
};

/// How a call went. After a failure, `snugmem_runtime_last_error` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    Ok,
    OutOfMemory,
    Failed,
}

/// A part of a space.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Extent {
    pub offset: u64,
    pub bytes: u64,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[inline]
fn call(body: impl FnOnce() -> Result<(), Error>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(error)) => fail(error),
        Err(_) => fail(Error::Panicked),
    }
}

#[cold]
fn fail(error: Error) -> Status {
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    // A call from a destructor may come after the thread's variables have gone.
    _ = LAST_ERROR.try_with(|last| last.replace(message));
    match error {
        Error::OutOfMemory(_) => Status::OutOfMemory,
        _ => Status::Failed,
    }
}

/// Runs `body` on a GPU, which is opened if need be.
fn on_gpu(device: usize, body: impl FnOnce(&Gpu)) -> Status {
    call(|| runtime().gpu(device).map(body))
}

/// Runs `body` on a GPU, unless that has never been used.
fn if_open(device: usize, body: impl FnOnce(&Gpu)) -> Status {
    call(|| runtime().if_open(device).map(|gpu| _ = gpu.map(body)))
}

/// It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_last_error() -> *const c_char {
    (LAST_ERROR.try_with(|last| last.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_allocate(
    order: &Order,
    relieve: extern "C" fn(),
    receipt: &mut Receipt,
) -> Status {
    // SAFETY: the module's contract.
    call(|| unsafe { runtime().allocate(order, || relieve()) }.map(|it| *receipt = it))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_free(address: u64, receipt: &mut Receipt) -> Status {
    call(|| runtime().free(address).map(|it| *receipt = it))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_record_use(
    address: u64,
    user: usize,
    stream: RawStream,
) -> Status {
    // SAFETY: the module's contract.
    call(|| unsafe { runtime().record_use(address, user, stream) })
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_block(address: u64, block: &mut Block) -> Status {
    call(|| runtime().block(address).map(|it| *block = it))
}

/// With a private pool, it touches only that, and waits for nothing.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_empty_cache(pool: PoolId) -> Status {
    call(|| match pool {
        PoolId::NONE => runtime().empty_cache(),
        _ => runtime().opened().try_for_each(|gpu| gpu.trim_pool(pool)),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_set_fraction(device: usize, fraction: f64) -> Status {
    call(|| runtime().set_fraction(device, fraction))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_fraction(device: usize) -> f64 {
    runtime().fraction(device)
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_allowed_bytes(device: usize, bytes: &mut u64) -> Status {
    on_gpu(device, |gpu| *bytes = gpu.allowed_bytes())
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_room(device: usize, bytes: &mut u64) -> Status {
    on_gpu(device, |gpu| *bytes = gpu.room())
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_grant_access(device: usize, peer: usize) -> Status {
    call(|| runtime().grant_access(device, peer))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_begin_capture(device: usize) -> Status {
    on_gpu(device, Gpu::begin_capture)
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_end_capture(device: usize) -> Status {
    on_gpu(device, Gpu::end_capture)
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_retain_pool(device: usize, pool: PoolId) -> Status {
    on_gpu(device, |gpu| gpu.retain_pool(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_release_pool(device: usize, pool: PoolId) -> Status {
    call(|| runtime().gpu(device)?.release_pool(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_pool_users(
    device: usize,
    pool: PoolId,
    users: &mut u32,
) -> Status {
    if_open(device, |gpu| *users = gpu.pool_users(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_offer_pool(
    device: usize,
    pool: PoolId,
    is_offered: bool,
) -> Status {
    if_open(device, |gpu| gpu.offer_pool(pool, is_offered))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_allocate_at(
    address: u64,
    order: &Order,
    receipt: &mut Receipt,
) -> Status {
    call(|| {
        let gpu = runtime().gpu(order.device)?;
        // SAFETY: the module's contract.
        unsafe { gpu.allocate_at(address, order) }.map(|it| *receipt = it)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_restore_block(block: &Block, receipt: &mut Receipt) -> Status {
    call(|| (runtime().gpu(block.device)?.restore_block(block)).map(|it| *receipt = it))
}

/// The order has the size of the space. There are `count` segments.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_restore_space(
    address: u64,
    order: &Order,
    is_small: bool,
    segments: *const Extent,
    count: usize,
) -> Status {
    let range = |offset: u64, size: u64| {
        let start = address.saturating_add(offset);
        start..start.saturating_add(size)
    };
    // SAFETY: the module's contract.
    let segments = (0..count).map(|at| unsafe { *segments.add(at) });
    let segments = Vec::from_iter(segments.map(|it| range(it.offset, it.bytes)));
    call(|| {
        (runtime().gpu(order.device)?).restore_space(
            order,
            range(0, order.bytes),
            is_small,
            &segments,
        )
    })
}

/// `visit` is shown the held bytes of each private pool, as three quantities.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_stats(
    device: usize,
    stats: &mut Stats,
    visit: Option<extern "C" fn(context: *mut c_void, pool: PoolId, held_bytes: *const Stat)>,
    context: *mut c_void,
) -> Status {
    if_open(device, |gpu| {
        *stats = gpu.stats();
        if let Some(visit) = visit {
            (gpu.private_pool_stats().iter()).for_each(|(id, it)| visit(context, *id, it.as_ptr()));
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_reset_peaks(device: usize) -> Status {
    if_open(device, Gpu::reset_peaks)
}

#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_reset_sums(device: usize) -> Status {
    if_open(device, Gpu::reset_sums)
}

/// For every GPU. `visit` must not call the runtime.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_visit_segments(
    visit: extern "C" fn(
        context: *mut c_void,
        segment: &Segment,
        blocks: *const Block,
        count: usize,
    ),
    context: *mut c_void,
) -> Status {
    call(|| {
        for gpu in runtime().opened() {
            gpu.visit_segments(|segment, blocks| {
                visit(context, segment, blocks.as_ptr(), blocks.len())
            });
        }
        Ok(())
    })
}

/// `listen` is called on the thread that caused each event. Null stops that.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_listen(
    listen: Option<extern "C" fn(context: *mut c_void, event: &Event)>,
    context: *mut c_void,
) {
    let context = context.expose_provenance();
    let listener = listen.map(|listen| -> Listener {
        Arc::new(move |event| listen(ptr::with_exposed_provenance_mut(context), event))
    });
    runtime().listen(Audience::History, listener);
}

/// Writes a ticket of at most 128 bytes with its final zero, and the block's offset.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_runtime_share(
    address: u64,
    ticket: &mut [c_char; 128],
    offset: &mut u64,
) -> Status {
    call(|| {
        let share = runtime().share(address)?;
        let text;
        (text, *offset) = (share.0.to_text(), share.1);
        let bytes = text.bytes().chain([0]);
        (ticket.iter_mut().zip(bytes)).for_each(|(to, from)| *to = from as c_char);
        Ok(())
    })
}

/// Leaves `received` null if the handle is some other allocator's.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_receive(
    device: usize,
    handle: *const c_char,
    length: usize,
    received: &mut *const c_void,
    address: &mut u64,
) -> Status {
    // SAFETY: the module's contract.
    let handle = unsafe { std::slice::from_raw_parts(handle.cast(), length) };
    call(|| {
        if let Some(mapping) = runtime().receive(device, handle)? {
            (*address, *received) = (mapping.address(), Arc::into_raw(mapping).cast());
        }
        Ok(())
    })
}

#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_runtime_close(received: *const c_void) {
    // SAFETY: it came from `snugmem_runtime_receive`, and is closed once.
    drop(unsafe { Arc::from_raw(received.cast::<crate::sharing::Received>()) });
}
