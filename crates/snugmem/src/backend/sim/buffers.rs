//! The device as a [`ComputeStorage`].

use super::state::State;
use super::{ALIGNMENT, SimDevice, Violation, costs};
use crate::backend::DeviceSpan;
use crate::storage::{
    ComputeStorage, IoError, ManagedMemoryBinding, StorageHandle, StorageId, StreamFences,
};

impl ComputeStorage for SimDevice {
    type Resource = DeviceSpan;

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, handle: &StorageHandle) -> DeviceSpan {
        let span = self.state().watch(|state| state.resolve(handle));
        span.unwrap_or_else(|violation| panic!("cannot resolve {handle:?}: {violation}"))
    }

    fn get_pinned(&mut self, handle: &StorageHandle, lease: ManagedMemoryBinding) -> DeviceSpan {
        self.get(handle).with_lease(lease)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let mut state = self.state();
        state.begin_call()?;
        state.alloc(size).ok_or(IoError::OutOfMemory { size })
    }

    fn dealloc(&mut self, id: StorageId) {
        // This call cannot fail, so a refusal shows only among the violations.
        let _ = self.state().watch(|state| state.dealloc(id));
    }

    fn flush(&mut self) {
        let mut state = self.state();
        while let Some(size) = state.unflushed.pop() {
            state.usage.count_release(size);
            state.charge(costs::UNMAP.at(size) + costs::RELEASE.at(size));
        }
    }

    fn available_memory(&self) -> Option<u64> {
        let state = self.state();
        state.capacity.map(|_| state.available())
    }

    fn total_memory(&self) -> Option<u64> {
        self.state().capacity
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        Some(self)
    }

    fn buffer_address(&self, buffer: &StorageHandle) -> Option<u64> {
        Some(self.state().resolve(buffer).ok()?.address())
    }

    fn supports_relocation(&self) -> bool {
        true
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        self.state().barrier()
    }

    fn relocation_copy(
        &mut self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(), IoError> {
        self.state().call(|state| state.copy(source, target))
    }

    fn relocation_complete(&mut self) -> Result<(), IoError> {
        self.state().complete()
    }
}

impl State {
    /// Makes a buffer, if there is room.
    fn alloc(&mut self, size: u64) -> Option<StorageHandle> {
        let size = size.checked_next_multiple_of(ALIGNMENT)?;
        if size > self.available() {
            return None;
        }
        let address = self.addresses.take(size)?;
        let handle = self.spans.insert_buffer(address, size);
        self.memory.create(handle.id, size);
        let mapped = self.memory.map(address, handle.id);
        mapped.expect("nothing is mapped at addresses that were free");
        self.usage.count_allocation(size);
        self.charge(costs::ALLOC.at(size));
        Some(handle)
    }

    /// Takes a buffer out of use. Its bytes stay held until the next flush.
    fn dealloc(&mut self, id: StorageId) -> Result<(), Violation> {
        let buffer = self.spans.buffer(id).ok_or(Violation::Unknown)?;
        let (address, size) = (buffer.address(), buffer.size());
        self.copies.check_unused(&(address..address + size))?;
        self.memory.check_unmap(address, size, &self.streams)?;
        self.memory.unmap(address);
        self.memory.release(id, &self.streams)?;
        self.spans.remove_buffer(id);
        self.addresses.give_back(address, size);
        self.unflushed.push(size);
        Ok(())
    }
}
