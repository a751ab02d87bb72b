//! What swap queues on a GPU: a stream of copies each way, and one of digests.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::{CStr, c_void};
use core::ops::Range;
use core::ptr;

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream, CUstream_flags};

use super::context::Entered;
use super::error::refusal;
use super::{DeviceState, lock};
use crate::{Digesting, Digests, IoError, PIECES, Progress};

const KERNEL: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("digests.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("it is text"),
    };
const THREADS_A_PIECE: u32 = 1024;
/// How many pages can be hashed at once.
const RESULTS: usize = 64;
/// The driver makes this its most urgent priority, so that a digest does not wait for a whole kernel.
const URGENT: i32 = -1000;
const DIGESTS: usize = 2;

/// It is empty until a pool swaps, and again after a reset of the context.
#[derive(Debug, Default)]
pub(super) struct Bus {
    /// To the device, to the host, and for digests.
    streams: [CUstream; 3],
    module: CUmodule,
    kernel: CUfunction,
    /// Pinned memory, to which the kernel writes.
    results: *mut Digests,
    /// The places there that are not in use.
    spare: Vec<usize>,
}

// SAFETY: the handles may be used on any thread, and each place in the pinned memory has one user.
unsafe impl Send for Bus {}

struct Hashing {
    state: Arc<DeviceState>,
    progress: Progress,
    /// Until the digests have been read. If they never are, the kernel may still write there.
    place: Option<usize>,
}

impl Bus {
    pub fn is_open(&self) -> bool {
        !self.results.is_null()
    }

    /// Takes what it lacks. Loading a kernel may wait for the device, so this comes before any work.
    pub fn open(&mut self, driver: &Entered<'_>) -> Result<(), IoError> {
        if self.is_open() {
            return Ok(());
        }
        let (flags, mut results) = (
            CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
            ptr::null_mut(),
        );
        // SAFETY: the pointers are to handles that are ours alone, and both texts are C strings.
        unsafe {
            for stream in self.streams.iter_mut().filter(|it| it.is_null()) {
                (driver.cuStreamCreateWithPriority(stream, flags, URGENT)).check()?;
            }
            if self.module.is_null() {
                (driver.cuModuleLoadData(&mut self.module, KERNEL.as_ptr().cast())).check()?;
            }
            (driver.cuModuleGetFunction(&mut self.kernel, self.module, c"digests".as_ptr()))
                .check()?;
            (driver.cuMemHostAlloc(&mut results, RESULTS * size_of::<Digests>(), 0)).check()?;
        }
        (self.results, self.spare) = (results.cast(), Vec::from_iter(0..RESULTS));
        Ok(())
    }

    /// None of its work may be unfinished.
    pub fn close(&mut self, driver: &Entered<'_>) {
        let bus = core::mem::take(self);
        // SAFETY: each handle that is not null was its own, and has been forgotten.
        unsafe {
            for stream in bus.streams.into_iter().filter(|it| !it.is_null()) {
                _ = driver.cuStreamDestroy_v2(stream);
            }
            _ = (!bus.module.is_null()).then(|| driver.cuModuleUnload(bus.module));
            _ = bus
                .is_open()
                .then(|| driver.cuMemFreeHost(bus.results.cast()));
        }
    }
}

impl DeviceState {
    /// Queues copies of `runs` from the page at one address to that at another.
    ///
    /// # Safety
    ///
    /// The runs lie within both pages.
    pub(super) unsafe fn start_copy(
        self: &Arc<Self>,
        [from, to]: [u64; 2],
        is_to_host: bool,
        runs: &[Range<u64>],
    ) -> Result<Progress, IoError> {
        self.queue(usize::from(is_to_host), |_, stream, driver| {
            runs.iter().try_for_each(|run| {
                let bytes = (run.end - run.start) as usize;
                // SAFETY: the stream is alive, and the caller promises the rest.
                unsafe {
                    driver.cuMemcpyDtoDAsync_v2(to + run.start, from + run.start, bytes, stream)
                }
                .check()
            })
        })
    }

    /// # Safety
    ///
    /// A page of `size` bytes is mapped at `address`.
    pub(super) unsafe fn start_digests(
        self: &Arc<Self>,
        address: u64,
        size: u64,
    ) -> Result<Box<dyn Digesting>, IoError> {
        let mut place = None;
        let queued = self.queue(DIGESTS, |bus, stream, driver| {
            let at = *place.insert(
                bus.spare
                    .pop()
                    .ok_or_else(|| refusal("too many pages are being hashed"))?,
            );
            let results = bus.results.wrapping_add(at).expose_provenance() as u64;
            let mut values = [address, size / (8 * PIECES) as u64, results];
            let mut arguments = values
                .each_mut()
                .map(|it| ptr::from_mut(it).cast::<c_void>());
            let (groups, arguments) = (PIECES as u32, arguments.as_mut_ptr());
            // SAFETY: the kernel takes these three, reads the page, and writes only its own place.
            unsafe {
                driver.cuLaunchKernel(
                    bus.kernel,
                    groups,
                    1,
                    1,
                    THREADS_A_PIECE,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    ptr::null_mut(),
                )
            }
            .check()
        });
        let progress = queued.inspect_err(|_| lock(&self.bus).spare.extend(place))?;
        let state = Arc::clone(self);
        Ok(Box::new(Hashing {
            state,
            progress,
            place,
        }))
    }

    /// Queues `work` on one of the streams, and a fence. After a failure none of it is running.
    fn queue(
        self: &Arc<Self>,
        which: usize,
        work: impl FnOnce(&mut Bus, CUstream, &Entered<'_>) -> Result<(), IoError>,
    ) -> Result<Progress, IoError> {
        let (driver, mut bus) = (self.context.enter()?, lock(&self.bus));
        bus.open(&driver)?;
        let stream = bus.streams[which];
        // SAFETY: the stream lives while the bus is locked, and never captures.
        unsafe {
            let queued = work(&mut bus, stream, &driver).and_then(|()| self.fence(stream, &driver));
            // If this fails too the context is lost, and runs nothing.
            queued.inspect_err(|_| _ = driver.cuStreamSynchronize(stream))
        }
    }
}

impl Digesting for Hashing {
    fn poll(&mut self) -> Result<Option<Box<Digests>>, IoError> {
        if let Progress::Busy(fence) = &self.progress
            && !fence.has_passed()?
        {
            return Ok(None);
        }
        let mut bus = lock(&self.state.bus);
        let place = self.place.take().filter(|_| bus.is_open());
        let place = place.ok_or_else(|| refusal("the digests have gone"))?;
        bus.spare.push(place);
        // SAFETY: the place lies in the pinned memory, and the kernel that wrote it has finished.
        Ok(Some(Box::new(unsafe {
            bus.results.add(place).read_unaligned()
        })))
    }
}
