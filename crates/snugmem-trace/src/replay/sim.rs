//! The simulated device, which keeps its own account of streams and contents.

use std::collections::BTreeSet;

use snugmem::sim::{SimDevice, Violation};
use snugmem::{DeviceSpan, DeviceUsage, Stream};

use super::{Fault, Rig};

pub(super) struct SimRig {
    device: SimDevice,
    busy: BTreeSet<Stream>,
}

impl SimRig {
    pub(super) fn new(capacity: Option<u64>) -> Self {
        Self {
            device: capacity.map_or_else(SimDevice::unlimited, SimDevice::new),
            busy: BTreeSet::new(),
        }
    }
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Verification(violation.to_string())
    }
}

impl Rig for SimRig {
    type Storage = SimDevice;

    fn storage(&self) -> SimDevice {
        self.device.clone()
    }

    fn open_stream(&mut self, number: u64) -> Result<Stream, Fault> {
        Ok(Stream::new(number))
    }

    fn hold(&mut self, stream: Stream) -> Result<(), Fault> {
        self.busy.insert(stream);
        self.device.hold(stream);
        Ok(())
    }

    fn finish(&mut self, stream: Stream) -> Result<(), Fault> {
        self.busy.remove(&stream);
        self.device.finish(stream);
        Ok(())
    }

    fn fill(&mut self, block: DeviceSpan, stream: Stream, tag: u64) -> Result<(), Fault> {
        Ok(self.device.write(stream, &block, tag)?)
    }

    fn check(
        &mut self,
        block: DeviceSpan,
        stream: Stream,
        tag: u64,
        _: Stream,
    ) -> Result<(), Fault> {
        Ok(self.device.read(stream, &block, tag)?)
    }

    fn drain(&mut self) -> Result<(), Fault> {
        while let Some(stream) = self.busy.pop_first() {
            self.device.finish(stream);
        }
        let first = self.device.violations().into_iter().next();
        first.map_or(Ok(()), |violation| Err(violation.into()))
    }

    fn usage(&self) -> DeviceUsage {
        self.device.usage()
    }
}
