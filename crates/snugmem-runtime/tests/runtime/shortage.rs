//! What comes before an out-of-memory error, and what that says.

use std::cell::Cell;
use std::sync::Arc;

use snugmem_runtime::Settings;

use crate::{GIB, LEGACY, MIB, POOL, Process, order};

fn spilling(bytes: u64) -> Process {
    Process::with(Settings {
        spill: Some(bytes),
        ..Settings::default()
    })
}

#[test]
fn what_another_thread_frees_during_the_wait_serves_the_request() {
    for (is_old_driver, wait) in [(false, "cuEventSynchronize"), (true, "cuCtxSynchronize")] {
        let process = Process::on(is_old_driver, [GIB; 2]);
        let (first, second) = (process.external(), process.external());
        process.fake.hold(first.handle);
        let [pending, live] = [first, second].map(|stream| process.allocate(stream, 400 * MIB));
        process.free(pending);
        let runtime = Arc::clone(&process.runtime);
        (process.fake).before(wait, move |_| _ = runtime.free(live).unwrap());
        // A small block's page is in the way, so the pending memory alone would not do.
        process.allocate(LEGACY, 1);
        process.allocate(LEGACY, 623 * MIB);
    }
}

#[test]
fn the_front_end_frees_what_it_can_before_anything_spills() {
    let process = spilling(GIB);
    let kept = Cell::new(process.allocate(LEGACY, 900 * MIB));
    let relieve = || process.free(kept.take());
    // SAFETY: that stream always lives.
    unsafe { process.runtime.allocate(&order(LEGACY, 900 * MIB), relieve) }.unwrap();
    assert_eq!(process.first().summary().pool.peak_spilled_bytes, 0);
}

#[test]
fn a_released_pool_gives_its_memory_before_anything_spills() {
    let process = spilling(GIB);
    process.first().retain_pool(POOL);
    process.free(process.in_pool(LEGACY, 900 * MIB));
    process.fake.hold(0);
    process.first().release_pool(POOL).unwrap();
    process.allocate(LEGACY, 900 * MIB);
    assert_eq!(process.first().summary().pool.peak_spilled_bytes, 0);
    process.allocate(process.external(), 900 * MIB);
    assert_eq!(process.fake.held_bytes(0), GIB - 64 * MIB);
}

#[test]
fn the_allowance_in_the_message_serves_the_request() {
    let run = |spill| {
        let process = spilling(spill);
        process.allocate(LEGACY, 900 * MIB);
        process.try_order(order(LEGACY, 300 * MIB))
    };
    assert_eq!(
        run(0).unwrap_err().to_string(),
        "CUDA out of memory. Tried to allocate 300.00 MiB. GPU 0 has a total capacity of 1.00 GiB, \
         of which 124.00 MiB is free. snugmem holds 900.00 MiB, with 900.00 MiB live and 0 B \
         pending, and 0 B is in use outside the pool. Tag \"default\": 900.00 MiB in 1 block. \
         To serve it, spill to host memory: run with --spill 2220MiB."
    );
    run(2220 * MIB).unwrap();
}

#[test]
fn a_quarter_of_the_allowance_is_pinned_at_the_start() {
    for (spill, pinned) in [(0, 0), (GIB, GIB / 4)] {
        let process = spilling(spill);
        process.allocate(LEGACY, MIB);
        assert_eq!(process.fake.host_bytes(), pinned);
    }
}

#[test]
fn an_absurd_size_is_shown_as_pytorch_shows_it() {
    for (bytes, shown) in [
        (800_000_000 * GIB, "800000000.00 GiB"),
        (1 << 62, "more than 1EB memory"),
    ] {
        let error = Process::new().try_order(order(LEGACY, bytes)).unwrap_err();
        let start = format!("CUDA out of memory. Tried to allocate {shown}. GPU 0 has");
        assert!(error.to_string().starts_with(&start), "{error}");
    }
}
