//! Making and giving back whole buffers: the chunks, and those dedicated to one block.

use alloc::vec::Vec;

use slab::Slab;

use super::{Error, Ledger};
use crate::placement::Mark;
use crate::storage::{ComputeStorage, IoError, StorageHandle};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BufferId(u32);

/// The buffers that each hold one block, and go back when it is freed.
#[derive(Debug, Default)]
pub(super) struct Dedicated {
    buffers: Slab<StorageHandle>,
    /// Those whose block is freed, and the work that they wait for.
    retired: Vec<(BufferId, Mark)>,
    pub(super) bytes: u64,
}

impl Dedicated {
    pub(super) fn add(&mut self, handle: StorageHandle) -> BufferId {
        self.bytes += handle.size();
        BufferId(self.buffers.insert(handle) as u32)
    }

    pub(super) fn handle(&self, id: BufferId) -> &StorageHandle {
        &self.buffers[id.0 as usize]
    }

    pub(super) fn check_invariants(&self) {
        let sizes = self.buffers.iter().map(|(_, handle)| handle.size());
        assert_eq!(self.bytes, sizes.sum::<u64>());
        let is_there = |(id, _): &(BufferId, Mark)| self.buffers.contains(id.0 as usize);
        assert!(self.retired.iter().all(is_there));
    }
}

impl<Site: Copy> Ledger<Site> {
    /// A new buffer of at least `size` bytes, or `None` if the device or the limit has no room.
    pub(super) fn create_buffer(
        &mut self,
        size: u64,
        storage: &mut impl ComputeStorage,
    ) -> Result<Option<StorageHandle>, Error> {
        if self.headroom > 0 && size > self.free_on(storage) {
            return Ok(None);
        }
        let handle = match storage.alloc(size) {
            Ok(handle) => handle,
            Err(IoError::OutOfMemory { .. }) => return Ok(None),
            Err(IoError::TooLarge { size, max }) => return Err(Error::TooLarge { size, max }),
            Err(error) => return Err(error.into()),
        };
        let returned = handle.size();
        if returned >= size && returned <= self.under_limit() {
            self.counts.count_allocation(returned);
            return Ok(Some(handle));
        }
        storage.dealloc(handle.id);
        storage.flush();
        if returned < size {
            Err(Error::ShortBuffer {
                requested: size,
                returned,
            })
        } else {
            Ok(None)
        }
    }

    /// Gives buffers back, so that the device has their memory when this returns.
    pub(super) fn release_buffers(
        &mut self,
        buffers: impl IntoIterator<Item = StorageHandle>,
        storage: &mut impl ComputeStorage,
    ) {
        let before = self.counts.device_releases;
        for buffer in buffers {
            self.counts.count_release(buffer.size());
            storage.dealloc(buffer.id);
        }
        if self.counts.device_releases != before {
            storage.flush();
        }
    }

    /// Gives back a freed block's buffer, now if its work has finished, or else at a later poll.
    #[cold]
    pub(super) fn retire_dedicated(
        &mut self,
        id: BufferId,
        mark: Mark,
        storage: &mut impl ComputeStorage,
    ) {
        self.dedicated.retired.push((id, mark));
        // A free cannot fail. If these calls do, the next poll makes them again.
        _ = self
            .timeline
            .query(mark.lane)
            .and(self.timeline.fence(mark.lane, storage));
        self.release_finished_dedicated(storage);
    }

    pub(super) fn release_finished_dedicated(&mut self, storage: &mut impl ComputeStorage) {
        let keeps_its_own = storage.fences().is_none();
        let Dedicated {
            buffers,
            retired,
            bytes,
        } = &mut self.dedicated;
        let finished = retired.extract_if(.., |(_, mark)| {
            keeps_its_own || self.timeline.has_passed(*mark)
        });
        let handles: Vec<_> = finished
            .map(|(id, _)| buffers.remove(id.0 as usize))
            .collect();
        *bytes -= handles.iter().map(StorageHandle::size).sum::<u64>();
        self.release_buffers(handles, storage);
    }

    pub(super) fn release_all_dedicated(&mut self, storage: &mut impl ComputeStorage) {
        let all = core::mem::take(&mut self.dedicated).buffers;
        self.release_buffers(all.into_iter().map(|(_, handle)| handle), storage);
    }
}
