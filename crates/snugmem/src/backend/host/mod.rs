//! Real memory of the host, paged like a GPU's. Linux only.
//!
//! Pages are parts of one `memfd`, and ranges are reserved addresses that they are mapped into.
//! The system supplies memory when it is first touched, and gets it back when a page is released.

mod buffers;
mod page;
mod paging;
mod sys;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::Arc;
use core::fmt;
use std::io;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rangemap::RangeSet;

pub use page::HostPage;
pub use paging::HostRange;

use super::DeviceUsage;
use super::limits::Limits;
use super::span::SpanTable;
use crate::storage::{DriverError, IoError, StorageId};
use sys::{MemoryFile, Region};

const ALIGNMENT: u64 = 512;
const GRANULARITY: u64 = 2 << 20;

/// The host's memory as a device. Its clones are the same device.
///
/// Buffers are aligned to 512 bytes, and pages are multiples of 2 MiB. Every stream exists and is
/// always idle. The device never holds more than the machine has or its control group allows.
/// Its host pages are the same memory as the others, counted apart.
/// A forked child does not inherit the memory, and cannot use the device.
#[derive(Clone)]
pub struct HostDevice {
    shared: Arc<DeviceState>,
}

struct DeviceState {
    limits: Limits,
    state: Mutex<State>,
}

/// All that a clone of the device can reach. The memory of ranges is not in here.
struct State {
    usage: DeviceUsage,
    spans: SpanTable,
    buffers: BTreeMap<StorageId, Region>,
    /// One file for all pages, because a process may open only so many.
    file: MemoryFile,
    /// The parts of the file that pages have.
    file_offsets: RangeSet<u64>,
}

impl HostDevice {
    /// Opens a device of its own, which holds nothing yet.
    ///
    /// # Errors
    ///
    /// [`IoError::Unavailable`] when the system refuses a `memfd`.
    pub fn new() -> Result<Self, IoError> {
        let unavailable = |error| IoError::Unavailable(describe("open host memory", &error));
        let physical_memory = sys::physical_memory().map_err(unavailable)?;
        let state = State {
            usage: DeviceUsage::default(),
            spans: SpanTable::default(),
            buffers: BTreeMap::new(),
            file: MemoryFile::new().map_err(unavailable)?,
            file_offsets: RangeSet::new(),
        };
        let shared = DeviceState {
            limits: Limits::read(Path::new("/"), physical_memory),
            state: Mutex::new(state),
        };
        Ok(Self {
            shared: Arc::new(shared),
        })
    }

    /// The device's own count of its memory, with the measured time of its system calls.
    pub fn usage(&self) -> DeviceUsage {
        self.state().usage
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        // Ranges and pages lock this as they drop, which must not panic during an unwind.
        let state = self.shared.state.lock();
        state.unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `call` under the lock, and counts its time as the driver's.
    fn timed<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let start = Instant::now();
        let outcome = call(&mut state);
        state.usage.driver_time += start.elapsed();
        outcome
    }

    /// The bytes that the device may still give out.
    fn unheld(&self, state: &State) -> u64 {
        self.shared.limits.total() - state.usage.held_bytes - state.usage.host_bytes
    }

    /// Refuses what the system would promise, and later kill the process for touching.
    fn check_room(&self, state: &State, size: u64) -> Result<(), IoError> {
        if size > self.unheld(state) {
            return Err(IoError::OutOfMemory { size });
        }
        Ok(())
    }
}

impl fmt::Debug for HostDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostDevice")
            .field("total_memory", &self.shared.limits.total())
            .field("usage", &self.usage())
            .finish_non_exhaustive()
    }
}

/// The error for a call that breaks a rule.
fn refusal(reason: &'static str) -> IoError {
    IoError::Driver(DriverError::new(reason))
}

/// The error for a failed system call.
fn driver_error(action: &str, error: &io::Error) -> IoError {
    IoError::Driver(describe(action, error))
}

/// The error for a failed system call that asked for `size` more bytes.
fn allocation_error(action: &str, size: u64, error: &io::Error) -> IoError {
    match error.kind() {
        io::ErrorKind::OutOfMemory => IoError::OutOfMemory { size },
        _ => driver_error(action, error),
    }
}

fn describe(action: &str, error: &io::Error) -> DriverError {
    let described = DriverError::new(format!("cannot {action}: {error}"));
    match error.raw_os_error() {
        Some(code) => described.with_code(code.into()),
        None => described,
    }
}
