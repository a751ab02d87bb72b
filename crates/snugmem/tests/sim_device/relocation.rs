//! Buffers, and the protocol for copies between them.

use snugmem::{ComputeStorage, ManagedMemoryBinding};

use super::*;

/// A device with two buffers of 1,024 bytes. The first holds tag 1.
fn two_buffers() -> (SimDevice, StorageHandle, StorageHandle) {
    let mut device = SimDevice::unlimited();
    let (source, target) = (device.alloc(1024).unwrap(), device.alloc(1024).unwrap());
    let span = device.get(&source);
    device.write(A, &span, 1).unwrap();
    (device, source, target)
}

#[test]
fn a_copy_carries_tags_and_the_lack_of_them() {
    let (mut device, old, _) = two_buffers();
    let buffer = device.alloc(4096).unwrap();
    let mut at = |offset, size| device.get(&part(buffer.id, offset, size));
    let (written, moved, blank) = (at(512, 600), at(2560, 600), at(3160, 1));
    device.write(A, &written, 2).unwrap();
    device.write(A, &blank, 3).unwrap();

    device.relocation_barrier().unwrap();
    let (source, target) = (part(buffer.id, 512, 1024), part(buffer.id, 2560, 1024));
    device.relocation_copy(&source, &target).unwrap();
    device.relocation_complete().unwrap();
    device.dealloc(old.id);
    device.read(A, &moved, 2).unwrap();
    assert_eq!(device.violations(), []);
    let outcome = device.read(A, &blank, 3);
    assert!(matches!(
        outcome,
        Err(Violation::WrongTag { found: None, .. })
    ));
    let usage = device.usage();
    assert_eq!((usage.barriers, usage.copied_bytes), (1, 1024));
}

#[test]
fn each_batch_needs_a_barrier_that_succeeded() {
    let (mut device, source, target) = two_buffers();
    let assert_too_early = |device: &mut SimDevice| {
        let outcome = device.relocation_copy(&source, &target);
        assert_refused(outcome, device, Violation::CopyBeforeBarrier);
    };
    assert_too_early(&mut device);
    device.fail_call(1);
    device.relocation_barrier().unwrap_err();
    assert_too_early(&mut device);
    device.relocation_barrier().unwrap();
    device.relocation_complete().unwrap();
    assert_too_early(&mut device);
}

#[test]
fn a_barrier_finishes_earlier_work_but_not_later_work() {
    let (mut device, source, target) = two_buffers();
    device.hold(A);
    for end in [&source, &target] {
        device.relocation_barrier().unwrap();
        let span = device.get(end);
        device.write(A, &span, 1).unwrap();
        let outcome = device.relocation_copy(&source, &target);
        assert_refused(outcome, &device, Violation::InUse { stream: A });
    }
    device.relocation_barrier().unwrap();
    device.relocation_copy(&source, &target).unwrap();
}

#[test]
fn malformed_copies_are_refused() {
    let (mut device, source, target) = two_buffers();
    let range = device.reserve_range(PAGE).unwrap();
    device.relocation_barrier().unwrap();
    let (value, unit) = (8, 512);
    for (target, rule) in [
        (source.clone(), Violation::BadCopy),
        (target.clone(), Violation::BadCopy),
        (part(source.id, 256, 512), Violation::BadCopy),
        (part(range.id(), 0, 512), Violation::BadCopy),
        (part(target.id, 1024, 512), Violation::OutOfBounds),
        (part(StorageId::new(), 0, 512), Violation::Unknown),
        (
            part(target.id, 8, 512),
            Violation::Misaligned { value, unit },
        ),
    ] {
        let outcome = device.relocation_copy(&part(source.id, 0, 512), &target);
        assert_refused(outcome, &device, rule);
    }
}

#[test]
fn copies_of_one_batch_may_share_only_a_source() {
    let (mut device, source, target) = two_buffers();
    let third = device.alloc(1024).unwrap();
    device.relocation_barrier().unwrap();
    device.relocation_copy(&source, &target).unwrap();
    for (from, to, contested) in [
        (&target, &third, &target),
        (&third, &target, &target),
        (&third, &source, &source),
    ] {
        let address = device.get(contested).address();
        let rule = Violation::CopyRunning { address };
        assert_refused(device.relocation_copy(from, to), &device, rule);
    }
    device.relocation_copy(&source, &third).unwrap();
}

#[test]
fn after_a_failed_completion_copies_run_until_a_wait_succeeds() {
    for wait in [
        SimDevice::relocation_barrier,
        SimDevice::relocation_complete,
    ] {
        let (mut device, source, target) = two_buffers();
        let (from, to) = (device.get(&source), device.get(&target));
        device.relocation_barrier().unwrap();
        device.relocation_copy(&source, &target).unwrap();
        device.fail_call(1);
        device.relocation_complete().unwrap_err();

        // The block's owner may go on using it where it was.
        device.write(A, &from, 1).unwrap();
        device.read(A, &from, 1).unwrap();
        device.dealloc(source.id);
        device.dealloc(target.id);
        device.write(A, &from, 2).unwrap_err();
        device.read(A, &to, 1).unwrap_err();
        let running = [&from, &to, &from, &to].map(|end| Violation::CopyRunning {
            address: end.address(),
        });
        assert_eq!(device.violations(), running);

        wait(&mut device).unwrap();
        device.dealloc(source.id);
        device.dealloc(target.id);
        device.flush();
        assert_eq!(device.usage().held_bytes, 0);
    }
}

#[test]
fn a_buffer_goes_back_once_after_its_work_and_at_the_flush() {
    let (mut device, buffer, _) = two_buffers();
    let span = device.get(&buffer);
    device.hold(A);
    device.read(A, &span, 1).unwrap();
    device.dealloc(buffer.id);
    device.flush();
    device.finish(A);
    device.dealloc(buffer.id);
    assert_eq!(device.usage().held_bytes, 2048);
    device.dealloc(buffer.id);
    device.read(A, &span, 1).unwrap_err();
    device.flush();
    assert_eq!(device.usage().held_bytes, 1024);
    let address = span.address();
    let expected = [
        Violation::InUse { stream: A },
        Violation::Unknown,
        Violation::Unbacked { address },
    ];
    assert_eq!(device.violations(), expected);
}

#[test]
fn a_pinned_span_and_its_clones_keep_the_lease() {
    let (mut device, buffer, _) = two_buffers();
    let guard = Arc::new(());
    let pinned = device.get_pinned(&buffer, ManagedMemoryBinding::new(guard.clone()));
    let clone = pinned.clone();
    drop(pinned);
    assert_eq!(Arc::strong_count(&guard), 2);
    drop(clone);
    assert_eq!(Arc::strong_count(&guard), 1);
}

#[test]
fn a_barrier_and_a_completion_count_only_for_their_own_thread() {
    let (mut device, source, target) = two_buffers();
    let mut clone = device.clone();
    let mut elsewhere = |call: fn(&mut SimDevice) -> Result<(), IoError>| {
        std::thread::scope(|scope| scope.spawn(|| call(&mut clone)).join().unwrap())
    };
    device.relocation_barrier().unwrap();
    elsewhere(SimDevice::relocation_complete).unwrap();
    device.fail_call(1);
    elsewhere(SimDevice::relocation_barrier).unwrap_err();
    device.relocation_copy(&source, &target).unwrap();
    device.relocation_complete().unwrap();

    elsewhere(SimDevice::relocation_barrier).unwrap();
    let outcome = device.relocation_copy(&source, &target);
    assert_refused(outcome, &device, Violation::CopyBeforeBarrier);
}
