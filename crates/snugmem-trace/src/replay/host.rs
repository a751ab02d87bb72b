//! The host's memory, filled and checked through its real addresses.

use std::collections::{BTreeMap, HashMap};
use std::{ptr, slice};

use snugmem::host::HostDevice;
use snugmem::{DeviceSpan, DeviceUsage, IoError};

use super::Fault;
use super::emulated::{EmulatedRig, Memory, Pattern};

pub(super) fn rig() -> Result<EmulatedRig<HostMemory>, IoError> {
    Ok(EmulatedRig::new(HostDevice::new()?, HostMemory::default()))
}

#[derive(Default)]
pub(super) struct HostMemory {
    /// The end of each buffer and mapping, by its start. With this, a pool that unmaps too early
    /// gets a failed verification and not a crash.
    backed: BTreeMap<u64, u64>,
    patterns: HashMap<u64, Pattern>,
}

impl HostMemory {
    fn bytes(&mut self, block: &DeviceSpan) -> Result<&mut [u8], Fault> {
        let start = block.address();
        let mut reached = start;
        while reached - start < block.size() {
            match self.backed.range(..=reached).next_back() {
                Some((_, &end)) if end > reached => reached = end,
                _ => return Err(damaged(block, "has no memory behind it", reached - start)),
            }
        }
        let first = ptr::with_exposed_provenance_mut(start as usize);
        // SAFETY: every byte lies in a writable buffer or mapping of the host device, as the loop
        // has shown. A replay has one thread, and only this borrow of `self` reaches those bytes.
        Ok(unsafe { slice::from_raw_parts_mut(first, block.size() as usize) })
    }
}

fn damaged(block: &DeviceSpan, how: &str, offset: u64) -> Fault {
    let (size, address) = (block.size(), block.address());
    Fault::Verification(format!(
        "the block of {size} bytes at {address:#x} {how} at offset {offset}"
    ))
}

impl Memory for HostMemory {
    type Device = HostDevice;

    fn usage(device: &HostDevice) -> DeviceUsage {
        device.usage()
    }

    fn fill(&mut self, block: &DeviceSpan, tag: u64) -> Result<(), Fault> {
        let pattern = Pattern::new(tag, block.address());
        self.patterns.insert(tag, pattern);
        pattern.write(self.bytes(block)?);
        Ok(())
    }

    fn check(&mut self, block: &DeviceSpan, tag: u64) -> Result<(), Fault> {
        let pattern = self.patterns[&tag];
        match pattern.find_damage(self.bytes(block)?) {
            Some(offset) => Err(damaged(block, "has lost its contents", offset as u64)),
            None => Ok(()),
        }
    }

    fn backed(&mut self, range: &DeviceSpan) {
        let start = range.address();
        self.backed.insert(start, start + range.size());
    }

    fn unbacked(&mut self, start: &DeviceSpan) {
        self.backed.remove(&start.address());
    }
}
