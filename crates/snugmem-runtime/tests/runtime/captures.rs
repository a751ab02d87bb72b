//! Nothing breaks a capture, and a graph reuses what it safely can.

use snugmem_runtime::{Error, RawStream};

use crate::{GIB, LEGACY, MIB, POOL, Process};

/// Does all that would fence the GPU or wait for it.
fn disturb(process: &Process, stream: RawStream) {
    let other = process.allocate(LEGACY, 50 * MIB);
    process.record_use(other, 0, stream);
    process.free(other);
    process.allocate(stream, 60 * MIB);
    assert!(process.is_short_of(GIB - 10 * MIB));
    process.empty_cache().unwrap();
    process.set_fraction(0, 0.9).unwrap();
    process.first().summary();
    // SAFETY: it is refused.
    let refusal = unsafe { process.sleep(None, &[]) };
    assert!(matches!(refusal, Err(Error::Capturing("sleep"))));
}

#[test]
fn an_announced_capture_survives_on_any_stream() {
    for is_old_driver in [false, true] {
        let process = Process::on(is_old_driver, [GIB; 2]);
        let stream = process.external();
        process.fake.hold(0);
        process.free(process.allocate(LEGACY, 5 * MIB));
        process.first().begin_capture();
        process.fake.begin_capture(stream.handle);
        disturb(&process, stream);
        assert_eq!(process.fake.end_capture(stream.handle), Ok(()));
        process.first().end_capture();
        process.empty_cache().unwrap();
        assert!(process.fake.held_bytes(0) < 70 * MIB);
    }
}

#[test]
fn so_does_one_with_no_announcement_on_a_known_or_a_blocking_stream() {
    for is_blocking in [false, true] {
        let process = Process::new();
        let (known, blocking) = (process.lasting(), process.fake.stream(0, true));
        process.allocate(known, 1);
        let handle = if is_blocking { blocking } else { known.handle };
        process.fake.begin_capture(handle);
        disturb(&process, known);
        assert_eq!(process.fake.end_capture(handle), Ok(()));
    }
}

#[test]
fn and_one_on_the_stream_that_asks() {
    for is_lasting in [false, true] {
        let process = Process::new();
        let (handle, bytes) = (process.external().handle, 50 * MIB);
        process.free(process.allocate(LEGACY, bytes));
        process.fake.begin_capture(handle);
        process.allocate(RawStream { handle, is_lasting }, 2 * bytes);
        assert_eq!(process.fake.end_capture(handle), Ok(()));
    }
}

#[test]
fn what_was_freed_before_a_capture_can_serve_it() {
    let process = Process::new();
    let stream = process.lasting();
    process.fake.hold(0);
    process.free(process.filled(LEGACY, 900 * MIB, 1));
    process.first().retain_pool(POOL);
    process.first().begin_capture();
    process.fake.begin_capture(stream.handle);
    process.in_pool(stream, 900 * MIB);
    assert_eq!(process.fake.end_capture(stream.handle), Ok(()));
}

#[test]
fn a_block_that_a_branch_used_is_reused_once_that_branch_has_joined() {
    let process = Process::new();
    let (fake, main, side) = (&process.fake, process.lasting(), process.lasting());
    process.first().retain_pool(POOL);
    process.first().begin_capture();
    fake.begin_capture(main.handle);
    let branch = || {
        let address = process.in_pool(main, 100 * MIB);
        fake.write(main.handle, address, 1, 1).unwrap();
        fake.follow(side.handle, main.handle);
        // The use may be recorded before its work is.
        process.record_use(address, 0, side);
        fake.read(side.handle, address, 1, 1).unwrap();
        process.free(address);
        address
    };

    let (first, second) = (branch(), branch());
    assert_ne!(first, second);
    for _ in 0..20 {
        fake.follow(main.handle, side.handle);
        fake.write(main.handle, first, 1, 1).unwrap();
        assert_eq!(branch(), first);
    }
    assert_eq!(fake.end_capture(main.handle), Ok(()));
    process.first().end_capture();
    assert_eq!(process.first().summary().pool.live_bytes, 0);
}
