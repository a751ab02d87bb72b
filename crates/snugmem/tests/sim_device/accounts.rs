//! Capacity, costs and injected failures.

use std::time::Duration;

use snugmem::ComputeStorage;

use super::*;

const MIB: u64 = 1 << 20;

#[test]
fn pages_buffers_and_foreign_bytes_share_the_capacity() {
    let mut device = SimDevice::new(2 * PAGE);
    device.create_page(PAGE).unwrap();
    assert_eq!(device.alloc(1).unwrap().size(), 512);
    let outcome = device.create_page(PAGE);
    assert_eq!(outcome.unwrap_err(), IoError::OutOfMemory { size: PAGE });
    device.set_foreign_bytes(PAGE - 1024);
    assert_eq!(device.available_memory(), Some(512));
    assert_eq!(device.alloc(513), Err(IoError::OutOfMemory { size: 513 }));
    device.alloc(512).unwrap();
    device.set_foreign_bytes(u64::MAX);
    assert_eq!(device.available_memory(), Some(0));
    assert_eq!(device.total_memory(), Some(2 * PAGE));
    assert_eq!(device.usage().peak_held_bytes, PAGE + 1024);
    assert_eq!(device.violations(), []);
}

#[test]
fn an_unlimited_device_reports_no_size_and_never_wraps_round() {
    let mut device = SimDevice::unlimited();
    assert_eq!(device.total_memory().or(device.available_memory()), None);
    device.alloc(1 << 63).unwrap();
    for size in [1 << 63, u64::MAX] {
        assert_eq!(device.alloc(size), Err(IoError::OutOfMemory { size }));
    }
    let empty = device.alloc(0).unwrap();
    device.dealloc(empty.id);
    assert_eq!(device.violations(), []);
}

#[test]
fn a_page_costs_what_was_measured_and_in_proportion_between() {
    for (size, micros) in [
        (2 * MIB, 16 + 42 + 26 + 18),
        (32 * MIB, 16 + 42 + 26 + 42),
        (80 * MIB, (126 + 227) / 2),
        (128 * MIB, 23 + 47 + 27 + 130),
        (1024 * MIB, 50 + 105 + 50 + 940),
        (1920 * MIB, 1145 + (1145 - 227)),
    ] {
        let mut device = SimDevice::unlimited();
        let mut range = device.reserve_range(size).unwrap();
        let mut page = device.create_page(size).unwrap();
        device.map(&mut range, 0, &page).unwrap();
        device.unmap(&mut range, 0, size).unwrap();
        device.release_page(&mut page).unwrap();
        assert_eq!(device.usage().driver_time.as_micros(), micros, "{size}");
    }
}

#[test]
fn buffers_copies_barriers_and_fences_cost_time() {
    let mut device = SimDevice::unlimited();
    let (meter, mut before) = (device.clone(), Duration::ZERO);
    let mut nanos = || {
        let now = meter.usage().driver_time;
        (now - std::mem::replace(&mut before, now)).as_nanos()
    };
    device.alloc(512).unwrap();
    assert_eq!(nanos(), 130_000);
    let id = device.alloc(1024 * MIB).unwrap().id;
    assert_eq!(nanos(), 350_000);
    device.relocation_barrier().unwrap();
    assert_eq!(nanos(), 10_000);
    let (source, target) = (part(id, 0, 32 * MIB), part(id, 32 * MIB, 32 * MIB));
    device.relocation_copy(&source, &target).unwrap();
    assert_eq!(nanos(), 17_000);
    device.hold(A);
    fence(&mut device, A).has_passed().unwrap();
    assert_eq!(nanos(), 90 + 3 * 350);
}

/// Makes `call`, and makes it again if it fails.
fn retry<T>(failures: &mut u32, mut call: impl FnMut() -> Result<T, IoError>) -> T {
    call().unwrap_or_else(|error| {
        assert!(matches!(error, IoError::Driver(_)));
        *failures += 1;
        call().unwrap()
    })
}

/// Makes each of the twelve calls that can fail, and counts the failures.
fn make_every_call(device: &mut SimDevice) -> u32 {
    let failures = &mut 0;
    let mut range = retry(failures, || device.reserve_range(PAGE));
    let mut page = retry(failures, || device.create_page(PAGE));
    retry(failures, || device.map(&mut range, 0, &page));
    retry(failures, || device.unmap(&mut range, 0, PAGE));
    retry(failures, || device.release_page(&mut page));
    let id = retry(failures, || device.alloc(1024)).id;
    let (source, target) = (part(id, 0, 512), part(id, 512, 512));
    retry(failures, || device.relocation_barrier());
    retry(failures, || device.relocation_copy(&source, &target));
    retry(failures, || device.relocation_complete());
    device.hold(A);
    let Progress::Busy(fence) = retry(failures, || device.record(A)) else {
        panic!("a held stream is busy");
    };
    assert!(!retry(failures, || fence.has_passed()));
    retry(failures, || fence.wait());
    *failures
}

#[test]
fn any_call_can_be_made_to_fail_and_then_changes_nothing() {
    let mut healthy = SimDevice::unlimited();
    assert_eq!((make_every_call(&mut healthy), healthy.calls()), (0, 12));
    for nth in 1..=12 {
        let mut device = SimDevice::unlimited();
        device.fail_call(nth);
        assert_eq!(make_every_call(&mut device), 1);
        assert_eq!(device.usage(), healthy.usage());
        assert_eq!(device.violations(), []);
    }
}

#[test]
fn failures_add_up_until_they_are_cleared() {
    let mut device = SimDevice::unlimited();
    device.hold(A);
    let fence = fence(&mut device, A);
    let error = IoError::Unsupported("waiting");
    for nth in [1, 3, 4] {
        device.fail_call_with(nth, error.clone());
    }
    assert_eq!(fence.wait(), Err(error.clone()));
    assert_eq!(fence.has_passed(), Ok(false));
    assert_eq!(fence.wait(), Err(error));
    device.clear_failures();
    assert_eq!(fence.wait(), Ok(()));
}
