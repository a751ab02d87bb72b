//! Apple GPUs, through Metal.
//!
//! **This back end has never been run.** It is type-checked and linted for macOS, and its tests
//! are ready for a Mac.

mod buffer;
mod resource;
mod storage;

use alloc::string::{String, ToString};
use alloc::sync::Arc;

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
/// The bindings whose queues and buffers this module takes and gives.
pub use objc2_metal;
use objc2_metal::{MTLCommandQueue, MTLCreateSystemDefaultDevice, MTLDevice};
pub use resource::{MetalMemoryResource, buffer_of};
pub use storage::{MetalSpan, MetalStorage};

use self::resource::Heap;
use crate::{DriverError, IoError};

// A program with no window finds no default device unless it links this framework.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

/// One GPU, and the queue on which its work runs. Clones share them, on any thread.
///
/// ```no_run
/// use snugmem::metal::{MetalDevice, MetalStorage};
/// use snugmem::{ChunkedManager, DeviceLocal};
///
/// let device = MetalDevice::system()?;
/// let manager = ChunkedManager::new(MetalStorage::<DeviceLocal>::new(&device))?;
/// # Ok::<(), snugmem::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MetalDevice {
    shared: Arc<DeviceState>,
}

#[derive(Debug)]
struct DeviceState {
    device: Retained<ProtocolObject<dyn MTLDevice>>,
    queue: Retained<ProtocolObject<dyn MTLCommandQueue>>,
    /// The allocations in private storage, and those in shared storage.
    heaps: [Heap; 2],
}

impl MetalDevice {
    /// Opens the system's default GPU, with a new queue.
    ///
    /// # Errors
    ///
    /// [`IoError::Unavailable`] when there is no GPU, or it gives no queue.
    pub fn system() -> Result<Self, IoError> {
        let unavailable = |reason| IoError::Unavailable(DriverError::new(reason));
        autoreleasepool(|_| {
            MTLCreateSystemDefaultDevice()
                .ok_or_else(|| unavailable("Metal is unavailable: the system has no GPU"))?
                .newCommandQueue()
                .ok_or_else(|| unavailable("Metal is unavailable: the GPU gave no command queue"))
                .map(Self::from_queue)
        })
    }

    /// Uses the caller's queue, and the GPU that it belongs to.
    pub fn from_queue(queue: Retained<ProtocolObject<dyn MTLCommandQueue>>) -> Self {
        let shared = Arc::new(DeviceState {
            device: autoreleasepool(|_| queue.device()),
            queue,
            heaps: [Heap::new(), Heap::new()],
        });
        Self { shared }
    }

    /// The GPU's product name.
    pub fn name(&self) -> String {
        autoreleasepool(|_| self.device().name().to_string())
    }

    /// The GPU.
    pub fn device(&self) -> &ProtocolObject<dyn MTLDevice> {
        &self.shared.device
    }

    /// The queue. Relocation waits for the work on this queue, and on no other.
    pub fn queue(&self) -> &ProtocolObject<dyn MTLCommandQueue> {
        &self.shared.queue
    }
}
