//! Device, managed and pinned memory as resources.

use std::thread;
use std::time::Duration;

use cudarc::driver::result::{memcpy_dtoh_sync, memcpy_htod_sync};
use snugmem::conformance::{Contents, HostContents, check_resource};
use snugmem::cuda::{
    CudaDevice, CudaDeviceMemoryResource, CudaManagedMemoryResource, CudaPinnedMemoryResource,
};
use snugmem::{
    Allocation, AnyMemoryResource, Buffer, DeviceSpan, Error, HostBuffer, IoError, MemoryResource,
    PagedPool, Stream,
};

use crate::gpu::{Gpu, MIB};

/// Reaches memory by its device address.
struct Copies<'a>(&'a CudaDevice);

impl Contents for Copies<'_> {
    unsafe fn write(&self, at: Allocation, bytes: &[u8]) {
        self.0.context().bind_to_thread().unwrap();
        // SAFETY: the allocation is live, and has room for the bytes.
        unsafe { memcpy_htod_sync(at.device_address().unwrap(), bytes) }.unwrap();
        // The driver returns as soon as it has staged the bytes.
        self.0.context().default_stream().synchronize().unwrap();
    }

    unsafe fn read(&self, at: Allocation, bytes: &mut [u8]) {
        self.0.context().bind_to_thread().unwrap();
        // SAFETY: the allocation is live, and has that many bytes.
        unsafe { memcpy_dtoh_sync(bytes, at.device_address().unwrap()) }.unwrap();
    }
}

fn all_kinds(device: &CudaDevice) -> [AnyMemoryResource; 3] {
    [
        AnyMemoryResource::new(CudaDeviceMemoryResource::new(device)),
        AnyMemoryResource::new(CudaManagedMemoryResource::new(device).unwrap()),
        AnyMemoryResource::new(CudaPinnedMemoryResource::new(device).unwrap()),
    ]
}

#[test]
fn device_memory_keeps_the_resource_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let make = || CudaDeviceMemoryResource::new(&gpu.device);
    check_resource(make, &Copies(&gpu.device)).unwrap();
    assert_eq!(gpu.device.usage().held_bytes, 0);
}

#[test]
fn managed_memory_keeps_the_resource_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let make = || CudaManagedMemoryResource::new(&gpu.device).unwrap();
    check_resource(make, &HostContents).unwrap();
}

#[test]
fn pinned_memory_keeps_the_resource_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let make = || CudaPinnedMemoryResource::new(&gpu.device).unwrap();
    check_resource(make, &HostContents).unwrap();
}

#[test]
fn the_paged_pool_keeps_the_resource_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let make = || PagedPool::new(gpu.device.clone()).unwrap();
    check_resource(make, &Copies(&gpu.device)).unwrap();
    assert_eq!(gpu.device.usage().held_bytes, 0);
}

#[test]
fn kernels_reach_every_kind_and_a_free_waits_for_them() {
    let Some(gpu) = Gpu::open() else { return };
    let lane = gpu.lane();
    for resource in all_kinds(&gpu.device) {
        let buffer = Buffer::new(resource, MIB, 4096).unwrap();
        let span = DeviceSpan::new(buffer.allocation().device_address().unwrap(), MIB);
        buffer.record_use(lane.stream).unwrap();
        let gate = lane.stall();
        lane.fill(&span, 1);
        lane.check(&span, 1);
        let fence = lane.fence();
        let freeing = thread::spawn(move || {
            drop(buffer);
            fence.has_passed()
        });
        thread::sleep(Duration::from_millis(20));
        drop(gate);
        assert_eq!(freeing.join().unwrap(), Ok(true));
    }
    assert_eq!(gpu.verdict(), None);
}

#[test]
fn an_aligned_pointer_is_not_padded() {
    let Some(gpu) = Gpu::open() else { return };
    let memory = CudaDeviceMemoryResource::new(&gpu.device);
    let _buffer = Buffer::new(memory, 6 * MIB, 2 * MIB).unwrap();
    assert_eq!(gpu.device.usage().peak_held_bytes, 6 * MIB);
}

#[test]
fn only_an_equal_resource_frees_and_only_with_the_right_size() {
    let Some(gpu) = Gpu::open() else { return };
    let twins = all_kinds(&gpu.device);
    let strangers = all_kinds(&CudaDevice::open(0).unwrap());
    for (kind, resource) in all_kinds(&gpu.device).iter().enumerate() {
        let at = resource.allocate(100, 8).unwrap();
        // SAFETY: these resources look an allocation up before they touch it.
        let free = |on: &AnyMemoryResource, at, bytes| unsafe { on.deallocate(at, bytes, 8) };
        for (other_kind, other) in twins.iter().chain(&strangers).enumerate() {
            assert_eq!(resource.is_equal(other), other_kind == kind);
            if other_kind != kind {
                assert_eq!(free(other, at, 100), Err(Error::UnknownAllocation));
            }
        }
        assert!(matches!(
            free(resource, at, 99),
            Err(Error::WrongSize { .. })
        ));
        assert_eq!(
            free(resource, at.advance(8), 100),
            Err(Error::UnknownAllocation)
        );
        let unknown = Stream::new(u64::MAX);
        assert_eq!(
            resource.record_use(at, unknown),
            Err(Error::UnknownStream(unknown))
        );
        assert_eq!(free(&twins[kind], at, 100), Ok(()));
        assert_eq!(free(resource, at, 100), Err(Error::UnknownAllocation));
    }
}

#[test]
fn managed_memory_stays_within_the_card() {
    let Some(gpu) = Gpu::open() else { return };
    let managed = CudaManagedMemoryResource::new(&gpu.device).unwrap();
    // The context itself takes some of the card. Nothing here touches the memory.
    let size = managed.total_memory().unwrap();
    let refused = Buffer::new(&managed, size, 1).unwrap_err();
    assert_eq!(refused, Error::Device(IoError::OutOfMemory { size }));
}

#[test]
fn pinned_memory_that_allows_slices_backs_a_host_buffer() {
    let Some(gpu) = Gpu::open() else { return };
    // SAFETY: no slice is given to a copy.
    let pinned = unsafe {
        CudaPinnedMemoryResource::new(&gpu.device)
            .unwrap()
            .allow_slices()
    };
    let mut buffer = HostBuffer::zeroed(pinned, 3, 1).unwrap();
    buffer[1] = 7;
    assert_eq!(*buffer, [0, 7, 0]);
}

#[test]
fn the_ordinal_after_the_last_is_named_in_the_error() {
    let Some(_gpu) = Gpu::open() else { return };
    let count = CudaDevice::count().unwrap();
    let error = CudaDevice::open(count).unwrap_err();
    assert!(matches!(error, IoError::Unavailable(_)));
    assert!(error.to_string().contains(&format!("no GPU {count}")));
}
