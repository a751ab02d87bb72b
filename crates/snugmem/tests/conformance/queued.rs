//! A small device whose writes and copies wait in queues, and which can be given one fault.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};

use snugmem::conformance::{self, Failure};
use snugmem::{
    BytesResource, BytesStorage, ComputeStorage, DriverError, Fence, IoError, ManagedMemoryBinding,
    Progress, StorageHandle, StorageId, StorageUtilization, Stream, StreamFences,
};

const CAPACITY: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    /// No fault either: it has neither relocation nor fences, and says so.
    Plain,
    /// Nor is this: as CUDA does, it gives whole granules to a large buffer.
    RoundsUp,
    OddAlignment,
    MoreFreeThanTotal,
    RoundsDown,
    StartsAtAnOffset,
    ReusesIds,
    IgnoresOffsets,
    ResourceRunsToTheEnd,
    FlushWipesBuffers,
    NeverFrees,
    TruncatesSizes,
    UntypedRefusal,
    OutOfMemoryAboveTheMaximum,
    LeaksLeases,
    PinsTheWrongRange,
    NoDefaultStream,
    AlwaysCapturing,
    FenceNeverPasses,
    BarrierDoesNotWait,
    CompletionDoesNotWait,
    CopiesHalf,
    NoCopyWithinABuffer,
    BatchDropsCopies,
    OnlyBatchesCopy,
    HidesItsRelocation,
    OffsetsOf20Bits,
}

/// Runs the conformance check on a device with this fault.
pub fn check(fault: Fault) -> Result<(), Failure> {
    let writes = Arc::new(Writes {
        fault,
        queue: Mutex::default(),
    });
    let storage = Queued {
        fault,
        bytes: BytesStorage::new(),
        buffers: BTreeMap::new(),
        spare_id: None,
        writes: writes.clone(),
        copies: Vec::new(),
    };
    conformance::check(
        storage,
        |resource, bytes| {
            let mut queue = writes.queue.lock().unwrap();
            queue.push((resource.clone(), bytes.to_vec()));
        },
        |resource| {
            writes.finish();
            resource.read().to_vec()
        },
    )
}

/// The default stream, which is also its own fence.
#[derive(Debug)]
struct Writes {
    fault: Fault,
    queue: Mutex<Vec<(BytesResource, Vec<u8>)>>,
}

impl Writes {
    fn finish(&self) {
        for (resource, bytes) in self.queue.lock().unwrap().drain(..) {
            resource.write()[..bytes.len()].copy_from_slice(&bytes);
        }
    }
}

impl Fence for Writes {
    fn has_passed(&self) -> Result<bool, IoError> {
        Ok(self.queue.lock().unwrap().is_empty())
    }

    fn wait(&self) -> Result<(), IoError> {
        if self.fault != Fault::FenceNeverPasses {
            self.finish();
        }
        Ok(())
    }
}

struct Queued {
    fault: Fault,
    bytes: BytesStorage,
    /// The buffer in `bytes` behind each id.
    buffers: BTreeMap<StorageId, StorageHandle>,
    spare_id: Option<StorageId>,
    writes: Arc<Writes>,
    copies: Vec<(BytesResource, BytesResource)>,
}

fn slice(id: StorageId, offset: u64, size: u64) -> StorageHandle {
    StorageHandle::new(id, StorageUtilization::Slice { offset, size })
}

impl Queued {
    fn free_bytes(&self) -> u64 {
        CAPACITY - self.buffers.values().map(StorageHandle::size).sum::<u64>()
    }

    fn queue_copy(
        &mut self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(), IoError> {
        let size = match self.fault {
            Fault::Plain => return Err(IoError::Unsupported("relocation")),
            Fault::NoCopyWithinABuffer if source.id == target.id => {
                return Err(IoError::Unsupported("a copy within one buffer"));
            }
            Fault::CopiesHalf => source.size() / 2,
            _ => source.size(),
        };
        let [from, to] = [source, target].map(|end| self.get(&slice(end.id, end.offset(), size)));
        self.copies.push((from, to));
        Ok(())
    }
}

impl ComputeStorage for Queued {
    type Resource = BytesResource;

    fn alignment(&self) -> usize {
        if self.fault == Fault::OddAlignment {
            48
        } else {
            64
        }
    }

    fn get(&mut self, handle: &StorageHandle) -> BytesResource {
        let buffer = &self.buffers[&handle.id];
        let (offset, size) = (handle.offset(), handle.size());
        let (offset, size) = match self.fault {
            Fault::IgnoresOffsets => (0, size),
            Fault::OffsetsOf20Bits => (offset % (1 << 20), size),
            Fault::ResourceRunsToTheEnd => (offset, buffer.size() - offset),
            _ => (offset, size),
        };
        self.bytes.get(&slice(buffer.id, offset, size))
    }

    fn get_pinned(&mut self, handle: &StorageHandle, lease: ManagedMemoryBinding) -> BytesResource {
        match self.fault {
            Fault::LeaksLeases => mem::forget(lease),
            Fault::PinsTheWrongRange => return self.get(&slice(handle.id, 0, handle.size())),
            _ => {}
        }
        self.get(handle)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let size = match self.fault {
            Fault::RoundsUp if (1 << 20..CAPACITY).contains(&size) => {
                size.next_multiple_of(2 << 20)
            }
            Fault::RoundsDown => size / 64 * 64,
            Fault::TruncatesSizes => u64::from(size as u32),
            _ => size,
        };
        if size > self.free_bytes() {
            return Err(match self.fault {
                Fault::UntypedRefusal => IoError::Driver(DriverError::new("no")),
                _ => IoError::OutOfMemory { size },
            });
        }
        let id = self.spare_id.take().unwrap_or_default();
        self.buffers.insert(id, self.bytes.alloc(size)?);
        Ok(match self.fault {
            Fault::StartsAtAnOffset => slice(id, 64, size),
            _ => StorageHandle::new(id, StorageUtilization::Full(size)),
        })
    }

    fn dealloc(&mut self, id: StorageId) {
        if self.fault != Fault::NeverFrees {
            self.bytes.dealloc(self.buffers.remove(&id).unwrap().id);
        }
        self.spare_id = (self.fault == Fault::ReusesIds).then_some(id);
    }

    fn flush(&mut self) {
        if self.fault == Fault::FlushWipesBuffers {
            for buffer in self.buffers.values() {
                self.bytes.get(buffer).write().fill(0);
            }
        }
    }

    fn available_memory(&self) -> Option<u64> {
        Some(self.free_bytes() + u64::from(self.fault == Fault::MoreFreeThanTotal))
    }

    fn total_memory(&self) -> Option<u64> {
        Some(CAPACITY)
    }

    fn max_buffer_size(&self) -> u64 {
        match self.fault {
            Fault::OutOfMemoryAboveTheMaximum => CAPACITY,
            _ => u64::MAX,
        }
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        (self.fault != Fault::Plain).then_some(self as _)
    }

    fn supports_relocation(&self) -> bool {
        !matches!(self.fault, Fault::Plain | Fault::HidesItsRelocation)
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        match self.fault {
            Fault::Plain => return Err(IoError::Unsupported("relocation")),
            Fault::BarrierDoesNotWait => {}
            _ => self.writes.finish(),
        }
        Ok(())
    }

    fn relocation_copy(
        &mut self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(), IoError> {
        match self.fault {
            Fault::OnlyBatchesCopy => Ok(()),
            _ => self.queue_copy(source, target),
        }
    }

    fn relocation_copy_batch<'a>(
        &mut self,
        copies: impl IntoIterator<Item = (&'a StorageHandle, &'a StorageHandle)>,
    ) -> Result<(), IoError> {
        let dropped = usize::from(self.fault == Fault::BatchDropsCopies);
        let mut copies = copies.into_iter().skip(dropped);
        copies.try_for_each(|(source, target)| self.queue_copy(source, target))
    }

    fn relocation_complete(&mut self) -> Result<(), IoError> {
        match self.fault {
            Fault::Plain => return Err(IoError::Unsupported("relocation")),
            Fault::CompletionDoesNotWait => return Ok(()),
            _ => {}
        }
        for (from, to) in self.copies.drain(..) {
            to.write().copy_from_slice(&from.read());
        }
        Ok(())
    }
}

impl StreamFences for Queued {
    fn record(&mut self, _: Stream) -> Result<Progress, IoError> {
        Ok(match self.fault {
            Fault::AlwaysCapturing => Progress::Capturing,
            _ if self.writes.has_passed()? => Progress::Idle,
            _ => Progress::Busy(self.writes.clone()),
        })
    }

    fn has_stream(&self, _: Stream) -> bool {
        self.fault != Fault::NoDefaultStream
    }
}
