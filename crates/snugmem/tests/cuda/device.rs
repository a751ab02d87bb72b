//! The device's side of the storage contracts.

use std::thread;

use cudarc::driver::result::ctx::get_current;
use snugmem::cuda::CudaDevice;
use snugmem::{
    AddressRange, ComputeStorage, DeviceSpan, IoError, Progress, StorageHandle, StorageUtilization,
    Stream, StreamFences, VirtualMemory,
};

use crate::gpu::{Gpu, MIB};
use crate::kernels::Mismatch;

fn slice(buffer: &StorageHandle, offset: u64, size: u64) -> StorageHandle {
    StorageHandle::new(buffer.id, StorageUtilization::Slice { offset, size })
}

#[test]
fn an_absent_gpu_is_an_error_of_one_line() {
    let error = CudaDevice::open(usize::MAX).unwrap_err();
    assert!(matches!(error, IoError::Unavailable(_)), "{error:?}");
    assert_eq!(error.to_string().lines().count(), 1);
}

#[test]
fn the_kernels_notice_one_wrong_byte() {
    // In a cell's first half, in a second half several strides on, and in the tail.
    let far = 79 * MIB;
    for (size, wrong, offset) in [(64, 16, 16), (80 * MIB, far + 15, far), (37, 36, 36)] {
        let Some(gpu) = Gpu::open() else { return };
        let (mut device, lane) = (gpu.device.clone(), gpu.lane());
        let buffer = device.alloc(size).unwrap();
        let span = device.get(&slice(&buffer, 0, size));
        lane.fill(&span, 7);
        lane.check(&span, 7);
        assert_eq!(gpu.verdict(), None);

        lane.fill(&device.get(&slice(&buffer, wrong, 1)), 8);
        lane.check(&span, 7);
        assert_eq!(gpu.verdict(), Some(Mismatch { tag: 7, offset }));
    }
}

#[test]
fn a_page_has_the_same_bytes_at_each_of_its_addresses() {
    let Some(gpu) = Gpu::open() else { return };
    let (mut device, lane) = (gpu.device.clone(), gpu.lane());
    let size = 2 * device.granularity();
    let mut range = device.reserve_range(1 << 40).unwrap();
    let mut page = device.create_page(size).unwrap();
    let offsets = [0, 5 * size];
    for offset in offsets {
        device.map(&mut range, offset, &page).unwrap();
    }
    let [first, second] = offsets.map(|offset| DeviceSpan::new(range.address() + offset, size));
    lane.fill(&first, 1);
    lane.check(&second, 1);
    lane.finish();
    device.unmap(&mut range, 0, size).unwrap();
    lane.check(&second, 1);
    assert_eq!(gpu.verdict(), None);

    device.unmap(&mut range, 5 * size, size).unwrap();
    device.release_page(&mut page).unwrap();
    let usage = device.usage();
    assert_eq!((usage.held_bytes, usage.peak_held_bytes), (0, size));
    assert_eq!((usage.maps, usage.unmaps), (2, 2));
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let Some(gpu) = Gpu::open() else { return };
    let mut device = gpu.device.clone();
    let granule = device.granularity();
    let size = 2 * granule;
    let mut range = device.reserve_range(4 * size).unwrap();
    let mut page = device.create_page(size).unwrap();
    device.map(&mut range, size, &page).unwrap();

    let last = u64::MAX - granule + 1;
    for offset in [size, granule, size + granule, 7 * granule, 1, last] {
        assert!(device.map(&mut range, offset, &page).is_err(), "{offset}");
    }
    assert!(device.unmap(&mut range, 0, size).is_err());
    assert!(device.unmap(&mut range, size, granule).is_err());
    assert!(device.release_page(&mut page).is_err());
    assert!(device.create_page(granule + 1).is_err());
    let mut other = CudaDevice::open(0).unwrap();
    assert!(other.map(&mut range, 0, &page).is_err());
    let full = |error| matches!(error, IoError::OutOfMemory { .. });
    assert!(full(device.create_page(1 << 50).unwrap_err()));
    assert!(full(device.reserve_range(1 << 62).unwrap_err()));
    let too_large = device.alloc(u64::MAX).unwrap_err();
    assert!(matches!(too_large, IoError::TooLarge { .. }));

    device.unmap(&mut range, size, size).unwrap();
    device.release_page(&mut page).unwrap();
    assert!(device.release_page(&mut page).is_err());
    assert!(device.map(&mut range, 0, &page).is_err());
    let usage = device.usage();
    assert_eq!((usage.allocations, usage.releases, usage.maps), (1, 1, 1));
}

#[test]
fn a_fence_passes_with_its_work_and_outlives_its_stream() {
    let Some(gpu) = Gpu::open() else { return };
    let (mut device, lane) = (gpu.device.clone(), gpu.lane());
    let stream = lane.stream;
    assert!(matches!(device.record(stream), Ok(Progress::Idle)));
    assert!(matches!(device.record(Stream::DEFAULT), Ok(Progress::Idle)));
    assert!(device.record(Stream::new(u64::MAX)).is_err());

    // The second round gets the events of the first, which have passed.
    for _ in 0..2 {
        let gate = lane.stall();
        let fence = lane.fence();
        assert_eq!(fence.has_passed(), Ok(false));
        drop(gate);
        fence.wait().unwrap();
        assert_eq!(fence.has_passed(), Ok(true));
    }

    let gate = lane.stall();
    let fence = lane.fence();
    device.remove_stream(stream);
    drop(lane);
    assert!(!device.has_stream(stream));
    assert!(device.record(stream).is_err());
    assert_eq!(fence.has_passed(), Ok(false));
    drop(gate);
    fence.wait().unwrap();
    assert_eq!(gpu.verdict(), None);
}

#[test]
fn relocation_carries_the_work_queued_before_its_barrier() {
    let Some(gpu) = Gpu::open() else { return };
    let (mut device, lane) = (gpu.device.clone(), gpu.lane());
    let size = 256 * MIB;
    let buffers = [size + 1, size + MIB].map(|size| device.alloc(size).unwrap());
    let charged = (size + 1).next_multiple_of(device.granularity());
    assert_eq!(device.usage().held_bytes, 2 * charged);
    let (source, target) = (slice(&buffers[0], 0, size), slice(&buffers[1], 512, size));
    for tag in 1..=50 {
        lane.fill(&device.get(&source), tag);
    }

    device.relocation_barrier().unwrap();
    assert!(matches!(device.record(lane.stream), Ok(Progress::Idle)));
    device.relocation_copy(&source, &target).unwrap();
    assert!(device.relocation_copy(&source, &source).is_err());
    device.relocation_complete().unwrap();
    lane.check(&device.get(&target), 50);
    assert_eq!(gpu.verdict(), None);

    for buffer in buffers {
        device.dealloc(buffer.id);
    }
    device.flush();
    let usage = device.usage();
    assert_eq!((usage.held_bytes, usage.copied_bytes), (0, size));
}

#[test]
fn other_threads_can_drop_and_are_left_without_a_context() {
    let Some(gpu) = Gpu::open() else { return };
    let mut device = CudaDevice::open(0).unwrap();
    let size = 512 * MIB;
    let mut range = device.reserve_range(size).unwrap();
    let page = device.create_page(size).unwrap();
    device.map(&mut range, 0, &page).unwrap();
    device.alloc(size).unwrap();
    let stream = device.context().new_stream().unwrap();
    device.add_stream(stream).unwrap();
    let free = gpu.device.available_memory().unwrap();

    let elsewhere = thread::spawn(move || {
        drop(page);
        assert_eq!(device.usage().held_bytes, 2 * size, "it is still mapped");
        drop(range);
        assert_eq!(device.usage().held_bytes, size);
        drop(device);
        assert_eq!(get_current(), Ok(None));
        let reopened = CudaDevice::open(0).unwrap();
        assert_eq!(get_current(), Ok(None));
        drop(reopened);
    });
    elsewhere.join().unwrap();
    let returned = gpu.device.available_memory().unwrap().saturating_sub(free);
    assert!(returned > size * 3 / 2, "only {returned} bytes came back");
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_gets_errors_and_can_drop() {
    let Some(gpu) = Gpu::open() else { return };
    let mut device = CudaDevice::from_context(gpu.device.context().clone()).unwrap();
    let size = device.granularity();
    let mut range = device.reserve_range(size).unwrap();
    let page = device.create_page(size).unwrap();
    device.map(&mut range, 0, &page).unwrap();

    // SAFETY: the child takes no lock that another thread could hold, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused = matches!(device.create_page(size), Err(IoError::DeviceLost(_)));
        drop((range, page, device));
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { libc::_exit((!is_refused).into()) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);

    let (lane, span) = (gpu.lane(), DeviceSpan::new(range.address(), size));
    lane.fill(&span, 1);
    lane.check(&span, 1);
    assert_eq!(gpu.verdict(), None);
}

#[cfg(target_os = "linux")]
#[test]
fn pages_of_many_sizes_lie_side_by_side_and_are_shared_one_by_one() {
    use std::os::fd::AsFd;

    let Some(gpu) = Gpu::open() else { return };
    let (mut device, lane) = (gpu.device.clone(), gpu.lane());
    let granule = device.granularity();
    let sizes = [1, 151, 3, 64].map(|granules| granules * granule);
    let total: u64 = sizes.iter().sum();
    let [mut ours, mut theirs] = [(); 2].map(|()| device.reserve_range(2 * total).unwrap());
    let mut offset = granule;
    for size in sizes {
        let page = device.create_page(size).unwrap();
        device.map(&mut ours, offset, &page).unwrap();
        let start = ours.address() + offset;
        let found = device.pages_under(start + size - 1, 1).unwrap();
        assert_eq!((found[0].address, found[0].size), (start, size));
        assert!(device.pages_under(start + size, 1).is_none());

        let descriptor = device.export_page(start).unwrap();
        assert!(device.import_page(descriptor.as_fd(), 0).is_err());
        let imported = device.import_page(descriptor.as_fd(), size).unwrap();
        device
            .map(&mut theirs, offset - granule, &imported)
            .unwrap();
        offset += size;
    }
    let first = ours.address() + granule;
    lane.fill(&DeviceSpan::new(first, total), 1);
    lane.check(&DeviceSpan::new(theirs.address(), total), 1);
    assert_eq!(gpu.verdict(), None);

    device.unmap(&mut ours, granule, sizes[0]).unwrap();
    assert!(device.pages_under(first, 1).is_none());
    drop(ours);
    assert!(device.pages_under(first + sizes[0], 1).is_none());
}
