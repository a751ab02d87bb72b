//! Reads allocation traces, PyTorch's memory snapshots and other evidence into a [`Trace`]. [`Replay`] runs one on
//! snugmem's pools, and [`Explain`] says where its memory went.
//!
//! ```
//! use snugmem_trace::{Replay, Trace};
//!
//! let csv = "op,id,bytes,stream\na,0,617611264,0\nf,0,,\n";
//! let trace = Trace::from_reader("example", csv.as_bytes())?;
//! let report = Replay::new().limit(1 << 30).verify(true).run(&trace)?;
//! assert!(report.peak_held_bytes >= report.peak_live_bytes);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod explain;
mod progress;
mod replay;
#[cfg(all(test, any(feature = "vulkan", feature = "wgpu")))]
mod require;
mod show;
mod trace;

#[doc(hidden)] // For our tests. It has no stable interface.
pub use explain::comparison::smallest_by_default as pytorch_smallest_device;
#[doc(hidden)] // Likewise.
pub use explain::pytorch::peak_held_bytes as pytorch_peak_held_bytes;
pub use explain::{Explain, ExplainError, Explanation};
pub use progress::Progress;
pub use replay::{Device, DeviceInfo, PoolKind, Replay, ReplayError, Report, Timing};
#[doc(hidden)] // For `snugmem-cli`. It has no stable interface.
pub use show::size as show_size;
pub use trace::{Event, Op, Reader, Trace, TraceError};
