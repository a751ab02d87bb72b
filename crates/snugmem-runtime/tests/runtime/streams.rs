//! PyTorch's promise about streams, and streams that come and go.

use snugmem_runtime::RawStream;

use crate::{GIB, LEGACY, MIB, Process};

const SIZE: u64 = 100 * MIB;

/// Frees a block of `own` that a busy stream still reads, with no word of that. Returns its address.
fn free_under_a_reader(process: &Process, own: RawStream, reader: u64) -> u64 {
    let address = process.filled(own, SIZE, 1);
    process.fake.hold(reader);
    process.fake.read(reader, address, SIZE, 1).unwrap();
    process.free(address);
    address
}

#[test]
fn memory_stays_with_its_stream_until_all_earlier_work_has_finished() {
    for is_old_driver in [false, true] {
        let process = Process::on(is_old_driver, [GIB; 2]);
        let (own, reader, third) = (process.lasting(), process.external(), process.lasting());
        let address = free_under_a_reader(&process, own, reader.handle);
        process.filled(third, SIZE, 2);
        // Its own stream has it at once, and is trusted to wait.
        assert_eq!(process.allocate(own, SIZE), address);
        assert_eq!(process.fake.calls("cuCtxSynchronize"), 0);
    }
}

#[test]
fn it_then_passes_on_with_no_wait() {
    let process = Process::new();
    let (own, reader, third) = (process.external(), process.external(), process.external());
    let address = free_under_a_reader(&process, own, reader.handle);
    process.fake.finish(reader.handle);
    assert_eq!(process.filled(third, SIZE, 2), address);
    assert_eq!(process.fake.calls("cuEventSynchronize"), 0);
}

#[test]
fn an_old_driver_passes_it_on_at_the_limit_and_at_an_empty_cache() {
    let process = Process::on(true, [GIB; 2]);
    let (own, reader) = (process.lasting(), process.external());
    free_under_a_reader(&process, own, reader.handle);
    process.free(process.filled(process.lasting(), 1000 * MIB, 2));
    assert!(process.fake.calls("cuCtxSynchronize") > 0);
    // More fences than a stream may have unfinished.
    for size in 1..100 {
        process.free(process.allocate(own, size * MIB));
        process.first().summary();
    }
    process.empty_cache().unwrap();
    assert_eq!(process.fake.held_bytes(0), 0);
}

#[test]
fn nothing_is_unmapped_or_released_under_the_reader() {
    let process = Process::new();
    let (own, reader) = (process.lasting(), process.external());
    process.allocate(own, MIB);
    let address = free_under_a_reader(&process, own, reader.handle);
    process.set_fraction(0, 0.0).unwrap();
    process.fake.read(reader.handle, address, SIZE, 1).unwrap();
    process.empty_cache().unwrap();
    assert!(process.fake.held_bytes(0) < SIZE);
}

#[test]
fn a_peers_work_counts_too() {
    let process = Process::new();
    process.grant_access(0, 1).unwrap();
    let reader = process.fake.stream(1, false);
    let address = free_under_a_reader(&process, LEGACY, reader);
    assert_ne!(process.filled(process.lasting(), SIZE, 2), address);
}

#[test]
fn a_new_stream_with_an_old_handle_does_not_get_its_unfinished_memory() {
    let process = Process::new();
    let old = process.external();
    process.fake.hold(old.handle);
    let address = process.filled(old, SIZE, 1);
    process.free(address);
    let ghost = process.fake.destroy(old.handle);

    let new = process.external();
    assert_eq!(new, old);
    assert_ne!(process.filled(new, SIZE, 2), address);
    process.fake.finish(ghost);
    assert_eq!(process.filled(new, SIZE, 3), address);
}

#[test]
fn each_threads_default_stream_is_its_own() {
    let (process, handle, is_lasting) = (Process::new(), 2, true);
    let stream = RawStream { handle, is_lasting };
    process.fake.hold(handle);
    let address = process.filled(stream, SIZE, 1);
    process.free(address);
    let runtime = &*process.runtime;
    let other = std::thread::scope(|scope| {
        // SAFETY: that stream always lives.
        let allocate = || unsafe { runtime.allocate(&crate::order(stream, SIZE), || ()) };
        scope.spawn(allocate).join().unwrap().unwrap()
    });
    assert_ne!(other.address, address);
    assert_eq!(process.allocate(stream, SIZE), address);
}

#[test]
fn a_recorded_use_waits_for_that_stream_alone() {
    let process = Process::new();
    let (user, bystander) = (process.lasting(), process.lasting());
    let address = process.allocate(LEGACY, SIZE);
    process.record_use(address, 0, LEGACY);
    process.record_use(address, 0, user);
    process.fake.hold(user.handle);
    process.fake.hold(bystander.handle);
    process.free(address);
    assert_ne!(process.allocate(LEGACY, SIZE), address);
    process.fake.finish(user.handle);
    assert_eq!(process.allocate(LEGACY, SIZE), address);
}

#[test]
fn a_recorded_stream_may_be_destroyed_or_be_another_gpus() {
    for gpu in [0, 1] {
        let process = Process::new();
        let (handle, is_lasting) = (process.fake.stream(gpu, false), gpu == 1);
        let address = process.allocate(LEGACY, SIZE);
        process.fake.hold(handle);
        process.record_use(address, gpu, RawStream { handle, is_lasting });
        let user = if is_lasting {
            handle
        } else {
            process.fake.destroy(handle)
        };
        process.free(address);
        assert_ne!(process.allocate(LEGACY, SIZE), address);
        process.fake.finish(user);
        assert_eq!(process.allocate(LEGACY, SIZE), address);
    }
}

#[test]
fn streams_that_come_and_go_hold_only_what_is_live() {
    let process = Process::new();
    for tag in 0..1000 {
        let stream = process.external();
        process.free(process.filled(stream, SIZE, tag));
        process.fake.destroy(stream.handle);
    }
    assert_eq!(process.first().stats().held_bytes[0].peak, SIZE);
}

#[test]
fn a_warm_request_and_its_free_call_no_driver() {
    let process = Process::new();
    let streams = [LEGACY, process.lasting()];
    let step = || {
        for address in streams.map(|stream| process.allocate(stream, SIZE)) {
            process.free(address);
        }
    };
    step();
    let calls = process.fake.calls("");
    (0..10).for_each(|_| step());
    assert_eq!(process.fake.calls(""), calls);
}
