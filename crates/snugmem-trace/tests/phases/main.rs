//! The paged pool beside a model of PyTorch's default allocator: wherever that fits, so must we.

mod job;

use std::fs;
use std::path::Path;

use job::Job;
use snugmem_trace::{Replay, Trace, pytorch_peak_held_bytes, pytorch_smallest_device};

const MIB: u64 = 1 << 20;

/// The seeds of the jobs. `SNUGMEM_SEEDS=N` takes the first N.
fn seeds() -> impl Iterator<Item = u64> {
    0..std::env::var("SNUGMEM_SEEDS").map_or(48, |count| count.parse().unwrap())
}

fn jobs() -> impl Iterator<Item = (Job, Trace)> {
    seeds().map(|seed| {
        let job = Job::new(seed);
        let trace = Trace::from_reader(&format!("seed {seed}"), job.csv.as_bytes()).unwrap();
        (job, trace)
    })
}

#[test]
fn a_job_that_fits_with_pytorch_fits_with_one_percent_and_16_mib_more() {
    let mut misses = Vec::new();
    for (job, trace) in jobs() {
        let device = pytorch_smallest_device(&trace, 2 * MIB);
        let replay = Replay::new().limit(device + device / 100 + 16 * MIB);
        if let Err(error) = replay.run(&trace) {
            misses.push(format!("{:?}: {error}", job.phases));
        }
    }
    assert!(misses.is_empty(), "{} jobs: {misses:#?}", misses.len());
}

#[test]
fn a_job_fits_in_what_it_holds_with_no_limit() {
    for (_, trace) in jobs() {
        let free = Replay::new().run(&trace).unwrap();
        let limited = Replay::new()
            .limit(free.peak_held_bytes)
            .run(&trace)
            .unwrap();
        assert_eq!(limited.peak_held_bytes, free.peak_held_bytes);
    }
}

#[test]
fn the_model_holds_what_pytorch_held_on_a_gpu() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let ratio = |path: &str| {
        let trace = Trace::open(root.join(path)).unwrap();
        let held = pytorch_peak_held_bytes(&trace, u64::MAX).unwrap();
        format!("{:.3}", held as f64 / trace.peak_live_bytes() as f64)
    };
    assert_eq!(ratio("traces/gpt2-train-fixed.csv.gz"), "1.124");
    let Ok(peers) = fs::read_to_string(root.join("../shared/traces/peers.csv")) else {
        return eprintln!("skipped but for the bundled trace: there is no ../shared/traces");
    };
    let rows = Vec::from_iter(
        peers
            .lines()
            .filter(|row| row.contains(",pytorch-default,")),
    );
    assert!(!rows.is_empty());
    for cells in rows.iter().map(|row| Vec::from_iter(row.split(','))) {
        assert_eq!(
            ratio(&format!("../shared/traces/{}.csv.gz", cells[0])),
            cells[3],
            "{cells:?}"
        );
    }
}
