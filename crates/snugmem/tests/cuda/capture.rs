//! The device beside someone's graph capture, in the strictest mode.

use std::thread;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL};
use snugmem::cuda::{CudaBuffer, CudaDeviceMemoryResource};
use snugmem::{Buffer, ComputeStorage, Error, Progress, Stream, StreamFences, VirtualMemory};

use crate::gpu::{Gpu, MIB};

/// Runs `work` while `stream` captures, and counts the nodes of a graph that must be intact.
fn nodes_captured(stream: sys::CUstream, work: impl FnOnce()) -> usize {
    /// Ends the capture if `work` panics, for it would fail every later test.
    struct Capture(sys::CUstream);

    impl Drop for Capture {
        fn drop(&mut self) {
            if thread::panicking() {
                // SAFETY: the stream is alive.
                let _ = unsafe { result::stream::end_capture(self.0) };
            }
        }
    }

    // SAFETY: the caller's stream is alive.
    unsafe { result::stream::begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) }.unwrap();
    let capture = Capture(stream);
    work();
    drop(capture);
    let mut nodes = 0;
    // SAFETY: the stream is alive, the graph is this function's own, and the pointer is a local's.
    unsafe {
        let graph = result::stream::end_capture(stream).expect("the capture was broken");
        let counted = sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &mut nodes);
        counted.result().unwrap();
        result::graph::destroy(graph).unwrap();
    }
    nodes
}

#[test]
fn memory_calls_and_fences_leave_a_capture_intact() {
    let Some(gpu) = Gpu::open() else { return };
    let (mut device, capturing, other) = (gpu.device.clone(), gpu.lane(), gpu.lane());
    let buffer = device.alloc(MIB).unwrap();
    let span = device.get(&buffer);

    let mut use_the_device = || {
        let progress = device.record(capturing.stream);
        assert!(matches!(progress, Ok(Progress::Capturing)), "{progress:?}");
        assert!(device.relocation_barrier().is_err());

        let gate = other.stall();
        let fence = other.fence();
        assert_eq!(fence.has_passed(), Ok(false));
        drop(gate);
        fence.wait().unwrap();

        let size = device.granularity();
        let mut range = device.reserve_range(size).unwrap();
        let mut page = device.create_page(size).unwrap();
        device.map(&mut range, 0, &page).unwrap();
        device.unmap(&mut range, 0, size).unwrap();
        device.release_page(&mut page).unwrap();
        device.alloc(size).unwrap();
        assert!(device.available_memory().is_some());
    };
    let nodes = nodes_captured(capturing.cuda.cu_stream(), || {
        capturing.fill(&span, 1);
        use_the_device();
        thread::scope(|scope| drop(scope.spawn(use_the_device)));
        capturing.check(&span, 1);
    });
    assert_eq!(nodes, 2);
}

#[test]
fn a_fence_from_before_a_capture_on_its_stream_can_be_polled() {
    let Some(gpu) = Gpu::open() else { return };
    let lane = gpu.lane();
    let gate = lane.stall();
    let fence = lane.fence();
    nodes_captured(lane.cuda.cu_stream(), || {
        assert_eq!(fence.has_passed(), Ok(false));
        drop(gate);
        fence.wait().unwrap();
    });
}

#[test]
fn the_legacy_stream_counts_as_capturing_when_a_blocking_stream_is() {
    let Some(gpu) = Gpu::open() else { return };
    let mut device = gpu.device.clone();
    let blocking = result::stream::create(result::stream::StreamKind::Default).unwrap();
    nodes_captured(blocking, || {
        let progress = device.record(Stream::DEFAULT);
        assert!(matches!(progress, Ok(Progress::Capturing)), "{progress:?}");
    });
    assert!(matches!(device.record(Stream::DEFAULT), Ok(Progress::Idle)));
    // SAFETY: the stream is this test's own, and is not used again.
    unsafe { result::stream::destroy(blocking) }.unwrap();
}

#[test]
fn a_buffer_from_the_legacy_stream_leaves_a_blocking_capture_intact() {
    let Some(gpu) = Gpu::open() else { return };
    let (device, context) = (&gpu.device, gpu.device.context());
    let memory = CudaDeviceMemoryResource::new(device);
    let buffer = CudaBuffer::<u8, _>::zeroed(memory, &context.default_stream(), 1).unwrap();
    let raw = result::stream::create(result::stream::StreamKind::Default).unwrap();
    // SAFETY: the stream is this context's, and is destroyed after its last use.
    let blocking = unsafe { context.wrap_borrowed_stream(raw) };
    let stream = device.add_stream(blocking.clone()).unwrap();
    nodes_captured(raw, || {
        assert_eq!(
            buffer.arg(&blocking),
            Err(Error::Capturing(Stream::DEFAULT))
        );
    });
    drop((buffer, blocking));
    device.remove_stream(stream);
    // SAFETY: the stream is this test's own, and is not used again.
    unsafe { result::stream::destroy(raw) }.unwrap();
}

#[test]
fn a_free_that_a_capture_keeps_from_waiting_is_finished_afterwards() {
    let Some(gpu) = Gpu::open() else { return };
    let (device, lane, removed) = (&gpu.device, gpu.lane(), gpu.lane());
    let memory = CudaDeviceMemoryResource::new(device);
    let buffers =
        [&lane, &removed].map(|it| Buffer::on_stream(&memory, MIB, 1, it.stream).unwrap());
    device.remove_stream(removed.stream);
    nodes_captured(lane.cuda.cu_stream(), || {
        drop(buffers);
        assert_eq!(device.usage().held_bytes, 2 * MIB);
    });
    let _next = Buffer::new(&memory, MIB, 1).unwrap();
    assert_eq!(device.usage().held_bytes, MIB);
}
