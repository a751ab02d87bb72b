//! Replays on an NVIDIA GPU, with real streams and real fences.
//!
//! Fills and checks are kernels on the block's own stream. Their verdict is read only at the end,
//! because a check that waited would hide a missing fence.

mod gated;
mod gates;
mod kernels;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaEvent, CudaStream};
use snugmem::cuda::CudaDevice;
use snugmem::{ComputeStorage, DeviceSpan, DeviceUsage, IoError, Stream};

use self::gated::GatedDevice;
use self::gates::Gates;
use self::kernels::{Kernels, Mismatch, failed};
use super::rig::{Fault, Rig};

pub(crate) struct CudaRig {
    device: CudaDevice,
    kernels: Arc<Kernels>,
    gates: Arc<Gates>,
    streams: BTreeMap<Stream, Arc<CudaStream>>,
    /// Orders a check after a fill on another stream. A wait is for its latest recording only.
    filled: CudaEvent,
    /// The driver's free bytes once the kernels and streams were in place.
    free_at_start: Option<u64>,
    least_free: Option<u64>,
    /// The most that was held when the driver was asked.
    most_held: u64,
}

impl CudaRig {
    /// Sets up the first GPU.
    pub fn open() -> Result<Self, IoError> {
        let device = CudaDevice::open(0)?;
        let kernels = Kernels::load(device.context())?;
        let filled = device.context().new_event(None);
        Ok(Self {
            filled: filled.map_err(failed("making an event"))?,
            gates: Arc::new(Gates::new(Arc::clone(&kernels))?),
            kernels,
            streams: BTreeMap::new(),
            free_at_start: device.available_memory(),
            least_free: None,
            most_held: 0,
            device,
        })
    }
}

impl Rig for CudaRig {
    type Storage = GatedDevice;

    fn storage(&self) -> GatedDevice {
        GatedDevice::new(self.device.clone(), Arc::clone(&self.gates))
    }

    fn open_stream(&mut self, _number: u64) -> Result<Stream, Fault> {
        let cuda = self.device.context().new_stream();
        let cuda = cuda.map_err(failed("making a stream"))?;
        let stream = self.device.add_stream(Arc::clone(&cuda))?;
        self.streams.insert(stream, cuda);
        self.free_at_start = self.device.available_memory();
        Ok(stream)
    }

    fn hold(&mut self, stream: Stream) -> Result<(), Fault> {
        self.gates.hold(stream, &self.streams[&stream]);
        Ok(self.gates.check()?)
    }

    fn finish(&mut self, stream: Stream) -> Result<(), Fault> {
        self.gates.release(stream);
        let finished = self.gates.watched(|| self.streams[&stream].synchronize());
        Ok(finished.map_err(failed("waiting for a stream"))?)
    }

    fn fill(&mut self, block: DeviceSpan, stream: Stream, tag: u64) -> Result<(), Fault> {
        let cuda = &self.streams[&stream];
        let fill = || self.kernels.fill(cuda, &block, tag);
        Ok(self.gates.watched(fill)?)
    }

    fn check(
        &mut self,
        block: DeviceSpan,
        stream: Stream,
        tag: u64,
        filled_on: Stream,
    ) -> Result<(), Fault> {
        let cuda = &self.streams[&stream];
        Ok(self.gates.watched(|| {
            if filled_on != stream {
                let recorded = self.filled.record(&self.streams[&filled_on]);
                let ordered = recorded.and_then(|()| cuda.wait(&self.filled));
                ordered.map_err(failed("ordering two streams"))?;
            }
            self.kernels.check(cuda, &block, tag)
        })?)
    }

    fn drain(&mut self) -> Result<(), Fault> {
        self.gates.release_all();
        let finished = self.device.context().synchronize();
        finished.map_err(failed("waiting for the device"))?;
        if let Some(Mismatch { tag, offset }) = self.kernels.mismatch() {
            return Err(Fault::Verification(format!(
                "the block with tag {tag} lost its contents near byte {offset}"
            )));
        }
        Ok(self.gates.check()?)
    }

    fn usage(&self) -> DeviceUsage {
        self.device.usage()
    }

    fn observe(&mut self) -> Duration {
        let held = self.device.usage().held_bytes;
        if held <= self.most_held {
            return Duration::ZERO;
        }
        let start = Instant::now();
        self.most_held = held;
        let free = self.gates.watched(|| self.device.available_memory());
        self.least_free = free.into_iter().chain(self.least_free).min();
        start.elapsed()
    }

    fn driver_peak_bytes(&self) -> Option<u64> {
        let start = self.free_at_start?;
        Some(start.saturating_sub(self.least_free.unwrap_or(start)))
    }
}

impl Drop for CudaRig {
    fn drop(&mut self) {
        self.gates.release_all();
    }
}
