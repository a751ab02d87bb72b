//! What a replay needs from a device.

use std::time::Duration;

use snugmem::{ComputeStorage, DeviceUsage, IoError, Stream};

/// How a rig's device reaches the bytes of one block.
pub(crate) type Resource<R> = <<R as Rig>::Storage as ComputeStorage>::Resource;

/// Why a rig could not go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// The driver refused a call.
    #[error(transparent)]
    Device(#[from] IoError),
    /// A block lost its contents, or a rule of the device was broken. The text is one line.
    #[error("verification failed: {0}")]
    Verification(String),
}

/// One device, set up for one replay.
///
/// Blocks may move, so their resource is looked up afresh for each call. It has at least one
/// byte, and the size that the trace asked for, which may be odd. A block's tag is its own for
/// the whole replay, and is never zero.
pub(crate) trait Rig {
    /// What the pool takes its memory from.
    type Storage: ComputeStorage;

    /// A handle to the device, for the pool to own.
    fn storage(&self) -> Self::Storage;

    /// Makes the idle stream that the trace calls `number`. Each is made once, before any event.
    fn open_stream(&mut self, number: u64) -> Result<Stream, Fault>;

    /// Makes `stream` busy: its work stays unfinished until [`finish`](Self::finish), or until
    /// the pool waits for it. It may be busy already.
    fn hold(&mut self, stream: Stream) -> Result<(), Fault>;

    /// Finishes all the work of `stream`, and leaves it idle. It may be idle already.
    fn finish(&mut self, stream: Stream) -> Result<(), Fault>;

    /// Queues work on `stream` that writes the pattern of `tag` to a new block.
    fn fill(&mut self, block: Resource<Self>, stream: Stream, tag: u64) -> Result<(), Fault>;

    /// Queues work on `stream` that expects the pattern of `tag`, and does not wait for it.
    ///
    /// The fill was queued on `filled_on`. If that is another stream, the fill may not have run
    /// yet, and the rig must not count that as an error.
    fn check(
        &mut self,
        block: Resource<Self>,
        stream: Stream,
        tag: u64,
        filled_on: Stream,
    ) -> Result<(), Fault>;

    /// Finishes the work of every stream, and fails if any check did.
    ///
    /// This is called before the pool is dropped, also when the replay has failed, and once more
    /// afterwards.
    fn drain(&mut self) -> Result<(), Fault>;

    /// What the device has given out so far.
    fn usage(&self) -> DeviceUsage;

    /// Called after each allocation, for a rig that watches the driver's own figures. It gives
    /// the time that this took, which is no part of the replay's.
    fn observe(&mut self) -> Duration {
        Duration::ZERO
    }

    /// The largest fall in the free memory that the driver reports, where it reports any.
    fn driver_peak_bytes(&self) -> Option<u64> {
        None
    }
}
