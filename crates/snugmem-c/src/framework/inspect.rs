//! A framework's statistics, snapshots and history.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;

use snugmem_framework::{Event, EventKind, Observer, Stat, cuda};

use super::{PoolId, ordinal};
use crate::arguments::{Growable, fill};
use crate::status::{Failure, Status, guard};

/// One quantity that rises and falls.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FrameworkStat {
    /// Its value now.
    pub current: u64,
    /// Its highest value since the peaks were reset.
    pub peak: u64,
    /// The sum of its rises since the sums were reset.
    pub allocated: u64,
    /// The sum of its falls since then.
    pub freed: u64,
}

/// One device's statistics. Each array is for all blocks, for small ones and for large ones.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct FrameworkStats {
    /// Set by `SNUGMEM_INIT`.
    pub struct_size: u64,
    /// Live blocks.
    pub blocks: [FrameworkStat; 3],
    /// Their bytes, rounded.
    pub allocated_bytes: [FrameworkStat; 3],
    /// Their bytes, as asked for.
    pub requested_bytes: [FrameworkStat; 3],
    /// Pages held.
    pub pages: [FrameworkStat; 3],
    /// Their bytes.
    pub held_bytes: [FrameworkStat; 3],
    /// Requests that the pool alone could not serve.
    pub retries: u64,
    /// Requests that failed for lack of room.
    pub failures: u64,
    /// Waits for the whole device.
    pub synchronizations: u64,
}

// SAFETY: it is integers of one size, with the size first.
unsafe impl Growable for FrameworkStats {
    const FIRST_SIZE: usize = offset_of!(Self, synchronizations) + 8;
}

/// A block that has not been freed.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FrameworkLiveBlock {
    /// Its address.
    pub address: u64,
    /// Its size, as asked for.
    pub requested_bytes: u64,
    /// Its size, rounded.
    pub bytes: u64,
    /// Its stream.
    pub stream: *mut c_void,
}

/// A run of addresses that has memory behind it. It lasts for one call of the visitor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct FrameworkSegment {
    /// The device's ordinal.
    pub device: i32,
    /// Whether it is for small blocks.
    pub is_small: bool,
    /// The first address.
    pub address: u64,
    /// The bytes of memory.
    pub bytes: u64,
    /// The private pool that it belongs to.
    pub pool: PoolId,
    /// Its blocks, in address order.
    pub blocks: *const FrameworkLiveBlock,
    /// How many there are.
    pub block_count: usize,
}

/// What happened. Later versions may add kinds.
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
#[non_exhaustive]
pub enum FrameworkEventKind {
    /// A block was allocated.
    Allocate = 0,
    /// A block was freed.
    Free = 1,
    /// A block is used on another stream too.
    Use = 2,
    /// Addresses got memory behind them.
    Map = 3,
    /// Addresses lost their memory.
    Unmap = 4,
}

/// One thing that happened on one device. It lasts for one call of the listener.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct FrameworkEvent {
    /// What happened.
    pub kind: FrameworkEventKind,
    /// The device's ordinal.
    pub device: i32,
    /// The first address.
    pub address: u64,
    /// The size, as it was asked for.
    pub bytes: u64,
    /// The block's stream, or the one that uses it.
    pub stream: *mut c_void,
    /// The block's private pool.
    pub pool: PoolId,
}

impl From<&Event> for FrameworkEvent {
    fn from(event: &Event) -> Self {
        let kind = match event.kind {
            EventKind::Allocate => FrameworkEventKind::Allocate,
            EventKind::Free => FrameworkEventKind::Free,
            EventKind::Use => FrameworkEventKind::Use,
            EventKind::Map => FrameworkEventKind::Map,
            EventKind::Unmap => FrameworkEventKind::Unmap,
        };
        let Event {
            device,
            address,
            bytes,
            stream,
            pool,
            ..
        } = *event;
        Self {
            kind,
            device: device as i32,
            address,
            bytes,
            stream: pointer(stream),
            pool: PoolId::of(pool),
        }
    }
}

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Reads a device's statistics, which are zero until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_get_stats(
    device: i32,
    stats: *mut FrameworkStats,
) -> Status {
    let convert = |stats: [Stat; 3]| {
        stats.map(
            |Stat {
                 current,
                 peak,
                 allocated,
                 freed,
             }| FrameworkStat {
                current,
                peak,
                allocated,
                freed,
            },
        )
    };
    let read = || {
        let stats = cuda().stats(ordinal(device)?)?;
        Ok(FrameworkStats {
            blocks: convert(stats.blocks),
            allocated_bytes: convert(stats.allocated_bytes),
            requested_bytes: convert(stats.requested_bytes),
            pages: convert(stats.pages),
            held_bytes: convert(stats.held_bytes),
            retries: stats.retries,
            failures: stats.failures,
            synchronizations: stats.synchronizations,
            ..FrameworkStats::empty()
        })
    };
    // SAFETY: the crate's contract.
    unsafe { fill(stats, read) }
}

/// Starts a device's peaks again from the present.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_reset_peaks(device: i32) -> Status {
    guard(|| Ok(cuda().reset_peaks(ordinal(device)?)?))
}

/// Starts a device's sums again from zero.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_reset_sums(device: i32) -> Status {
    guard(|| Ok(cuda().reset_sums(ordinal(device)?)?))
}

/// Calls `visit` with `context` for every device's segments, in address order, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_visit_segments(
    visit: Option<unsafe extern "C" fn(context: *mut c_void, segment: *const FrameworkSegment)>,
    context: *mut c_void,
) -> Status {
    guard(|| {
        let visit = visit.ok_or_else(|| Failure::bad_argument("visit is null"))?;
        for segment in cuda().segments() {
            let blocks = Vec::from_iter(segment.blocks.iter().map(|block| FrameworkLiveBlock {
                address: block.address,
                requested_bytes: block.requested_bytes,
                bytes: block.bytes,
                stream: pointer(block.stream),
            }));
            let segment = FrameworkSegment {
                device: segment.device as i32,
                is_small: segment.is_small,
                address: segment.address,
                bytes: segment.bytes,
                pool: PoolId::of(segment.pool),
                blocks: blocks.as_ptr(),
                block_count: blocks.len(),
            };
            // SAFETY: the caller's function takes its context, and the segment outlives the call.
            unsafe { visit(context, &segment) };
        }
        Ok(())
    })
}

/// Has `listen` called with `context` for every event from now on, or with null, stops that.
///
/// It is called on the thread that caused the event, and must not call snugmem.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_set_history(
    listen: Option<unsafe extern "C" fn(context: *mut c_void, event: *const FrameworkEvent)>,
    context: *mut c_void,
) -> Status {
    let context = context.expose_provenance() as u64;
    guard(|| {
        cuda().set_history(listen.map(|listen| -> Observer {
            // SAFETY: the caller's function takes its context on any thread.
            Box::new(move |event| unsafe { listen(pointer(context), &event.into()) })
        }));
        Ok(())
    })
}
