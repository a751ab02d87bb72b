//! The device under the public conformance check.

use cudarc::driver::result::{memcpy_dtoh_sync, memcpy_htod_sync};
use snugmem::conformance;

use crate::gpu::Gpu;

#[test]
fn the_device_keeps_the_storage_contract() {
    let Some(gpu) = Gpu::open() else { return };
    let context = gpu.device.context();
    conformance::check(
        gpu.device.clone(),
        |span, bytes| {
            assert_eq!(span.size(), bytes.len() as u64);
            context.bind_to_thread().unwrap();
            // SAFETY: the span lies in a buffer of this context, and is as long as `bytes`.
            unsafe { memcpy_htod_sync(span.address(), bytes) }.unwrap();
        },
        |span| {
            let mut bytes = vec![0_u8; span.size() as usize];
            context.bind_to_thread().unwrap();
            // SAFETY: the span lies in a buffer of this context, and is as long as `bytes`.
            unsafe { memcpy_dtoh_sync(&mut bytes, span.address()) }.unwrap();
            bytes
        },
    )
    .unwrap();
    assert_eq!(gpu.device.usage().held_bytes, 0);
}
