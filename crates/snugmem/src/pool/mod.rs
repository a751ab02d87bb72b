//! The pools, and what they share: stream ordering, limits, statistics and errors.
//!
//! A pool is a `&mut self` state machine that knows no back end. It never waits for a fence.
//! At its limit it says so, and its face waits with no lock held and then asks again.

#![forbid(unsafe_code)]

mod buffers;
mod chunked;
mod config;
mod engine;
mod error;
mod ledger;
mod lock;
mod paged;
mod request;
mod shortage;
mod stats;
mod timeline;

pub use chunked::{Chunked, Compaction};
pub use config::Config;
pub use engine::Strategy;
pub(crate) use engine::{Engine, Grant, Moves, Refusal, Spills, Terms};
pub use error::Error;
pub(crate) use ledger::{BlockId, Home, Ledger, Patience, Wait};
pub use lock::MemoryLock;
#[cfg(feature = "std")]
pub(crate) use paged::ArenaId;
#[cfg(feature = "std")]
pub use paged::Extent;
pub use paged::Paged;
pub use request::Request;
pub(crate) use shortage::DEFAULT_TAG;
pub use shortage::{OutOfMemory, Remedy, TagUsage};
pub use stats::Stats;
