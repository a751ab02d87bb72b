//! The device under the public conformance checks.

use cudarc::driver::result::{memcpy_dtoh_sync, memcpy_htod_sync};
use snugmem::cuda::CudaDevice;
use snugmem::{DeviceSpan, conformance};

use crate::gpu::Gpu;

fn write(device: &CudaDevice, span: &DeviceSpan, bytes: &[u8]) {
    assert_eq!(span.size(), bytes.len() as u64);
    device.context().bind_to_thread().unwrap();
    // SAFETY: the span lies in a buffer of this context, and is as long as `bytes`.
    unsafe { memcpy_htod_sync(span.address(), bytes) }.unwrap();
}

fn read(device: &CudaDevice, span: &DeviceSpan) -> Vec<u8> {
    let mut bytes = vec![0_u8; span.size() as usize];
    device.context().bind_to_thread().unwrap();
    // SAFETY: the span lies in a buffer of this context, and is as long as `bytes`.
    unsafe { memcpy_dtoh_sync(&mut bytes, span.address()) }.unwrap();
    bytes
}

#[test]
fn the_device_keeps_the_storage_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let device = &gpu.device;
    conformance::check(
        device.clone(),
        |span, bytes| write(device, span, bytes),
        |span| read(device, span),
    )
    .unwrap();
    assert_eq!(device.usage().held_bytes, 0);
}

#[test]
fn clones_of_the_device_keep_it_on_many_threads() {
    let Some(gpu) = Gpu::open() else { return };
    let device = &gpu.device;
    conformance::check_clones(
        || device.clone(),
        |span, bytes| write(device, span, bytes),
        |span| read(device, span),
    )
    .unwrap();
    assert_eq!(device.usage().held_bytes, 0);
}
