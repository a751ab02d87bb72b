//! A resource that counts.

use alloc::vec::Vec;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::contract::forward_properties;
use super::{Allocation, HostAccessible, MemoryResource, ResourceId, Table};
use crate::pool::Error;
use crate::storage::Stream;

/// Counts what passes through to another resource, and refuses a wrong free before it gets there.
///
/// ```
/// use snugmem::{Buffer, CpuMemoryResource, TrackedMemoryResource};
///
/// let tracked = TrackedMemoryResource::new(CpuMemoryResource::new());
/// drop(Buffer::new(&tracked, 1000, 64)?);
/// assert_eq!(tracked.usage().peak_bytes, 1000);
/// assert!(tracked.leaks().is_empty());
/// # Ok::<(), snugmem::Error>(())
/// ```
#[derive(Debug)]
pub struct TrackedMemoryResource<R> {
    upstream: R,
    id: ResourceId,
    accounts: Mutex<Accounts>,
}

#[derive(Debug, Default)]
struct Accounts {
    usage: TrackedUsage,
    live: Table<Record>,
}

#[derive(Clone, Copy, Debug)]
struct Record {
    alignment: u64,
    serial: u64,
}

/// What one [`TrackedMemoryResource`] has counted. Bytes are as they were asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrackedUsage {
    /// Bytes allocated and not freed.
    pub current_bytes: u64,
    /// The most that `current_bytes` has been.
    pub peak_bytes: u64,
    /// Bytes ever allocated. It stops at `u64::MAX`.
    pub total_bytes: u64,
    /// Allocations made.
    pub allocations: u64,
    /// Allocations freed.
    pub deallocations: u64,
}

/// An allocation that has not been freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leak {
    /// Where it is.
    pub allocation: Allocation,
    /// The size asked for.
    pub bytes: u64,
    /// The alignment asked for.
    pub alignment: u64,
    /// How many allocations were made before it.
    pub serial: u64,
}

impl<R: MemoryResource> TrackedMemoryResource<R> {
    /// Starts counting from zero.
    pub fn new(upstream: R) -> Self {
        Self {
            upstream,
            id: ResourceId::unique(),
            accounts: Mutex::default(),
        }
    }

    /// The resource that the memory comes from.
    pub fn upstream(&self) -> &R {
        &self.upstream
    }

    /// The counts so far.
    pub fn usage(&self) -> TrackedUsage {
        self.accounts().usage
    }

    /// The allocations that have not been freed, oldest first.
    pub fn leaks(&self) -> Vec<Leak> {
        let leak = |(allocation, bytes, &Record { alignment, serial })| Leak {
            allocation,
            bytes,
            alignment,
            serial,
        };
        let mut leaks: Vec<Leak> = self.accounts().live.iter().map(leak).collect();
        leaks.sort_by_key(|leak| leak.serial);
        leaks
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: its allocations are those of `R`, and its id is its own.
unsafe impl<R: MemoryResource> MemoryResource for TrackedMemoryResource<R> {
    const IS_HOST_ACCESSIBLE: bool = R::IS_HOST_ACCESSIBLE;
    const IS_DEVICE_ACCESSIBLE: bool = R::IS_DEVICE_ACCESSIBLE;

    forward_properties!(self => self.upstream);

    fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error> {
        self.allocate_on(bytes, alignment, Stream::DEFAULT)
    }

    fn allocate_on(&self, bytes: u64, alignment: u64, stream: Stream) -> Result<Allocation, Error> {
        let allocation = self.upstream.allocate_on(bytes, alignment, stream)?;
        let Accounts { usage, live } = &mut *self.accounts();
        live.insert(
            allocation,
            bytes,
            Record {
                alignment,
                serial: usage.allocations,
            },
        );
        usage.allocations += 1;
        usage.current_bytes += bytes;
        usage.peak_bytes = usage.peak_bytes.max(usage.current_bytes);
        usage.total_bytes = usage.total_bytes.saturating_add(bytes);
        Ok(allocation)
    }

    unsafe fn deallocate(&self, allocation: Allocation, bytes: u64, _: u64) -> Result<(), Error> {
        // The accounts come first: once the memory is freed, another thread may be given it.
        let mut accounts = self.accounts();
        let record = accounts.live.remove(allocation, bytes)?;
        accounts.usage.deallocations += 1;
        accounts.usage.current_bytes -= bytes;
        drop(accounts);
        // SAFETY: the record shows that it is a live allocation of `R`, of this size and alignment.
        let outcome = unsafe {
            self.upstream
                .deallocate(allocation, bytes, record.alignment)
        };
        if outcome.is_err() {
            let Accounts { usage, live } = &mut *self.accounts();
            live.insert(allocation, bytes, record);
            usage.deallocations -= 1;
            usage.current_bytes += bytes;
        }
        outcome
    }

    fn id(&self) -> ResourceId {
        self.id
    }

    fn record_use(&self, allocation: Allocation, stream: Stream) -> Result<(), Error> {
        self.upstream.record_use(allocation, stream)
    }

    fn retire_stream(&self, stream: Stream) -> Result<(), Error> {
        self.upstream.retire_stream(stream)
    }
}

// SAFETY: its allocations are those of `R`.
unsafe impl<R: HostAccessible> HostAccessible for TrackedMemoryResource<R> {}
