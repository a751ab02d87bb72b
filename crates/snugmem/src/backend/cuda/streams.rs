//! The registry of streams: which [`Stream`] names which, which are known to be alive, and whether
//! any is capturing a graph.
//!
//! The driver gives a destroyed stream's handle to a new one, so a handle names a stream only while
//! that is known to be alive. A framework's stream is therefore named by the driver's id for it.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::Arc;
use core::sync::atomic::{AtomicU64, Ordering};
use core::{mem, ptr};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use super::context::{Context, Entered};
use super::driver::Driver;
use super::error::{STREAM_CAPTURE_IMPLICIT, refusal};
use super::{CudaDevice, DeviceState, lock};
use crate::{IoError, Stream};

/// The legacy default stream. Null means the same, but only in some builds.
pub(super) const LEGACY: CUstream = ptr::without_provenance_mut(1);
/// The handle that means a different stream on each thread.
const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

/// The names of streams that were added count up from one. These bits set the others apart.
const BY_ID: u64 = 1 << 61;
/// For a stream that is capturing, since asking its id would break the capture. What it allocates
/// meanwhile has no real work, so a later stream with that handle may inherit it.
const BY_HANDLE: u64 = 1 << 62;
/// Stands for every stream of a device and of its peers, where one cannot be fenced by itself.
pub const EVERY_STREAM: Stream = Stream::new(1 << 63);

/// The name of the stream for which `cuStreamGetId` gives `id`.
#[inline]
pub fn stream_with_id(id: u64) -> Stream {
    Stream::new(BY_ID | id)
}

/// A framework's stream, as the framework knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RawStream {
    /// The driver's handle.
    pub handle: u64,
    /// Whether it lives as long as the process. Any other is touched only in a call that names it.
    pub is_lasting: bool,
}

/// A framework's stream, as the registry knows it.
#[derive(Debug)]
pub struct Identity {
    /// Its name.
    pub stream: Stream,
    /// Whether its handle has that name for good, and it can be fenced.
    pub is_lasting: bool,
    /// Set if it is capturing and the registry would not otherwise know.
    pub capture: Option<Capture>,
}

/// While this lives, a graph may be being captured on the device, and nothing is done to the whole
/// device that would break that. The driver has no way to ask.
#[derive(Debug)]
pub struct Capture(Arc<DeviceState>);

#[derive(Debug)]
struct Entry {
    handle: CUstream,
    /// Keeps the stream alive. The caller does that for a raw one.
    _owner: Option<Arc<CudaStream>>,
}

// SAFETY: a stream's handle may be used on any thread.
unsafe impl Send for Entry {}

#[derive(Debug, Default)]
pub(super) struct Registry {
    /// How many [`Capture`]s there are. Read for the whole of a call that would break one, and
    /// before `alive` is locked.
    captures: RwLock<usize>,
    alive: Mutex<Alive>,
}

/// The streams that may be touched. A handle from here is valid while this is borrowed.
#[derive(Debug, Default)]
pub(super) struct Alive {
    entries: BTreeMap<Stream, Entry>,
    /// The names of the lasting ones, by handle.
    lasting: BTreeMap<u64, Stream>,
}

impl Registry {
    pub fn alive(&self) -> MutexGuard<'_, Alive> {
        lock(&self.alive)
    }

    /// Runs `work`, which would break any capture on the device, unless one may be under way. None
    /// can be announced meanwhile.
    pub fn unless_capturing<T>(
        &self,
        driver: &Entered<'_>,
        work: impl FnOnce() -> Result<T, IoError>,
    ) -> Result<Option<T>, IoError> {
        let captures = self.captures.read().unwrap_or_else(PoisonError::into_inner);
        if *captures > 0 || self.alive().is_any_capturing(driver)? {
            return Ok(None);
        }
        work().map(Some)
    }

    fn count_captures(&self, change: isize) {
        let mut count = self
            .captures
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        *count = count.wrapping_add_signed(change);
    }

    pub fn clear(&self, context: &Context) {
        drop_in(context, mem::take(&mut *self.alive()));
    }
}

impl Alive {
    pub fn handle(&self, stream: Stream) -> Result<CUstream, IoError> {
        match self.entries.get(&stream) {
            Some(entry) => Ok(entry.handle),
            None if stream == Stream::DEFAULT => Ok(LEGACY),
            None => Err(refusal(format!(
                "stream {} is not one that was added to this CUDA device",
                stream.id()
            ))),
        }
    }

    /// Whether a query of `stream` would break a graph capture.
    pub fn is_capturing(&self, stream: Stream, driver: &Entered<'_>) -> Result<bool, IoError> {
        // SAFETY: the stream lives while it is in the table.
        unsafe { is_capturing(driver, self.handle(stream)?) }
    }

    fn is_any_capturing(&self, driver: &Entered<'_>) -> Result<bool, IoError> {
        for &stream in self.entries.keys().chain([&Stream::DEFAULT]) {
            if self.is_capturing(stream, driver)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add(&mut self, handle: CUstream, _owner: Option<Arc<CudaStream>>) -> Stream {
        // Names are never used again, on any device, so a stale or foreign one is always unknown.
        static NEXT: AtomicU64 = AtomicU64::new(1);

        if handle.is_null() || handle == LEGACY {
            return Stream::DEFAULT;
        }
        let stream = Stream::new(NEXT.fetch_add(1, Ordering::Relaxed));
        self.entries.insert(stream, Entry { handle, _owner });
        stream
    }
}

/// # Safety
///
/// The stream is alive, and if it is a default stream, its context is current.
unsafe fn is_capturing(driver: &Driver, stream: CUstream) -> Result<bool, IoError> {
    let mut capture = 0;
    // SAFETY: the caller's promise, and the pointer is to a local.
    let call = unsafe { driver.cuStreamIsCapturing(stream, &mut capture) };
    match call.status {
        // The legacy stream is tied to every blocking stream, and one of those is capturing.
        STREAM_CAPTURE_IMPLICIT => Ok(true),
        _ => call.check().map(|()| capture != 0),
    }
}

/// Drops cudarc's streams where that cannot replace the thread's context, or else not at all.
fn drop_in<T>(context: &Context, streams: T) {
    match context.enter_untimed() {
        Ok(_driver) => drop(streams),
        Err(_) => mem::forget(streams),
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.0.streams.count_captures(-1);
    }
}

impl CudaDevice {
    /// Gives `stream` a name that pools understand, and keeps it alive until it is
    /// [removed](Self::remove_stream). Add each stream once: two names count as two streams.
    ///
    /// The legacy default stream is always [`Stream::DEFAULT`].
    ///
    /// # Errors
    ///
    /// When the stream belongs to another context, or is the per-thread default stream.
    pub fn add_stream(&self, stream: Arc<CudaStream>) -> Result<Stream, IoError> {
        if stream.context().cu_ctx() != self.state.context.raw {
            return Err(refusal("the stream belongs to another CUDA context"));
        }
        if stream.cu_stream() == PER_THREAD {
            return Err(IoError::Unsupported("the per-thread default stream"));
        }
        Ok((self.state.streams.alive()).add(stream.cu_stream(), Some(stream)))
    }

    /// As [`add_stream`](Self::add_stream), for a stream that something else owns.
    ///
    /// # Safety
    ///
    /// `stream` must be null or a stream of this device's context. The per-thread handle may be
    /// added only while no other thread uses the device's fences on it.
    /// It must stay alive until it is [removed](Self::remove_stream), or the device is last used.
    pub unsafe fn add_raw_stream(&self, stream: CUstream) -> Stream {
        self.state.streams.alive().add(stream, None)
    }

    /// The name under which `stream` was first added.
    pub(super) fn name_of(&self, stream: &CudaStream) -> Result<Stream, IoError> {
        let (handle, alive) = (stream.cu_stream(), self.state.streams.alive());
        let added = (alive.entries.iter()).find(|(_, entry)| entry.handle == handle);
        let default = (handle.is_null() || handle == LEGACY).then_some(Stream::DEFAULT);
        default
            .or(added.map(|(&name, _)| name))
            .filter(|_| stream.context().cu_ctx() == self.state.context.raw)
            .ok_or_else(|| refusal("the stream has not been added to this CUDA device"))
    }

    /// Forgets a stream, if it is known. Retire it from every pool first. Its fences keep working.
    pub fn remove_stream(&self, stream: Stream) {
        let entry = self.state.streams.alive().entries.remove(&stream);
        drop_in(&self.state.context, entry);
    }

    /// Names a framework's stream. It needs a driver for CUDA 12.0.
    ///
    /// # Errors
    ///
    /// When the driver fails.
    ///
    /// # Safety
    ///
    /// It must be a stream of this device, and alive during the call or as `is_lasting` says.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub unsafe fn identify(&self, raw: RawStream) -> Result<Identity, IoError> {
        let (state, handle) = (
            &self.state,
            ptr::with_exposed_provenance_mut(raw.handle as usize),
        );
        let mut alive = state.streams.alive();
        let default = (handle <= LEGACY).then_some(Stream::DEFAULT);
        if let Some(stream) = default.or_else(|| alive.lasting.get(&raw.handle).copied()) {
            let (is_lasting, capture) = (true, None);
            return Ok(Identity {
                stream,
                is_lasting,
                capture,
            });
        }
        let is_per_thread = handle == PER_THREAD;
        let _current = (is_per_thread.then(|| state.context.enter_untimed())).transpose()?;
        let (driver, mut id) = (state.context.driver, 0);
        // SAFETY: the caller's promise, and the pointer is to a local.
        let (stream, is_capturing) = unsafe {
            match is_capturing(driver, handle)? {
                true => (Stream::new(BY_HANDLE | raw.handle), true),
                false => (driver.cuStreamGetId(handle, &mut id).check())
                    .map(|()| (stream_with_id(id), false))?,
            }
        };
        let is_lasting = raw.is_lasting && !is_per_thread;
        if is_lasting {
            let _owner = None;
            alive.entries.insert(stream, Entry { handle, _owner });
            alive.lasting.insert(raw.handle, stream);
        }
        drop(alive);
        let capture = (is_capturing && !is_lasting).then(|| self.announce_capture());
        Ok(Identity {
            stream,
            is_lasting,
            capture,
        })
    }

    /// Call this before a capture begins, on any stream of the device.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn announce_capture(&self) -> Capture {
        self.state.streams.count_captures(1);
        Capture(Arc::clone(&self.state))
    }
}
