//! A Vulkan device, with emulated streams. Blocks are filled and checked by a shader.
//!
//! That work is gathered into batches, which run in order. A batch runs when it is full, and
//! before a buffer is given back or a block is moved.

mod stamper;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::{Arc, OnceLock};

use snugmem::vulkan::{OpenOptions, VulkanSpan, VulkanStorage};
use snugmem::{DeviceUsage, IoError};

use super::Fault;
use super::emulated::{EmulatedRig, Memory};
use stamper::{Damage, Job, Marks, Stamper};

/// Jobs in a full batch.
const BATCH: usize = 2048;

/// The first device. To `verify` also turns on the validation layer, where it is installed.
pub(super) fn rig(verify: bool) -> Result<EmulatedRig<VulkanMemory>, IoError> {
    let (storage, memory) = open(verify)?;
    Ok(EmulatedRig::new(storage, memory))
}

fn open(verify: bool) -> Result<(VulkanStorage, VulkanMemory), IoError> {
    let complaint = Arc::new(OnceLock::new());
    let mut options = OpenOptions::new();
    if verify && OpenOptions::can_validate() {
        let first = Arc::clone(&complaint);
        options = options.validation(move |message| {
            first.get_or_init(|| message.replace('\n', " "));
        });
    }
    let device = options.open(0)?;
    let memory = VulkanMemory {
        stamper: verify.then(|| Stamper::new(&device)).transpose()?,
        batch: Vec::new(),
        marks: HashMap::new(),
        buffers: BTreeMap::new(),
        complaint,
        fault: None,
    };
    Ok((VulkanStorage::new(&device)?, memory))
}

pub(super) struct VulkanMemory {
    stamper: Option<Stamper>,
    batch: Vec<Job>,
    marks: HashMap<u64, Marks>,
    /// The end of each buffer, by its address. With this, a pool that gives one back too early
    /// gets a failed verification and not a lost device.
    buffers: BTreeMap<u64, u64>,
    /// The validation layer's first message.
    complaint: Arc<OnceLock<String>>,
    /// A failure that arose where it could not be reported.
    fault: Option<Fault>,
}

impl VulkanMemory {
    fn queue(&mut self, block: &VulkanSpan, marks: Marks, is_check: bool) -> Result<(), Fault> {
        let (address, size) = (block.device_address().unwrap_or(0), block.size());
        let buffer = self.buffers.range(..=address).next_back();
        if buffer.is_none_or(|(_, &end)| end < address + size) {
            return Err(Fault::Verification(format!(
                "the block of {size} bytes at {address:#x} has no memory behind it"
            )));
        }
        self.batch.push(Job {
            address,
            marks,
            is_check,
        });
        if self.batch.len() < BATCH {
            return Ok(());
        }
        self.finish()
    }
}

impl Memory for VulkanMemory {
    type Device = VulkanStorage;

    fn usage(storage: &VulkanStorage) -> DeviceUsage {
        storage.device().usage()
    }

    fn fill(&mut self, block: &VulkanSpan, tag: u64) -> Result<(), Fault> {
        let marks = Marks::new(tag, block.offset(), block.size())?;
        self.marks.insert(tag, marks);
        self.queue(block, marks, false)
    }

    fn check(&mut self, block: &VulkanSpan, tag: u64) -> Result<(), Fault> {
        self.queue(block, self.marks[&tag], true)
    }

    fn finish(&mut self) -> Result<(), Fault> {
        let batch = mem::take(&mut self.batch);
        if let Some(stamper) = self.stamper.as_ref().filter(|_| !batch.is_empty())
            // SAFETY: each block lay in a buffer when it was queued, and none has gone since.
            && let Some(Damage { tag, offset }) = unsafe { stamper.run(&batch) }?
        {
            return Err(Fault::Verification(format!(
                "the block of request {tag} has lost its contents at offset {offset}"
            )));
        }
        if let Some(message) = self.complaint.get() {
            return Err(Fault::Verification(message.clone()));
        }
        self.fault.take().map_or(Ok(()), Err)
    }

    fn backed(&mut self, buffer: &VulkanSpan) {
        if let Some(start) = buffer.device_address() {
            self.buffers.insert(start, start + buffer.size());
        }
    }

    fn unbacked(&mut self, start: &VulkanSpan) {
        self.fault = self.finish().err();
        if let Some(start) = start.device_address() {
            self.buffers.remove(&start);
        }
    }
}
