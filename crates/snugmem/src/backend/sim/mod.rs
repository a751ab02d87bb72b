//! A simulated device: any capacity, no bytes, and the rules and costs of a real one.
//!
//! Use it to test code that manages device memory. It refuses what a driver would refuse, and
//! it also catches what a driver would let pass: reuse of memory under unfinished work.
//!
//! In place of data, memory holds *tags*. Give each block a tag of its own, and
//! [`write`](SimDevice::write) and [`read`](SimDevice::read) it where a kernel would.
//!
//! ```
//! use snugmem::sim::{SimDevice, Violation};
//! use snugmem::{ComputeStorage, Stream};
//!
//! let mut device = SimDevice::new(1 << 30);
//! let buffer = device.alloc(4096)?;
//! let span = device.get(&buffer);
//! let (slow, other) = (Stream::new(1), Stream::new(2));
//!
//! device.hold(slow);
//! device.write(slow, &span, 1)?;
//! // The memory goes to a new owner without a wait for the old one's work.
//! assert!(matches!(device.write(other, &span, 2), Err(Violation::Race { .. })));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod addresses;
mod buffers;
mod contents;
mod costs;
mod fences;
mod memory;
mod paging;
mod relocation;
mod state;
mod streams;
mod violation;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use paging::{SimPage, SimRange};
pub use violation::Violation;

use super::{DeviceSpan, DeviceUsage};
use crate::storage::{DriverError, IoError, Stream};
use contents::Access;
use state::State;

const ALIGNMENT: u64 = 512;
const GRANULARITY: u64 = 2 << 20;

/// A simulated device. Its clones are the same device: keep one, and give one to a pool.
///
/// Buffers are aligned to 512 bytes, and pages are multiples of 2 MiB. Every stream exists, and
/// is idle until it is [held](Self::hold). Waiting for a fence finishes the work before it, and a
/// relocation barrier finishes all work, so nothing ever blocks.
#[derive(Clone)]
pub struct SimDevice {
    state: Arc<Mutex<State>>,
}

impl SimDevice {
    /// A device with `capacity` bytes of memory.
    pub fn new(capacity: u64) -> Self {
        Self::with_capacity(Some(capacity))
    }

    /// A device that reports no total and no free memory, and never fills up.
    pub fn unlimited() -> Self {
        Self::with_capacity(None)
    }

    /// The device's own count of its memory, with the modelled time of its driver.
    pub fn usage(&self) -> DeviceUsage {
        self.state().usage
    }

    /// Whether the device numbered `peer` has been granted access to `address`.
    pub fn is_open_to(&self, peer: usize, address: u64) -> bool {
        self.state()
            .grants
            .iter()
            .any(|(range, to)| *to == peer && range.contains(&address))
    }

    /// Sets how much of the capacity something else has taken.
    pub fn set_foreign_bytes(&self, bytes: u64) {
        self.state().others_bytes = bytes;
    }

    /// Sets how much host memory there is for pages. By default there is no end to it.
    pub fn set_host_capacity(&self, bytes: u64) {
        self.state().host_capacity = Some(bytes);
    }

    /// Makes the `nth` driver call from now fail with [`IoError::Driver`]. The next call is the
    /// first. Each use adds a failure to those already planned.
    pub fn fail_call(&self, nth: u64) {
        let error = DriverError::new("the simulated driver was told to fail this call");
        self.fail_call_with(nth, IoError::Driver(error));
    }

    /// As [`fail_call`](Self::fail_call), with an error of your choice.
    pub fn fail_call_with(&self, nth: u64, error: IoError) {
        let mut state = self.state();
        let call = state.calls.saturating_add(nth);
        state.failures.insert(call, error);
    }

    /// Cancels the failures that have not happened yet.
    pub fn clear_failures(&self) {
        self.state().failures.clear();
    }

    /// The driver calls so far: all that can return an [`IoError`], those on fences too.
    pub fn calls(&self) -> u64 {
        self.state().calls
    }

    /// Makes `stream` busy: work queued from now on stays unfinished. A busy stream always gives
    /// a fence, even if no work was declared with [`write`](Self::write) or [`read`](Self::read).
    pub fn hold(&self, stream: Stream) {
        self.state().streams.hold(stream);
    }

    /// Finishes all but the newest `keep` reads, writes and fences of `stream`. It stays busy.
    pub fn advance(&self, stream: Stream, keep: usize) {
        self.state().streams.advance(stream, keep as u64);
    }

    /// Finishes all the work of `stream`, and makes it idle.
    pub fn finish(&self, stream: Stream) {
        self.state().streams.finish(stream);
    }

    /// Sets whether `stream` is capturing a graph, in which case it gives no fences.
    pub fn set_capturing(&self, stream: Stream, capturing: bool) {
        self.state().streams.set_capturing(stream, capturing);
    }

    /// Destroys `stream`. Its work and its fences go on, but any new one is a violation.
    pub fn destroy_stream(&self, stream: Stream) {
        self.state().streams.destroy(stream);
    }

    /// Queues work on `stream` that fills `span` with `tag`.
    ///
    /// Tags belong to physical memory, so all mappings of a page agree, and copies carry them.
    /// Work under one tag never races: its owner is trusted to order it across streams.
    ///
    /// # Errors
    ///
    /// When a byte has no memory behind it, or is in use by a copy, or by unfinished work on
    /// another stream under another tag. Also when the stream has been destroyed.
    pub fn write(&self, stream: Stream, span: &DeviceSpan, tag: u64) -> Result<(), Violation> {
        self.state()
            .watch(|state| state.queue_work(Access::Write, stream, span, tag))
    }

    /// Queues work on `stream` that expects `tag` in every byte of `span`.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write), and when a byte has another tag or none.
    pub fn read(&self, stream: Stream, span: &DeviceSpan, tag: u64) -> Result<(), Violation> {
        self.state()
            .watch(|state| state.queue_work(Access::Read, stream, span, tag))
    }

    /// The rules broken so far, in order, up to the first 1,024. Refused calls are among them.
    /// Injected failures and a full device are not.
    pub fn violations(&self) -> Vec<Violation> {
        self.state().violations.clone()
    }

    /// How many mappings of pages exist now.
    pub fn mappings(&self) -> usize {
        let usage = self.usage();
        (usage.maps - usage.unmaps) as usize
    }

    /// How many fences exist now.
    pub fn fences(&self) -> usize {
        Arc::strong_count(&self.state().fence_token) - 1
    }

    /// How many reserved ranges exist now.
    pub fn ranges(&self) -> usize {
        self.state().ranges.len()
    }

    /// The address space in use: the bytes of each range up to the end of its last mapping.
    pub fn spanned_bytes(&self) -> u64 {
        let state = self.state();
        let spans = state.ranges.iter().filter_map(|(&start, size)| {
            Some(state.memory.end_of_mappings(start..start + size)? - start)
        });
        spans.sum()
    }

    fn with_capacity(capacity: Option<u64>) -> Self {
        let state = State {
            capacity,
            ..State::default()
        };
        Self {
            state: Arc::new(Mutex::new(state)),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        // Ranges lock this as they drop, which must not panic again during an unwind.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let capacity = self.state().capacity;
        f.debug_struct("SimDevice")
            .field("capacity", &capacity)
            .field("usage", &self.usage())
            .finish_non_exhaustive()
    }
}
