//! Allocating and freeing for a framework.

use std::ffi::c_void;
use std::mem::offset_of;

use snugmem_framework::{Allocated, RawStream, cuda};

use super::{PoolId, ordinal};
use crate::arguments::{Growable, answer, fill};
use crate::status::{Status, guard};

/// A framework's stream.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FrameworkStream {
    /// The `cudaStream_t`, which must be alive during the call.
    pub handle: *mut c_void,
    /// Whether it stays alive for good. If not, it is touched only during calls that name it.
    pub is_kept: bool,
}

impl FrameworkStream {
    /// # Safety
    ///
    /// The stream is as its fields say.
    unsafe fn raw(self) -> RawStream {
        let handle = self.handle.expose_provenance() as u64;
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_kept {
                RawStream::kept(handle)
            } else {
                RawStream::borrowed(handle)
            }
        }
    }
}

/// A block that was just allocated or freed, with its device's totals afterwards.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct FrameworkBlock {
    /// Set by `SNUGMEM_INIT`.
    pub struct_size: u64,
    /// The block's address, which is 0 for zero bytes.
    pub address: u64,
    /// Its device's ordinal.
    pub device: u64,
    /// Its size, rounded.
    pub bytes: u64,
    /// The rounded bytes of all that device's live blocks.
    pub allocated_bytes: u64,
    /// The bytes held on that device.
    pub held_bytes: u64,
}

// SAFETY: it is integers of one size, with the size first.
unsafe impl Growable for FrameworkBlock {
    const FIRST_SIZE: usize = offset_of!(Self, held_bytes) + 8;
}

impl From<Allocated> for FrameworkBlock {
    fn from(it: Allocated) -> Self {
        let Allocated {
            address,
            device,
            bytes,
            allocated_bytes,
            held_bytes,
            ..
        } = it;
        Self {
            address,
            device: device as u64,
            bytes,
            allocated_bytes,
            held_bytes,
            ..Self::empty()
        }
    }
}

/// Allocates a block for work on `stream`, in a private pool unless `pool` is zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_allocate(
    device: i32,
    bytes: u64,
    stream: FrameworkStream,
    pool: PoolId,
    block: *mut FrameworkBlock,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        fill(block, || {
            Ok(cuda()
                .allocate(ordinal(device)?, bytes, stream.raw(), pool.private())?
                .into())
        })
    }
}

/// Brings back a block that a private pool once had, at the same address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_allocate_at(
    device: i32,
    address: u64,
    bytes: u64,
    stream: FrameworkStream,
    pool: PoolId,
    block: *mut FrameworkBlock,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        fill(block, || {
            Ok(cuda()
                .allocate_at(ordinal(device)?, address, bytes, stream.raw(), pool.into())?
                .into())
        })
    }
}

/// Frees a block, which work on its own stream and on those recorded may still use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_free(
    address: u64,
    block: *mut FrameworkBlock,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { fill(block, || Ok(cuda().free(address)?.into())) }
}

/// Says that work on `stream`, which belongs to `device`, uses a block too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_record_use(
    address: u64,
    device: i32,
    stream: FrameworkStream,
) -> Status {
    // SAFETY: the crate's contract.
    guard(|| Ok(cuda().record_use(address, ordinal(device)?, unsafe { stream.raw() })?))
}

/// Reads the rounded size of a live block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_get_size(address: u64, bytes: *mut u64) -> Status {
    // SAFETY: the crate's contract.
    unsafe { answer(bytes, 0, || Ok(cuda().size_of(address)?)) }
}

/// Reads about the largest block that could be allocated now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_get_room(device: i32, bytes: *mut u64) -> Status {
    // SAFETY: the crate's contract.
    unsafe { answer(bytes, 0, || Ok(cuda().room(ordinal(device)?)?)) }
}

/// Gives all idle memory back, after waiting for the devices unless a graph is being captured.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_empty_cache() -> Status {
    guard(|| Ok(cuda().empty_cache()?))
}

/// Limits the memory held to a fraction of a device, from 0 to 1.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_set_fraction(device: i32, fraction: f64) -> Status {
    guard(|| Ok(cuda().set_fraction(ordinal(device)?, fraction)?))
}

/// Reads the fraction of a device that may be held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_get_fraction(device: i32, fraction: *mut f64) -> Status {
    // SAFETY: the crate's contract.
    unsafe { answer(fraction, 1.0, || Ok(cuda().fraction(ordinal(device)?)?)) }
}

/// Lets the device `peer` reach all the memory of `device`, now and later.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_grant_access(device: i32, peer: i32) -> Status {
    guard(|| Ok(cuda().grant_access(ordinal(device)?, ordinal(peer)?)?))
}
