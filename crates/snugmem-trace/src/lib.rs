//! Reads allocation traces and replays them.

mod replay;
mod trace;

pub use trace::{Event, Op, Trace, TraceError};
