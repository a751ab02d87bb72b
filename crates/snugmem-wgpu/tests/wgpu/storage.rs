//! The storage by itself, and under a manager of the caller's.

use snugmem::{
    ChunkedManager, ComputeStorage, IoError, MemoryHandle, MemoryManagement, StorageHandle,
    StorageUtilization, conformance,
};
use snugmem_wgpu::{WgpuResource, WgpuStorage};

use crate::gpu::{KIB, MIB, on_gpu, ramp};

pub fn write(storage: &WgpuStorage, range: &WgpuResource, bytes: &[u8]) {
    storage
        .queue()
        .write_buffer(range.buffer(), range.offset(), bytes);
}

/// A copy between two buffers that is recorded, and not submitted.
pub fn recorded_copy(
    storage: &WgpuStorage,
    from: &WgpuResource,
    to: &WgpuResource,
) -> wgpu::CommandBuffer {
    let mut encoder = storage.device().create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(
        from.buffer(),
        from.offset(),
        to.buffer(),
        to.offset(),
        to.size(),
    );
    encoder.finish()
}

fn part(buffer: &StorageHandle, offset: u64, size: u64) -> StorageHandle {
    StorageHandle::new(buffer.id, StorageUtilization::Slice { offset, size })
}

#[test]
fn the_storage_conforms() {
    on_gpu(|storage| {
        let fill = |range: &WgpuResource, bytes: &[u8]| write(&storage, range, bytes);
        conformance::check(storage.clone(), fill, |range| range.read().unwrap()).unwrap();
        assert_eq!(storage.usage().held_bytes, 0);
    });
}

#[test]
fn clones_of_the_storage_conform() {
    on_gpu(|storage| {
        let fill = |range: &WgpuResource, bytes: &[u8]| write(&storage, range, bytes);
        conformance::check_clones(|| storage.clone(), fill, |range| range.read().unwrap()).unwrap();
        assert_eq!(storage.usage().held_bytes, 0);
    });
}

#[test]
fn a_copy_within_a_buffer_borrows_one_mebibyte_however_large_it_is() {
    on_gpu(|mut storage| {
        let size = 17 * MIB + 256;
        let buffer = storage.alloc(2 * size).unwrap();
        let (source, target) = (part(&buffer, size, size), part(&buffer, 0, size));
        let range = storage.get(&source);
        write(&storage, &range, &ramp(size, 3));

        storage.relocation_barrier().unwrap();
        storage.relocation_copy(&source, &target).unwrap();
        storage.relocation_complete().unwrap();
        assert!(storage.get(&target).read().unwrap() == ramp(size, 3));
        assert_eq!(storage.usage().peak_held_bytes, 2 * size + MIB);
        assert_eq!(storage.usage().held_bytes, 2 * size);
    });
}

#[test]
fn a_bad_copy_is_refused_and_spares_the_others() {
    on_gpu(|mut storage| {
        let (buffer, gone) = (storage.alloc(4 * KIB).unwrap(), storage.alloc(KIB).unwrap());
        storage.dealloc(gone.id);
        let (source, target) = (part(&buffer, 0, KIB), part(&buffer, KIB, KIB));
        let range = storage.get(&source);
        write(&storage, &range, &ramp(KIB, 5));

        storage.relocation_copy(&source, &target).unwrap();
        for bad in [
            part(&buffer, 512, KIB),
            part(&buffer, KIB, 512),
            part(&buffer, KIB + 1, KIB),
            part(&buffer, 4 * KIB, KIB),
            part(&buffer, u64::MAX - 255, KIB),
            gone,
        ] {
            let outcome = storage.relocation_copy(&source, &bad);
            assert!(matches!(outcome, Err(IoError::Driver(_))), "{bad:?}");
        }
        storage.relocation_complete().unwrap();
        assert_eq!(storage.get(&target).read().unwrap(), ramp(KIB, 5));
    });
}

#[test]
fn a_buffer_is_really_freed_but_not_under_recorded_work() {
    on_gpu(|mut storage| {
        let (freed, kept) = (storage.alloc(MIB).unwrap(), storage.alloc(MIB).unwrap());
        let (source, target) = (storage.get(&freed), storage.get(&kept));
        write(&storage, &source, &ramp(MIB, 7));
        let commands = recorded_copy(&storage, &source, &target);
        drop(source);
        storage.dealloc(freed.id);
        storage.flush();

        storage.queue().submit([commands]);
        assert!(target.read().unwrap() == ramp(MIB, 7));
        storage.flush();
        // Metal has no such report.
        if let Some(report) = storage.device().generate_allocator_report() {
            let ours = report
                .allocations
                .iter()
                .filter(|made| made.name == "snugmem");
            assert_eq!(ours.count(), 1);
        }
    });
}

#[test]
fn a_pinned_range_keeps_its_block_by_itself() {
    on_gpu(|storage| {
        let mut manager = ChunkedManager::new(storage).unwrap();
        let block = manager.reserve(KIB, || ()).unwrap();
        let (range, lease) = manager.get_pinned(&block.binding()).unwrap();
        let half = range.slice(0..512).unwrap();
        drop((block, lease, range));
        assert_eq!(manager.stats().live_bytes, KIB);
        drop(half);
        assert_eq!(manager.stats().live_bytes, 0);
    });
}
