//! Streams, and the fences that tell how far their work has come.

use alloc::sync::Arc;
use core::fmt::Debug;

use super::IoError;

/// Names a queue of device work that runs in order. The device decides which names exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream(u64);

impl Stream {
    /// The stream that every device has, and that a request uses unless it names another.
    pub const DEFAULT: Self = Self(0);

    /// The stream that the device knows by this number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// The stream's number.
    pub const fn id(self) -> u64 {
        self.0
    }
}

/// A point in a stream, which passes when all the work queued before it has finished.
///
/// A fence stands alone, so that a pool can wait for it without holding its lock. It must keep
/// working after its stream has been destroyed.
pub trait Fence: Debug + Send + Sync {
    /// Whether the fence has passed. Never blocks.
    ///
    /// # Errors
    ///
    /// When the driver cannot tell. The work then counts as unfinished.
    fn has_passed(&self) -> Result<bool, IoError>;

    /// Blocks the calling thread until the fence has passed.
    ///
    /// # Errors
    ///
    /// When the wait failed. The work then counts as unfinished.
    fn wait(&self) -> Result<(), IoError>;
}

/// What a stream was doing when a fence was asked of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// All its work has finished, so no fence is needed.
    Idle,
    /// It has unfinished work, which this fence follows.
    Busy(Arc<dyn Fence>),
    /// It is capturing a graph, and must be neither fenced nor queried.
    Capturing,
}

/// A device whose streams can be fenced, so that memory can pass between them without a stall.
pub trait StreamFences {
    /// Records a fence after all the work now queued on `stream`, unless there is none.
    ///
    /// # Errors
    ///
    /// When the driver refuses, or there is no such stream.
    fn record(&mut self, stream: Stream) -> Result<Progress, IoError>;

    /// Records a fence after all the work now queued on the device, on any stream.
    ///
    /// # Errors
    ///
    /// When the driver refuses, or the device has no such fence.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    fn record_device(&mut self) -> Result<Progress, IoError> {
        Err(IoError::Unsupported("a fence for the whole device"))
    }

    /// Whether the device has this stream. A pool asks once, when it first meets the stream.
    fn has_stream(&self, _stream: Stream) -> bool {
        true
    }
}
