//! When host pages are made, kept and replaced, and what the user is told.

use std::process::Command;

use snugmem::{Config, IoError, Remedy};

use crate::spill::spilling;
use crate::{A, B, MIB, PAGE, assert_counts_agree, filled, on, out_of_memory, pool_with};

#[test]
fn what_the_driver_turns_out_to_lack_comes_from_the_host() {
    let (device, pool) = spilling(8, 8);
    // Two ranges and three pages come first.
    device.fail_call_with(6, IoError::OutOfMemory { size: PAGE });
    let _block = filled(&device, &pool, A, 10 * PAGE, 1);
    let stats = pool.stats();
    assert_eq!(
        (stats.held_bytes, stats.spilled_bytes),
        (3 * PAGE, 7 * PAGE)
    );
    assert_counts_agree(&device, &pool);
}

#[test]
fn host_pages_that_a_capture_still_uses_count_against_the_allowance() {
    let (device, pool) = spilling(2, 2);
    let _full = pool.allocate(2 * PAGE).unwrap();
    device.hold(A);
    device.set_capturing(A, true);
    drop(filled(&device, &pool, A, 2 * PAGE, 1));
    let report = out_of_memory(pool.allocate(on(B, PAGE)));
    assert_ne!(
        report.remedy,
        Remedy::Spill(2 * PAGE),
        "that is set already"
    );
    assert_eq!(device.usage().peak_host_bytes, 2 * PAGE);
}

#[test]
fn a_spill_that_could_never_fit_leaves_idle_pages_alone() {
    let (device, pool) = spilling(4, 2);
    device.set_foreign_bytes(2 * PAGE);
    drop(pool.allocate(4 * PAGE).unwrap());
    out_of_memory(pool.allocate(5 * PAGE));
    let stats = pool.stats();
    assert_eq!((stats.held_bytes, stats.host_bytes), (2 * PAGE, 2 * PAGE));
}

#[test]
fn a_request_that_can_wait_leaves_idle_host_pages_alone() {
    let (device, pool) = spilling(8, 8);
    let full = filled(&device, &pool, A, 8 * PAGE, 1);
    drop(pool.allocate(2 * PAGE).unwrap());
    device.hold(A);
    drop(full);
    let _block = filled(&device, &pool, B, 8 * PAGE, 2);
    assert_eq!((pool.stats().waits, pool.stats().host_bytes), (1, 2 * PAGE));
}

#[test]
fn new_device_pages_fill_the_gaps_first_and_then_replace_host_pages() {
    let (device, pool) = spilling(5, 8);
    device.set_foreign_bytes(5 * PAGE);
    drop(pool.allocate(4 * PAGE).unwrap());
    device.set_foreign_bytes(2 * PAGE);
    let _block = filled(&device, &pool, A, 6 * PAGE, 1);
    let stats = pool.stats();
    assert_eq!((stats.spilled_bytes, stats.unmaps), (3 * PAGE, 1));
}

#[test]
fn host_pages_do_not_give_way_to_a_device_page_that_would_not_fit_there() {
    let (_, pool) = pool_with(
        Config::new()
            .page_size(16 * MIB)
            .limit(16 * MIB)
            .spill(64 * MIB),
    );
    let [full, low, high, _wall] = [16, 12, 8, 2].map(|mib| pool.allocate(mib * MIB).unwrap());
    drop((full, low, high));
    let _block = pool.allocate(20 * MIB).unwrap();
    let stats = pool.stats();
    assert_eq!((stats.host_bytes, stats.unmaps), (22 * MIB, 0));
}

#[test]
fn trim_host_leaves_the_pages_of_live_blocks() {
    let (_, pool) = spilling(2, 4);
    let _live = pool.allocate(3 * PAGE).unwrap();
    drop(pool.allocate(2 * PAGE).unwrap());
    assert_eq!(pool.trim_host(), Ok(2 * PAGE));
    assert_eq!(pool.stats().host_bytes, PAGE);
}

#[test]
fn a_pool_warns_of_its_first_spill_only() {
    // The warning goes straight to standard error, so each test runs in a process of its own.
    let warnings = |test| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--exact", test]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"));
        let text = String::from_utf8_lossy(&output.stderr);
        text.matches("snugmem: the device is full").count()
    };
    assert_eq!(
        warnings("spill::a_spill_that_repeats_neither_waits_nor_maps"),
        1
    );
    assert_eq!(
        warnings("fixed_addresses::a_block_comes_back_at_its_address_with_its_contents"),
        0
    );
}
