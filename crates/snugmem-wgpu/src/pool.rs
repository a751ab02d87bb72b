//! A manager, a lock and an encoder, kept in step.

use snugmem::{
    ChunkedManager, Compaction, Config, Error, Handle, MemoryHandle, MemoryLock, MemoryManagement,
    Stats,
};
use wgpu::{BindGroupEntry, CommandEncoder, ComputePipeline};

use crate::batch::Batch;
use crate::gpu::Release;
use crate::{WgpuError, WgpuResource, WgpuStorage};

/// Recorded work is submitted once it uses this many buffers, since uploads cannot reuse them.
const MOST_LOCKED: usize = 64;

type Manager = ChunkedManager<WgpuStorage>;

/// Blocks on a wgpu device, and the work on them. Everything takes effect in the order of the calls.
///
/// A block is free when its last [`Handle`] is dropped, which may be right after the call that
/// queues its last use. Work is recorded, and goes to the device at [`submit`](Self::submit) or
/// sooner. So any method may report that wgpu refused earlier work, in which case none of the
/// work recorded since the last submission has run.
#[derive(Debug)]
pub struct WgpuPool {
    manager: Manager,
    batch: Batch,
    /// Has every buffer that `batch` uses.
    lock: MemoryLock,
}

impl WgpuPool {
    /// A pool in which any kernel works, because each block has a buffer to itself.
    ///
    /// # Errors
    ///
    /// When the device's offset alignment is not a power of two.
    pub fn new(storage: WgpuStorage) -> Result<Self, WgpuError> {
        Self::with_config(storage, Config::new())
    }

    /// As [`new`](Self::new), with settings such as a limit.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_config(storage: WgpuStorage, config: Config) -> Result<Self, WgpuError> {
        Self::over(storage, config.buffer_per_block(true))
    }

    /// A pool whose blocks share buffers, which makes fewer of them and wastes less.
    ///
    /// A kernel that writes a block must then declare all its blocks `read_write`, since wgpu
    /// refuses one buffer as both a read-only and a writable binding.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_shared_buffers(storage: WgpuStorage, config: Config) -> Result<Self, WgpuError> {
        Self::over(storage, config.buffer_per_block(false))
    }

    /// A block for a kernel to write. It may still have an earlier block's bytes.
    ///
    /// # Errors
    ///
    /// When there is no room, `size` is over the device's `max_buffer_size`, or the device fails.
    pub fn reserve(&mut self, size: u64) -> Result<Handle, WgpuError> {
        self.manage(|manager, _, sync| manager.reserve(size, sync))
    }

    /// A block with these bytes, in memory that no recorded work uses.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](Self::reserve).
    pub fn upload(&mut self, bytes: &[u8]) -> Result<Handle, WgpuError> {
        let size = bytes.len() as u64;
        let had_locks = !self.batch.is_empty();
        let block =
            match self.manage(|manager, lock, sync| manager.reserve_unlocked(size, lock, sync)) {
                Err(WgpuError::Pool(Error::OutOfMemory(_))) if had_locks => {
                    self.submit()?;
                    self.reserve(size)?
                }
                outcome => outcome?,
            };
        self.write(&block, bytes)?;
        Ok(block)
    }

    /// Replaces all the bytes of a block. Recorded work that uses its buffer is submitted first.
    ///
    /// # Errors
    ///
    /// When the sizes differ, the block is another pool's, or the device fails.
    pub fn write(&mut self, block: &Handle, bytes: &[u8]) -> Result<(), WgpuError> {
        let range = self.locate(block)?;
        if self.lock.is_locked(&range.id()) {
            self.submit()?;
        }
        range.write(bytes)
    }

    /// Records a kernel, whose bindings 0, 1, 2 and so on in group 0 are `blocks`.
    ///
    /// # Errors
    ///
    /// When a block is another pool's, cannot be bound, or does not suit the kernel's layout.
    pub fn dispatch(
        &mut self,
        kernel: &ComputePipeline,
        blocks: &[&Handle],
        [x, y, z]: [u32; 3],
    ) -> Result<(), WgpuError> {
        let ranges = self.locate_all(blocks)?;
        let entries = (0..).zip(&ranges).map(|(binding, range)| {
            range
                .as_binding()
                .map(|resource| BindGroupEntry { binding, resource })
        });
        let entries = &entries.collect::<Result<Vec<_>, _>>()?;
        let gpu = &self.batch.gpu;
        let group = gpu.checked(0, || {
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &kernel.get_bind_group_layout(0),
                entries,
            })
        })?;
        self.add_work(&ranges, |batch| {
            let mut pass = batch
                .encoder(&ranges)
                .begin_compute_pass(&Default::default());
            pass.set_pipeline(kernel);
            pass.set_bind_group(0, &group, &[]);
            pass.dispatch_workgroups(x, y, z);
            Ok(())
        })
    }

    /// Records a copy from one block to another.
    ///
    /// # Errors
    ///
    /// When the blocks differ in size, are the same block or are another pool's.
    pub fn copy(&mut self, source: &Handle, target: &Handle) -> Result<(), WgpuError> {
        let ends = [self.locate(source)?, self.locate(target)?];
        self.add_work(&ends, |batch| batch.copy(&ends[0], &ends[1]))
    }

    /// Records any commands on `blocks`. The closure gets their ranges, in the same order.
    ///
    /// Blocks move, so neither a range nor a bind group made from one may be used after the call.
    ///
    /// # Errors
    ///
    /// When a block is another pool's, or the closure fails.
    pub fn record<T>(
        &mut self,
        blocks: &[&Handle],
        commands: impl FnOnce(&mut CommandEncoder, &[WgpuResource]) -> Result<T, WgpuError>,
    ) -> Result<T, WgpuError> {
        let ranges = self.locate_all(blocks)?;
        self.add_work(&ranges, |batch| commands(batch.encoder(&ranges), &ranges))
    }

    /// Submits all work so far, and gives a range for the caller's own encoders and bind groups.
    ///
    /// The block neither moves nor is reused while the range lives. Keep the range until the last
    /// work that uses it has been submitted.
    ///
    /// # Errors
    ///
    /// When the block is another pool's, or the submission fails.
    pub fn pin(&mut self, block: &Handle) -> Result<WgpuResource, WgpuError> {
        self.submit()?;
        Ok(self.manager.get_pinned(&block.binding())?.0)
    }

    /// Submits all work so far, waits for it, and returns a block's bytes.
    ///
    /// # Errors
    ///
    /// When the block is another pool's, or the device fails.
    #[cfg(not(target_family = "wasm"))]
    pub fn read(&mut self, block: &Handle) -> Result<Vec<u8>, WgpuError> {
        self.pin(block)?.read()
    }

    /// Sends all work so far to the device, without waiting for it.
    ///
    /// # Errors
    ///
    /// When wgpu refuses the recorded work, or the device is lost.
    pub fn submit(&mut self) -> Result<(), WgpuError> {
        self.lock.clear_locked();
        Ok(self.batch.submit()?)
    }

    /// Submits all work so far, moves blocks out of buffers that they leave mostly empty, and
    /// gives back every empty buffer. It copies at most `budget` bytes, and none in a browser.
    ///
    /// # Errors
    ///
    /// When the device fails.
    pub fn compact(&mut self, budget: u64) -> Result<Compaction, WgpuError> {
        self.submit()?;
        self.manage(|manager, _, sync| manager.compact(budget, sync))
    }

    /// The pool's counts.
    pub fn stats(&mut self) -> Stats {
        self.manager.stats()
    }

    /// The device, for making kernels.
    pub fn device(&self) -> &wgpu::Device {
        &self.batch.gpu.device
    }

    fn over(mut storage: WgpuStorage, config: Config) -> Result<Self, WgpuError> {
        // The batch keeps each buffer that it uses until it is submitted.
        storage.release = Release::Destroy;
        Ok(Self {
            batch: Batch::new(&storage.gpu),
            manager: Manager::with_config(storage, config)?,
            lock: MemoryLock::new(MOST_LOCKED),
        })
    }

    fn locate(&mut self, block: &Handle) -> Result<WgpuResource, Error> {
        self.manager.try_get(&block.binding())
    }

    fn locate_all(&mut self, blocks: &[&Handle]) -> Result<Vec<WgpuResource>, Error> {
        blocks.iter().map(|block| self.locate(block)).collect()
    }

    fn add_work<T>(
        &mut self,
        ranges: &[WgpuResource],
        work: impl FnOnce(&mut Batch) -> Result<T, WgpuError>,
    ) -> Result<T, WgpuError> {
        for range in ranges {
            self.lock.add_locked(range.id());
        }
        let value = work(&mut self.batch)?;
        if self.lock.has_reached_threshold() {
            self.submit()?;
        }
        Ok(value)
    }

    /// Makes a call that may move blocks. Its `sync` submits the work that names their old
    /// places, and need not wait: the one queue runs in order.
    fn manage<T>(
        &mut self,
        call: impl FnOnce(&mut Manager, &MemoryLock, &mut dyn FnMut()) -> Result<T, Error>,
    ) -> Result<T, WgpuError> {
        let mut submitted = None;
        let sync = &mut || submitted = Some(self.batch.submit());
        let outcome = call(&mut self.manager, &self.lock, sync);
        if let Some(submitted) = submitted {
            self.lock.clear_locked();
            submitted?;
        }
        Ok(outcome?)
    }
}
