//! The pools, and what they share: stream ordering, limits, statistics and errors.
//!
//! A pool is a `&mut self` state machine that knows no back end. It never waits for a fence.
//! At its limit it says so, and the `api` layer waits with no lock held and then asks again.

#![forbid(unsafe_code)]

mod buffers;
mod chunked;
mod config;
mod engine;
mod error;
mod ledger;
mod memory_lock;
mod paged;
mod request;
mod shortage;
mod stats;
mod steps;
mod timeline;

pub use chunked::{Chunked, Compaction};
pub use config::Config;
pub(crate) use engine::{Engine, Moves, Spills};
pub use engine::{Grant, Refusal, Strategy, Terms};
pub use error::Error;
pub use ledger::BlockId;
pub(crate) use ledger::{Ledger, Origin, Patience, Wait};
pub use memory_lock::MemoryLock;
pub use paged::Paged;
#[cfg(feature = "std")]
pub use paged::{ArenaId, Backed, Change, SMALL_BLOCK, Segment};
pub use request::Request;
#[cfg(feature = "std")]
pub use shortage::Bytes;
pub use shortage::{DEFAULT_TAG, OutOfMemory, Remedy, TagUsage};
pub use stats::Stats;
pub(crate) use steps::Steps;
