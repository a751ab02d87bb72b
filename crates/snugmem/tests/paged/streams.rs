//! When memory may pass from one stream to another, and what that costs.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use snugmem::sim::SimDevice;
use snugmem::{DriverError, Error, Fence, IoError};

use crate::tampered::{Tamper, Tampered};
use crate::{A, B, C, PAGE, assert_clean, filled, on, out_of_memory, pool_of, pool_on, span};

#[test]
fn a_busy_stream_reuses_its_own_memory_with_no_driver_call() {
    let (device, pool) = pool_of(8);
    device.hold(A);
    let first = filled(&device, &pool, A, PAGE, 1);
    let (address, calls) = (first.address(), device.calls());
    first.record_use(A).unwrap();
    drop(first);
    assert_eq!(filled(&device, &pool, A, PAGE, 2).address(), address);
    assert_eq!(device.calls(), calls);
}

#[test]
fn the_order_is_ready_memory_then_growth_then_waiting_then_an_error() {
    let (device, pool) = pool_of(3);
    device.hold(A);
    drop((
        filled(&device, &pool, A, PAGE, 1),
        filled(&device, &pool, B, PAGE, 2),
    ));
    let mut blocks = Vec::new();
    for (tag, pages_and_waits) in [(3, (2, 0)), (4, (3, 0)), (5, (3, 1))] {
        blocks.push(filled(&device, &pool, C, PAGE, tag));
        let stats = pool.stats();
        assert_eq!((stats.device_allocations, stats.waits), pages_and_waits);
    }
    out_of_memory(pool.allocate(on(C, PAGE)));
}

#[test]
fn a_block_is_pending_until_every_stream_that_used_it_has_finished() {
    let (device, pool) = pool_of(8);
    let block = filled(&device, &pool, A, PAGE, 1);
    for stream in [B, C] {
        device.hold(stream);
        block.record_use(stream).unwrap();
        device.read(stream, &span(&block), 1).unwrap();
    }
    drop(block);
    assert_eq!(pool.stats().pending_bytes, PAGE);
    // Not even its own stream may have it.
    let _other = filled(&device, &pool, A, PAGE, 2);

    device.finish(B);
    assert_eq!(pool.trim(), Ok(0));
    assert_eq!(pool.stats().pending_bytes, PAGE);
    device.finish(C);
    assert_eq!(pool.trim(), Ok(PAGE));
    assert_eq!(pool.stats().pending_bytes, 0);
    assert_eq!(pool.stats().peak_pending_bytes, PAGE);
}

#[test]
fn work_queued_after_the_free_does_not_hold_a_shared_block_back() {
    let (device, pool) = pool_of(8);
    device.hold(B);
    let (shared, unrelated) = (
        filled(&device, &pool, A, PAGE, 1),
        filled(&device, &pool, B, PAGE, 2),
    );
    shared.record_use(B).unwrap();
    drop(shared);
    device.read(B, &span(&unrelated), 2).unwrap();
    device.advance(B, 1);
    assert_eq!(pool.trim(), Ok(PAGE));
}

#[test]
fn a_retired_stream_is_never_touched_but_its_work_is_awaited() {
    let (device, pool) = pool_of(2);
    device.hold(A);
    let (own, lent) = (
        filled(&device, &pool, A, PAGE, 1),
        filled(&device, &pool, B, PAGE, 2),
    );
    lent.record_use(A).unwrap();
    device.read(A, &span(&lent), 2).unwrap();
    pool.retire_stream(A).unwrap();
    device.destroy_stream(A);

    drop((own, lent));
    assert_eq!(pool.stats().pending_bytes, 2 * PAGE);
    assert_eq!(
        pool.allocate(on(A, PAGE)).unwrap_err(),
        Error::UnknownStream(A)
    );
    drop(filled(&device, &pool, B, 2 * PAGE, 3));
    assert_eq!(pool.stats().waits, 1);
    drop(pool);
    assert_clean(&device);
}

#[test]
fn a_reused_number_does_not_inherit_the_old_streams_memory() {
    let (device, pool) = pool_of(8);
    device.hold(A);
    let address = filled(&device, &pool, A, PAGE, 1).address();
    pool.retire_stream(A).unwrap();
    assert_ne!(pool.allocate(on(A, PAGE)).unwrap().address(), address);
    assert_eq!(pool.stats().held_bytes, 2 * PAGE);
}

#[test]
fn a_capturing_stream_keeps_its_memory_and_is_not_waited_for() {
    let (device, pool) = pool_of(1);
    device.hold(A);
    device.set_capturing(A, true);
    drop(filled(&device, &pool, A, PAGE, 1));
    drop(filled(&device, &pool, A, PAGE, 2));
    out_of_memory(pool.allocate(on(B, PAGE)));
    assert_eq!(pool.trim(), Ok(0));
    assert_eq!(pool.retire_stream(A), Err(Error::Capturing(A)));
    assert_eq!((device.fences(), pool.stats().waits), (0, 0));

    device.set_capturing(A, false);
    drop(filled(&device, &pool, B, PAGE, 3));
}

#[test]
fn dropping_the_pool_waits_for_work_on_raw_blocks_that_were_never_freed() {
    let (device, pool) = pool_of(1);
    device.hold(A);
    let address = pool.allocate_raw(on(A, PAGE)).unwrap();
    device
        .write(A, &snugmem::DeviceSpan::new(address, PAGE), 1)
        .unwrap();
    drop(pool);
    assert_clean(&device);
}

/// Announces each wait, and stays in it until told to go on.
#[derive(Debug)]
struct Gate {
    entered: Sender<()>,
    opened: Mutex<Receiver<()>>,
}

/// Turns a deadlock into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

impl Tamper for Gate {
    fn wait(&self, fence: &dyn Fence) -> Result<(), IoError> {
        self.entered.send(()).unwrap();
        match self.opened.lock().unwrap().recv_timeout(PATIENCE) {
            Ok(()) => fence.wait(),
            Err(_) => Err(IoError::Driver(DriverError::new("the gate stayed shut"))),
        }
    }
}

#[test]
fn other_threads_use_the_pool_while_one_waits() {
    let ((entered, has_entered), (open, opened)) = (mpsc::channel(), mpsc::channel());
    let device = SimDevice::new(3 * PAGE);
    let opened = Mutex::new(opened);
    let pool = pool_on(Tampered::new(&device, Gate { entered, opened }));
    device.hold(A);
    drop(pool.allocate(on(A, 2 * PAGE)).unwrap());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.allocate(on(B, 2 * PAGE)));
        has_entered.recv_timeout(PATIENCE).unwrap();
        drop(pool.allocate(on(C, PAGE)).unwrap());
        open.send(()).unwrap();
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn only_device_fences_protect_a_use_that_was_not_recorded() {
    for device_fences in [false, true] {
        let config = snugmem::Config::new();
        let (device, pool) = crate::pool_with(match device_fences {
            true => config.device_fences(),
            false => config,
        });
        let block = filled(&device, &pool, A, PAGE, 1);
        device.hold(B);
        device.read(B, &span(&block), 1).unwrap();
        drop(block);
        let next = pool.allocate(on(crate::C, PAGE)).unwrap();
        assert_eq!(
            device.write(crate::C, &span(&next), 2).is_ok(),
            device_fences
        );
        device.finish(B);
    }
}
