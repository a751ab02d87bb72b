//! The cases that fit in 5 GiB, verified. The replay turns on the validation layer by itself.
#![cfg(feature = "vulkan")]

#[path = "../../snugmem/tests/vulkan/gpu.rs"]
mod gpu;
#[path = "../src/require.rs"]
mod require;

use snugmem_trace::{Device, PoolKind, Replay, Trace};

use crate::gpu::{MIB, on_gpu};

macro_rules! cases {
    ($($file:literal),*) => {
        [$(($file, include_str!(concat!("../../../traces/cases/", $file)))),*]
    };
}

#[test]
fn every_case_that_fits_in_5_gib_verifies_within_its_bounds() {
    let [(_, expected), cases @ ..] = cases![
        "expected.csv",
        "consumer-falls-behind.csv",
        "fresh-stream-each-step.csv",
        "one-modest-request.csv",
        "one-slow-stream.csv",
        "thousands-of-tiny-blocks.csv"
    ];
    on_gpu(|_| {
        for row in expected.lines().skip(1) {
            let cells = Vec::from_iter(row.split(','));
            let [limit, most_held] =
                [1, 2].map(|at| cells[at].parse().ok().map(|it: u64| it * MIB));
            if most_held > Some(5120 * MIB) {
                continue;
            }
            let (name, csv) = cases.iter().find(|case| case.0 == cells[0]).expect(row);
            let replay = Replay::new().device(Device::Vulkan).verify(true);
            let replay = limit.into_iter().fold(replay, Replay::limit);
            let report = replay
                .run(&Trace::from_reader(name, csv.as_bytes()).unwrap())
                .unwrap();
            assert_eq!(report.pool, PoolKind::Chunked);
            assert!(Some(report.peak_held_bytes) <= most_held, "{report:#?}");
        }
    });
}

#[test]
fn blocks_verify_after_they_have_moved() {
    let allocations = (0..64).map(|id| format!("a,{id},{},0\n", 3 * MIB + 5));
    let frees = (0..64).step_by(2).map(|id| format!("f,{id},,\n"));
    let rows = String::from_iter(allocations.chain(frees));
    let csv = format!("op,id,bytes,stream\n{rows}a,64,{},0\n", 80 * MIB);
    on_gpu(|_| {
        let replay = Replay::new().device(Device::Vulkan).verify(true);
        let report = replay
            .run(&Trace::from_reader("holes", csv.as_bytes()).unwrap())
            .unwrap();
        assert!(report.copied_bytes > 0, "{report:#?}");
    });
}
