//! Work that is recorded but not yet submitted.

use std::collections::HashMap;
use std::sync::Arc;

use snugmem::{IoError, StorageId};
use wgpu::{BufferUsages, CommandEncoder};

use crate::gpu::{Buffer, Gpu, Release};
use crate::{WgpuError, WgpuResource};

/// The most bytes in the buffer that copies within one buffer pass through.
const SCRATCH_SIZE: u64 = 1 << 20;

/// The commands of the next submission, and the buffers that must last until then.
#[derive(Debug)]
pub(crate) struct Batch {
    pub(crate) gpu: Arc<Gpu>,
    encoder: Option<CommandEncoder>,
    used: HashMap<StorageId, Arc<Buffer>>,
    scratch: Option<Arc<Buffer>>,
}

impl Batch {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        Self {
            gpu: Arc::clone(gpu),
            encoder: None,
            used: HashMap::new(),
            scratch: None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.encoder.is_none()
    }

    /// The encoder, for commands that use `ranges`.
    pub(crate) fn encoder<'a>(
        &mut self,
        ranges: impl IntoIterator<Item = &'a WgpuResource>,
    ) -> &mut CommandEncoder {
        let buffers = ranges
            .into_iter()
            .map(|range| (range.id(), Arc::clone(&range.buffer)));
        self.used.extend(buffers);
        self.encoder
            .get_or_insert_with(|| self.gpu.device.create_command_encoder(&Default::default()))
    }

    /// Records a copy. wgpu refuses one within a buffer, so that goes by way of another.
    pub(crate) fn copy(
        &mut self,
        source: &WgpuResource,
        target: &WgpuResource,
    ) -> Result<(), WgpuError> {
        WgpuError::check_size(source.size(), target.size())?;
        if source.range.overlaps(&target.range) {
            return Err(WgpuError::Overlap);
        }
        let (from, to, size) = (source.offset(), target.offset(), source.padded_size());
        if source.id() != target.id() {
            let encoder = self.encoder([source, target]);
            encoder.copy_buffer_to_buffer(source.buffer(), from, target.buffer(), to, size);
            return Ok(());
        }
        let (buffer, scratch) = (source.buffer(), self.scratch()?);
        let encoder = self.encoder([source]);
        for start in (0..size).step_by(scratch.size() as usize) {
            let len = scratch.size().min(size - start);
            encoder.copy_buffer_to_buffer(buffer, from + start, &scratch, 0, len);
            encoder.copy_buffer_to_buffer(&scratch, 0, buffer, to + start, len);
        }
        Ok(())
    }

    fn scratch(&mut self) -> Result<wgpu::Buffer, IoError> {
        if let Some(scratch) = &self.scratch {
            return Ok(scratch.raw.clone());
        }
        let size = SCRATCH_SIZE.min(self.gpu.max_buffer_size);
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let scratch = self.gpu.create_buffer(size, usage, Release::Destroy)?;
        Ok(self.scratch.insert(scratch).raw.clone())
    }

    /// Submits the queued uploads, and then the commands. The batch is empty afterwards, even if
    /// wgpu refused them.
    pub(crate) fn submit(&mut self) -> Result<(), IoError> {
        let empty = Self::new(&self.gpu);
        let mut batch = std::mem::replace(self, empty);
        let finish = || batch.encoder.take().map(CommandEncoder::finish);
        self.gpu.submit(self.gpu.checked(0, finish)?)
    }
}
