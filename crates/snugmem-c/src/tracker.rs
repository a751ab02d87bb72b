//! The resource that counts.

use std::mem::offset_of;
use std::sync::Arc;

use snugmem::{AnyMemoryResource, TrackedMemoryResource};

use crate::allocation::Allocation;
use crate::arguments::{Growable, Versioned, answer, borrow, create, fill};
use crate::resource::{Resource, Role};
use crate::status::{Failure, Outcome, Status};

/// What a tracker has counted. Bytes are as they were asked for.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct TrackerUsage {
    /// Set by `SNUGMEM_INIT`.
    pub struct_size: u64,
    /// Bytes allocated and not freed.
    pub current_bytes: u64,
    /// The most that `current_bytes` has been.
    pub peak_bytes: u64,
    /// Bytes ever allocated.
    pub total_bytes: u64,
    /// Allocations made.
    pub allocations: u64,
    /// Allocations freed.
    pub deallocations: u64,
}

// SAFETY: it is integers of one size, with the size first.
unsafe impl Growable for TrackerUsage {
    const FIRST_SIZE: usize = offset_of!(Self, deallocations) + 8;
}

fn tracked(resource: &Resource) -> Outcome<&TrackedMemoryResource<AnyMemoryResource>> {
    match &resource.0.role {
        Role::Tracker(tracker) => Ok(tracker),
        _ => Err(Failure::bad_argument("the resource is not a tracker")),
    }
}

/// Makes a tracker in front of `upstream`, which it keeps alive. It counts what passes through.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_resource_tracked(
    upstream: *const Resource,
    tracker: *mut *mut Resource,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        create(tracker, || {
            let upstream = borrow(upstream, "upstream")?;
            let tracker = Arc::new(TrackedMemoryResource::new(upstream.0.memory.clone()));
            Ok(upstream.under(Arc::clone(&tracker), Role::Tracker(tracker)))
        })
    }
}

/// Reads a tracker's counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_tracker_get_usage(
    tracker: *const Resource,
    usage: *mut TrackerUsage,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        fill(usage, || {
            let usage = tracked(borrow(tracker, "tracker")?)?.usage();
            Ok(TrackerUsage {
                current_bytes: usage.current_bytes,
                peak_bytes: usage.peak_bytes,
                total_bytes: usage.total_bytes,
                allocations: usage.allocations,
                deallocations: usage.deallocations,
                ..TrackerUsage::empty()
            })
        })
    }
}

/// Counts the allocations that have not been freed, and lists the oldest `capacity` of them.
///
/// Only the first element of `leaks` needs `SNUGMEM_INIT`. It may be null if `capacity` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_tracker_get_leaks(
    tracker: *const Resource,
    leaks: *mut Allocation,
    capacity: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the crate's contract, by which `leaks` has `capacity` elements.
    unsafe {
        answer(count, 0, || {
            let all = tracked(borrow(tracker, "tracker")?)?.leaks();
            if capacity > 0 {
                let out = Versioned::new(leaks, "leaks")?;
                for (index, it) in all.iter().take(capacity).enumerate() {
                    out.write_at(
                        index,
                        Allocation::new(it.allocation, it.bytes, it.alignment),
                    );
                }
            }
            Ok(all.len())
        })
    }
}
