//! The simulated device enforces each of its rules, and lets correct use through.

#![cfg(feature = "sim")]

mod accounts;
mod paging;
mod relocation;
mod work;

use std::fmt::Debug;
use std::sync::Arc;

use snugmem::sim::{SimDevice, SimPage, SimRange, Violation};
use snugmem::{
    AddressRange, DeviceSpan, Fence, IoError, Progress, StorageHandle, StorageId,
    StorageUtilization, Stream, StreamFences, VirtualMemory,
};

const PAGE: u64 = 2 << 20;
const A: Stream = Stream::new(1);
const B: Stream = Stream::new(2);

/// A device, a range of four slots, and a page that is mapped at the first.
fn mapped_page() -> (SimDevice, SimRange, SimPage) {
    let mut device = SimDevice::unlimited();
    let mut range = device.reserve_range(4 * PAGE).unwrap();
    let page = device.create_page(PAGE).unwrap();
    device.map(&mut range, 0, &page).unwrap();
    (device, range, page)
}

fn span(range: &SimRange, offset: u64, size: u64) -> DeviceSpan {
    DeviceSpan::new(range.address() + offset, size)
}

fn part(id: StorageId, offset: u64, size: u64) -> StorageHandle {
    StorageHandle::new(id, StorageUtilization::Slice { offset, size })
}

fn fence(device: &mut SimDevice, stream: Stream) -> Arc<dyn Fence> {
    match device.record(stream) {
        Ok(Progress::Busy(fence)) => fence,
        other => panic!("expected a fence, got {other:?}"),
    }
}

/// Asserts that a call was refused for breaking `rule`, and that the device recorded it.
#[track_caller]
fn assert_refused<T: Debug>(outcome: Result<T, IoError>, device: &SimDevice, rule: Violation) {
    assert_eq!(outcome.unwrap_err().to_string(), rule.to_string());
    assert_eq!(device.violations().last(), Some(&rule));
}
