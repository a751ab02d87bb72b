//! Streams for a device that has none.
//!
//! Work on an idle stream runs at once. Work on a busy one is really put off, until the stream
//! finishes or the pool waits for it. If the pool reuses memory too early, the work that was put
//! off finds another block's bytes there.

#[cfg(any(target_os = "linux", feature = "wgpu"))]
mod pattern;
mod queues;
mod storage;

use snugmem::{ComputeStorage, DeviceUsage, Stream};

use super::{Fault, Rig};
#[cfg(any(target_os = "linux", feature = "wgpu"))]
pub(super) use pattern::Pattern;
use queues::{SharedQueues, Work};
use storage::Emulated;

/// How a [`Memory`] reaches the bytes of one block.
type Resource<M> = <<M as Memory>::Device as ComputeStorage>::Resource;

/// The bytes of a device, reached in order and from the calling thread.
pub(super) trait Memory: Send + 'static {
    type Device: ComputeStorage + Clone;

    fn usage(device: &Self::Device) -> DeviceUsage;

    /// Writes the pattern of `tag`.
    fn fill(&mut self, block: &Resource<Self>, tag: u64) -> Result<(), Fault>;

    /// Fails unless the block has the pattern of `tag`.
    fn check(&mut self, block: &Resource<Self>, tag: u64) -> Result<(), Fault>;

    /// Runs the fills and checks that were kept for a batch, and fails if any did. A memory that
    /// keeps some must also run them when a buffer is about to go.
    fn finish(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// A buffer was made, or a page was mapped.
    fn backed(&mut self, range: &Resource<Self>);

    /// The buffer or the mapping that starts where `start` does is gone.
    fn unbacked(&mut self, start: &Resource<Self>);
}

pub(super) struct EmulatedRig<M: Memory>(Emulated<M>);

impl<M: Memory> EmulatedRig<M> {
    pub(super) fn new(device: M::Device, memory: M) -> Self {
        let queues = SharedQueues::new(memory);
        Self(Emulated { device, queues })
    }
}

impl<M: Memory> Rig for EmulatedRig<M> {
    type Storage = Emulated<M>;

    fn storage(&self) -> Emulated<M> {
        Emulated {
            device: self.0.device.clone(),
            queues: self.0.queues.clone(),
        }
    }

    fn open_stream(&mut self, number: u64) -> Result<Stream, Fault> {
        Ok(Stream::new(number))
    }

    fn hold(&mut self, stream: Stream) -> Result<(), Fault> {
        self.0.queues.lock().hold(stream);
        Ok(())
    }

    fn finish(&mut self, stream: Stream) -> Result<(), Fault> {
        self.0.queues.lock().finish(stream)
    }

    fn fill(&mut self, block: Resource<M>, stream: Stream, tag: u64) -> Result<(), Fault> {
        self.0.queues.lock().submit(stream, Work::Fill(block, tag))
    }

    fn check(
        &mut self,
        block: Resource<M>,
        stream: Stream,
        tag: u64,
        _: Stream,
    ) -> Result<(), Fault> {
        self.0.queues.lock().submit(stream, Work::Check(block, tag))
    }

    fn drain(&mut self) -> Result<(), Fault> {
        self.0.queues.lock().finish_all()
    }

    fn usage(&self) -> DeviceUsage {
        M::usage(&self.0.device)
    }
}
