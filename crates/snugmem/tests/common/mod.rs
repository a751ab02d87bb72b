//! What the tests of both pools need.

use snugmem::sim::SimDevice;
use snugmem::{Error, OutOfMemory, Request, Stream};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const PAGE: u64 = 2 * MIB;
pub const A: Stream = Stream::new(1);
pub const B: Stream = Stream::new(2);

pub fn on(stream: Stream, bytes: u64) -> Request {
    Request::new(bytes).stream(stream)
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(outcome: Result<T, Error>) -> OutOfMemory {
    match outcome {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}

/// Asserts that a pool which has been dropped broke no rule, and left nothing behind.
#[track_caller]
pub fn assert_clean(device: &SimDevice) {
    assert_eq!(device.violations(), []);
    assert_eq!(device.usage().held_bytes, 0);
    assert_eq!(device.usage().host_bytes, 0);
    assert_eq!(device.mappings(), 0);
    assert_eq!(device.fences(), 0);
    assert_eq!(device.ranges(), 0);
}
