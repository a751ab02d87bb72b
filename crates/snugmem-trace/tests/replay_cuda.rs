//! Replays on an NVIDIA GPU with busy streams, with and without verification.
#![cfg(feature = "cuda")]

#[path = "../src/require.rs"]
mod require;

use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use snugmem::cuda::CudaDevice;
use snugmem_trace::{Device, Replay, Report, Trace};

const SIZE: u64 = 40 << 20;

/// The first GPU, or `None` if the test should skip. The device keeps the context from one replay
/// to the next. Gates and the driver's count of free memory affect all of it, so tests take turns.
fn take_gpu() -> Option<(CudaDevice, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let device = CudaDevice::open(0).inspect_err(|why| require::skip("cuda", why));
    Some((device.ok()?, turn))
}

/// A trace in which a busy stream uses each of `blocks` blocks, which are freed in turn.
fn slow_consumer(blocks: u64, size: u64) -> Trace {
    let mut csv = String::from("op,id,bytes,stream\nb,,,1\n");
    for id in 0..blocks {
        writeln!(csv, "a,{id},{size},0\nu,{id},,1\nf,{id},,").unwrap();
    }
    csv.push_str("s,,,1\n");
    Trace::from_reader("slow consumer", csv.as_bytes()).unwrap()
}

fn replay(settings: Replay, trace: &Trace) -> [Report; 2] {
    let settings = settings.device(Device::Cuda);
    [false, true].map(|verify| settings.clone().verify(verify).run(trace).unwrap())
}

#[test]
fn a_busy_stream_keeps_its_blocks_and_the_driver_agrees() {
    let Some(_gpu) = take_gpu() else { return };
    for report in replay(Replay::new(), &slow_consumer(8, SIZE)) {
        assert!(report.peak_held_bytes >= 8 * SIZE, "{report:?}");
        let seen = report.driver_peak_bytes.unwrap();
        assert!(seen.abs_diff(report.peak_held_bytes) < SIZE, "{report:?}");
    }
}

#[test]
fn a_wait_at_the_limit_opens_the_gate() {
    let Some(_gpu) = take_gpu() else { return };
    for report in replay(Replay::new().limit(3 * SIZE), &slow_consumer(16, SIZE)) {
        assert!(report.peak_held_bytes <= 3 * SIZE, "{report:?}");
    }
}

#[test]
fn a_full_launch_queue_behind_a_gate_is_no_deadlock() {
    let Some(_gpu) = take_gpu() else { return };
    for report in replay(Replay::new(), &slow_consumer(1500, 1001)) {
        assert_eq!(report.requests, 1500);
    }
}
