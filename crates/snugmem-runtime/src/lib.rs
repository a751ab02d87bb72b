//! The layer under every front end: one paged pool, one table of blocks and one lock for each GPU,
//! and what frameworks expect round them. A front end only translates.
//!
//! It keeps PyTorch's promise. Freed memory passes to another stream, or is unmapped, only when
//! all the work that was queued on the GPU before its free has finished.
//!
//! This crate serves snugmem's Python package. It has no stable interface of its own.

#![doc(hidden)]
#![allow(clippy::missing_errors_doc, reason = "`Error` describes each cause")]

pub mod abi;
mod captures;
mod error;
mod events;
mod gpu;
mod private_pools;
mod runtime;
mod settings;
#[cfg(target_os = "linux")]
pub mod sharing;
mod sleep;
mod snapshot;
mod stats;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

pub use error::{Error, Shortage};
pub use events::{Audience, Event, EventKind, Listener};
pub use gpu::{Block, Gpu, Order, Receipt};
pub use private_pools::PoolId;
pub use runtime::Runtime;
pub use settings::Settings;
pub use sleep::Tag;
pub use snapshot::Segment;
use snugmem::cuda::internal::Driver;
pub use snugmem::cuda::internal::RawStream;
pub use stats::{Stat, Stats, Summary};

/// The process's runtime. It opens a GPU at the first use of that GPU, and never ends, so a
/// tensor can be freed at any point of the exit.
#[inline]
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new(Driver::installed));
    &RUNTIME
}

/// Locks in spite of poison, because a free must go on working.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
