//! Which CUDA stream each [`Stream`] names.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::Arc;
use core::sync::atomic::{AtomicU64, Ordering};
use core::{mem, ptr};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureStatus};

use super::CudaDevice;
use super::context::{Context, Entered};
use super::error::{check, refusal};
use crate::{IoError, Stream};

/// The legacy default stream. Null means the same, but only in some builds.
const LEGACY: CUstream = ptr::without_provenance_mut(1);
/// The handle that means a different stream on each thread.
const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

#[derive(Debug)]
struct Entry {
    handle: CUstream,
    /// Keeps the stream alive. The caller does that for a raw one.
    _owner: Option<Arc<CudaStream>>,
}

// SAFETY: a stream's handle may be used on any thread.
unsafe impl Send for Entry {}

/// The streams that were added. A handle from here is valid while the table is borrowed.
#[derive(Debug, Default)]
pub(super) struct Streams(BTreeMap<Stream, Entry>);

impl Streams {
    pub fn handle(&self, stream: Stream) -> Result<CUstream, IoError> {
        match self.0.get(&stream) {
            Some(entry) => Ok(entry.handle),
            None if stream == Stream::DEFAULT => Ok(LEGACY),
            None => Err(refusal(format!(
                "stream {} is not one that was added to this CUDA device",
                stream.id()
            ))),
        }
    }

    /// Whether a query of `stream` would break a graph capture.
    pub fn is_capturing(&self, stream: Stream, _: &Entered<'_>) -> Result<bool, IoError> {
        let handle = self.handle(stream)?;
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = none;
        // SAFETY: the stream lives while it is in the table, and the pointer is to a local.
        match unsafe { sys::cuStreamIsCapturing(handle, &mut capture) } {
            // The legacy stream is tied to every blocking stream, and one of those is capturing.
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            status => check("cuStreamIsCapturing", status).map(|()| capture != none),
        }
    }

    pub fn is_any_capturing(&self, entered: &Entered<'_>) -> Result<bool, IoError> {
        for &stream in self.0.keys().chain([&Stream::DEFAULT]) {
            if self.is_capturing(stream, entered)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn clear(&mut self, context: &Context) {
        drop_in(context, mem::take(&mut self.0));
    }

    fn add(&mut self, handle: CUstream, owner: Option<Arc<CudaStream>>) -> Stream {
        // Names are never used again, on any device, so a stale or foreign one is always unknown.
        static NEXT: AtomicU64 = AtomicU64::new(1);

        if handle.is_null() || handle == LEGACY {
            return Stream::DEFAULT;
        }
        let stream = Stream::new(NEXT.fetch_add(1, Ordering::Relaxed));
        let _owner = owner;
        self.0.insert(stream, Entry { handle, _owner });
        stream
    }
}

/// Drops cudarc's streams where that cannot replace the thread's context, or else not at all.
fn drop_in<T>(context: &Context, streams: T) {
    match context.enter_untimed() {
        Ok(_entered) => drop(streams),
        Err(_) => mem::forget(streams),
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
        if stream.context().cu_ctx() != self.context().cu_ctx() {
            return Err(refusal("the stream belongs to another CUDA context"));
        }
        if stream.cu_stream() == PER_THREAD {
            return Err(IoError::Unsupported("the per-thread default stream"));
        }
        Ok(self.shared.streams().add(stream.cu_stream(), Some(stream)))
    }

    /// As [`add_stream`](Self::add_stream), for a stream that something else owns.
    ///
    /// # Safety
    ///
    /// `stream` must be null or a stream of this device's context. The per-thread handle may be
    /// added only while no other thread uses the device's fences on it.
    /// It must stay alive until it is [removed](Self::remove_stream), or the device is last used.
    pub unsafe fn add_raw_stream(&self, stream: CUstream) -> Stream {
        self.shared.streams().add(stream, None)
    }

    /// The name under which `stream` was first added.
    pub(super) fn name_of(&self, stream: &CudaStream) -> Result<Stream, IoError> {
        let (handle, streams) = (stream.cu_stream(), self.shared.streams());
        let added = streams.0.iter().find(|(_, entry)| entry.handle == handle);
        let default = (handle.is_null() || handle == LEGACY).then_some(Stream::DEFAULT);
        default
            .or(added.map(|(&name, _)| name))
            .filter(|_| stream.context().cu_ctx() == self.context().cu_ctx())
            .ok_or_else(|| refusal("the stream has not been added to this CUDA device"))
    }

    /// Forgets a stream, if it is known. Retire it from every pool first. Its fences keep working.
    pub fn remove_stream(&self, stream: Stream) {
        let entry = self.shared.streams().0.remove(&stream);
        drop_in(&self.shared.context, entry);
    }
}
