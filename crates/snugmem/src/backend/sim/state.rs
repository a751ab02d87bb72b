//! What the clones of a device share, and the steps that every driver call takes.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;
use std::collections::HashSet;
use std::thread::ThreadId;

use super::Violation;
use super::addresses::Addresses;
use super::contents::{Access, Work};
use super::memory::Memory;
use super::relocation::Copies;
use super::streams::Streams;
use crate::backend::span::SpanTable;
use crate::backend::{DeviceSpan, DeviceUsage};
use crate::storage::{IoError, StorageHandle, Stream};

/// How many violations are kept. A broken program can make them without end.
const MAX_VIOLATIONS: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct State {
    /// `None` if there is no limit.
    pub(super) capacity: Option<u64>,
    pub(super) others_bytes: u64,
    /// `None` if there is no limit.
    pub(super) host_capacity: Option<u64>,
    pub(super) usage: DeviceUsage,
    pub(super) addresses: Addresses,
    pub(super) spans: SpanTable,
    pub(super) memory: Memory,
    pub(super) streams: Streams,
    pub(super) copies: Copies,
    /// The threads that may queue copies: each has had a barrier succeed, and no completion since.
    /// A pool relocates within one call, so this keeps apart the pools that share the device.
    pub(super) past_barrier: HashSet<ThreadId>,
    /// The sizes of the buffers that were given back, and are held until the next flush.
    pub(super) unflushed: Vec<u64>,
    /// The size of each reserved range, by its first address.
    pub(super) ranges: BTreeMap<u64, u64>,
    /// The ranges that other devices may reach, and by whom.
    pub(super) grants: Vec<(Range<u64>, usize)>,
    /// Every fence has a clone of this, which is how they are counted.
    pub(super) fence_token: Arc<()>,
    pub(super) calls: u64,
    /// The errors to inject, by the number of their call.
    pub(super) failures: BTreeMap<u64, IoError>,
    pub(super) violations: Vec<Violation>,
}

impl State {
    /// Counts a call that can fail, and fails it if that was asked for.
    pub(super) fn begin_call(&mut self) -> Result<(), IoError> {
        self.calls += 1;
        self.failures.remove(&self.calls).map_or(Ok(()), Err)
    }

    /// Runs `step`, and keeps a record of the rule that it finds broken.
    pub(super) fn watch<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Violation>,
    ) -> Result<T, Violation> {
        step(self).inspect_err(|violation| {
            if self.violations.len() < MAX_VIOLATIONS {
                self.violations.push(violation.clone());
            }
        })
    }

    /// Makes a driver call, which is refused if `step` finds a rule broken.
    pub(super) fn call<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Violation>,
    ) -> Result<T, IoError> {
        self.begin_call()?;
        self.watch(step).map_err(|violation| violation.to_refusal())
    }

    pub(super) fn charge(&mut self, cost: Duration) {
        self.usage.driver_time = self.usage.driver_time.saturating_add(cost);
    }

    pub(super) fn available(&self) -> u64 {
        self.capacity
            .unwrap_or(u64::MAX)
            .saturating_sub(self.others_bytes)
            .saturating_sub(self.usage.held_bytes)
    }

    pub(super) fn available_on_host(&self) -> u64 {
        let capacity = self.host_capacity;
        capacity.map_or(u64::MAX, |bytes| {
            bytes.saturating_sub(self.usage.host_bytes)
        })
    }

    pub(super) fn resolve(&self, handle: &StorageHandle) -> Result<DeviceSpan, Violation> {
        self.spans.resolve(handle).map_err(Violation::of_handle)
    }

    /// Queues a read or a write.
    pub(super) fn queue_work(
        &mut self,
        access: Access,
        stream: Stream,
        span: &DeviceSpan,
        tag: u64,
    ) -> Result<(), Violation> {
        self.streams.check_exists(stream)?;
        let address = span.address();
        let end = address.checked_add(span.size());
        let addresses = address..end.ok_or(Violation::Unbacked { address })?;
        let work = Work {
            access,
            stream,
            tag,
            ticket: self.streams.enqueue(stream),
        };
        let beside_copies = self.copies.check_work(&addresses, work, &self.memory);
        beside_copies.and(self.memory.touch(addresses, work, &self.streams))
    }
}
