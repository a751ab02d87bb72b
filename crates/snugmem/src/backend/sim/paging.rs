//! The device as [`VirtualMemory`].

use super::state::State;
use super::{GRANULARITY, SimDevice, Violation, costs};
use crate::storage::{
    AddressRange, IoError, StorageHandle, StorageId, StorageUtilization, VirtualMemory,
};

/// Addresses reserved on a [`SimDevice`]. Dropping it unmaps whatever is still mapped there.
#[derive(Debug)]
pub struct SimRange {
    device: SimDevice,
    id: StorageId,
    address: u64,
    size: u64,
}

impl AddressRange for SimRange {
    fn address(&self) -> u64 {
        self.address
    }

    fn id(&self) -> StorageId {
        self.id
    }
}

impl Drop for SimRange {
    fn drop(&mut self) {
        let mut state = self.device.state();
        let addresses = self.address..self.address + self.size;
        while let Some((address, size)) = state.memory.first_mapping(addresses.clone()) {
            // A drop cannot be refused: the mapping goes even if that breaks a rule.
            let _ = state.watch(|state| state.memory.check_unmap(address, size, &state.streams));
            state.unmap(address, size);
        }
        state.grants.retain(|(granted, _)| *granted != addresses);
        state.spans.remove_range(self.id);
        state.addresses.give_back(self.address, self.size);
        state.ranges -= 1;
    }
}

/// A page of a [`SimDevice`]. One that is dropped unreleased stays held, so that the leak shows.
#[derive(Debug)]
pub struct SimPage {
    id: StorageId,
    size: u64,
}

impl VirtualMemory for SimDevice {
    type Range = SimRange;
    type Page = SimPage;

    fn granularity(&self) -> u64 {
        GRANULARITY
    }

    fn reserve_range(&mut self, size: u64) -> Result<SimRange, IoError> {
        let mut state = self.state();
        state.call(|_| check_size(size))?;
        let address = state.addresses.take(size);
        let address = address.ok_or(IoError::OutOfMemory { size })?;
        state.ranges += 1;
        Ok(SimRange {
            device: self.clone(),
            id: state.spans.insert_range(address, size),
            address,
            size,
        })
    }

    fn create_page(&mut self, size: u64) -> Result<SimPage, IoError> {
        let mut state = self.state();
        state.call(|_| check_size(size))?;
        if size > state.available() {
            return Err(IoError::OutOfMemory { size });
        }
        let id = StorageId::new();
        state.memory.create(id, size);
        state.usage.count_allocation(size);
        state.charge(costs::CREATE.at(size));
        Ok(SimPage { id, size })
    }

    fn map(&mut self, range: &mut SimRange, offset: u64, page: &SimPage) -> Result<(), IoError> {
        self.state().call(|state| {
            let address = state.slot_address(range, offset, page.size)?;
            state.memory.map(address, page.id)?;
            state.usage.maps += 1;
            state.charge(costs::MAP.at(page.size));
            Ok(())
        })
    }

    fn unmap(&mut self, range: &mut SimRange, offset: u64, size: u64) -> Result<(), IoError> {
        self.state().call(|state| {
            let address = state.slot_address(range, offset, size)?;
            state.memory.check_unmap(address, size, &state.streams)?;
            state.unmap(address, size);
            Ok(())
        })
    }

    fn grant_access(&mut self, range: &mut SimRange, peer: usize) -> Result<(), IoError> {
        self.state().call(|state| {
            state.slot_address(range, 0, range.size)?;
            state
                .grants
                .push((range.address..range.address + range.size, peer));
            Ok(())
        })
    }

    fn release_page(&mut self, page: &mut SimPage) -> Result<(), IoError> {
        self.state().call(|state| {
            state.memory.release(page.id, &state.streams)?;
            state.usage.count_release(page.size);
            state.charge(costs::RELEASE.at(page.size));
            Ok(())
        })
    }
}

impl State {
    /// The address of `size` bytes at `offset`, which must lie within a range of this device.
    fn slot_address(&self, range: &SimRange, offset: u64, size: u64) -> Result<u64, Violation> {
        Violation::unless_multiple(offset, GRANULARITY)?;
        let slot = StorageHandle::new(range.id, StorageUtilization::Slice { offset, size });
        Ok(self.resolve(&slot)?.address())
    }

    fn unmap(&mut self, address: u64, size: u64) {
        self.memory.unmap(address);
        self.usage.unmaps += 1;
        self.charge(costs::UNMAP.at(size));
    }
}

/// Checks the size of a new page or range.
fn check_size(size: u64) -> Result<(), Violation> {
    if size == 0 {
        return Err(Violation::Misaligned {
            value: size,
            unit: GRANULARITY,
        });
    }
    Violation::unless_multiple(size, GRANULARITY)
}
