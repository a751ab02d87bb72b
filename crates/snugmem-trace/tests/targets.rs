//! The memory and the driver time that the pools promise, on the simulated device.

use std::fs::{self, File};
use std::io::read_to_string;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use snugmem_trace::{Op, PoolKind, Replay, Trace};

const MIB: u64 = 1 << 20;
const BUNDLED: &str = "traces/gpt2-train-fixed.csv.gz";

fn from_root(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// Every real job, or only the bundled one where the others are absent.
fn jobs() -> Vec<Trace> {
    let Ok(entries) = fs::read_dir(from_root("../shared/traces")) else {
        eprintln!("skipped but for the bundled trace: there is no ../shared/traces");
        return vec![Trace::open(from_root(BUNDLED)).unwrap()];
    };
    let paths = entries.map(|entry| entry.unwrap().path());
    let jobs = paths.filter(|path| path.extension() == Some("gz".as_ref()));
    let jobs = Vec::from_iter(jobs.map(|path| Trace::open(path).unwrap()));
    assert!(!jobs.is_empty());
    jobs
}

fn percent_of_live(trace: &Trace, percent: u64) -> u64 {
    trace.peak_live_bytes() * percent / 100
}

#[test]
fn the_paged_pool_holds_at_most_two_percent_over_live() {
    for job in jobs() {
        let (replay, most_held) = (Replay::new().verify(true), percent_of_live(&job, 102));
        let report = replay.run(&job).unwrap();
        assert!(report.peak_held_bytes <= most_held, "{report:#?}");
        assert!(report.driver_ms <= 80.0, "{report:#?}");
        replay.limit(most_held).run(&job).unwrap();
    }
}

#[test]
fn so_it_does_with_smaller_and_larger_requests() {
    for (job, quarters) in jobs().iter().flat_map(|job| [(job, 1), (job, 16)]) {
        let rows = job.events().iter().map(|event| match event.op {
            Op::Allocate {
                block,
                bytes,
                stream,
            } => format!("a,{block},{},{stream}\n", bytes * quarters / 4),
            Op::Free { block } => format!("f,{block},,\n"),
            other => panic!("a recorded job has no {other:?}"),
        });
        let csv = "op,id,bytes,stream\n".to_owned() + &rows.collect::<String>();
        let scaled = Trace::from_reader(job.name(), csv.as_bytes()).unwrap();
        let report = Replay::new().run(&scaled).unwrap();
        let most_held = percent_of_live(&scaled, 102) + 16 * MIB;
        assert!(report.peak_held_bytes <= most_held, "{report:#?}");
    }
}

#[test]
fn a_job_spills_on_a_device_that_is_too_small_and_only_there() {
    for job in jobs() {
        let allowance = percent_of_live(&job, 15);
        let run = |percent| {
            let replay = Replay::new().verify(true).spill(allowance);
            replay
                .limit(percent_of_live(&job, percent))
                .run(&job)
                .unwrap()
        };
        let report = run(90);
        assert!(report.peak_held_bytes <= percent_of_live(&job, 90));
        assert!((percent_of_live(&job, 10)..=allowance).contains(&report.peak_spilled_bytes));
        assert_eq!(run(102).peak_spilled_bytes, 0);
    }
}

#[test]
fn the_chunked_pool_holds_at_most_five_percent_over_live() {
    for job in jobs() {
        let report = Replay::new()
            .pool(PoolKind::Chunked)
            .verify(true)
            .run(&job)
            .unwrap();
        assert!(
            report.peak_held_bytes <= percent_of_live(&job, 105),
            "{report:#?}"
        );
        assert!(
            report.device_allocations * 50 <= report.requests,
            "{report:#?}"
        );
        assert!(report.barriers <= 100, "{report:#?}");
        assert!(report.driver_ms <= 150.0, "{report:#?}");
    }
}

#[test]
fn the_chunked_pool_finishes_under_every_limit_from_two_percent_over_live() {
    for job in jobs() {
        for percent in 102..=110 {
            let replay = Replay::new().pool(PoolKind::Chunked).verify(percent == 102);
            replay
                .limit(percent_of_live(&job, percent))
                .run(&job)
                .unwrap();
        }
    }
}

#[test]
fn without_relocation_the_chunked_pool_holds_at_most_thirteen_percent_over_live() {
    for job in jobs() {
        let replay = Replay::new().pool(PoolKind::Chunked).relocation(false);
        let report = replay.verify(true).run(&job).unwrap();
        assert!(
            report.peak_held_bytes <= percent_of_live(&job, 113),
            "{report:#?}"
        );
        assert_eq!((report.barriers, report.copied_bytes), (0, 0));
    }
}

#[test]
fn a_job_that_repeats_creates_and_maps_nothing_in_its_second_half() {
    let csv = read_to_string(GzDecoder::new(File::open(from_root(BUNDLED)).unwrap())).unwrap();
    let rows = Vec::from_iter(csv.lines());
    let driver_calls = |rows: &[&str]| {
        let trace = Trace::from_reader(BUNDLED, rows.join("\n").as_bytes()).unwrap();
        let report = Replay::new().run(&trace).unwrap();
        (report.device_allocations, report.maps)
    };
    assert_eq!(driver_calls(&rows), driver_calls(&rows[..rows.len() / 2]));
}

#[test]
fn every_case_meets_its_limit_and_its_most_held() {
    check_cases("traces/cases", PoolKind::ALL);
}

#[test]
fn so_does_every_hard_case_on_the_paged_pool() {
    check_cases("traces/hard-cases", &[PoolKind::Paged]);
}

#[test]
fn the_advice_after_a_failure_lets_the_whole_trace_finish() {
    let job = Trace::open(from_root(BUNDLED)).unwrap();
    // It fails while the weights are still loading.
    let replay = Replay::new().limit(256 * MIB);
    let message = replay.run(&job).unwrap_err().to_string();
    let (_, advice) = message.split_once("set spill to ").expect(&message);
    let mib: u64 = advice.strip_suffix("MiB.").unwrap().parse().unwrap();
    replay.spill(mib * MIB).run(&job).unwrap();
}

fn check_cases(folder: &str, pools: &[PoolKind]) {
    let cases = from_root(folder);
    let expected = fs::read_to_string(cases.join("expected.csv")).unwrap();
    let rows = Vec::from_iter(expected.lines().skip(1));
    assert!(!rows.is_empty());
    let mut misses = Vec::new();
    for (row, &pool) in rows
        .iter()
        .flat_map(|row| pools.iter().map(move |pool| (row, pool)))
    {
        let [file, limit_mib, most_held_mib, what] = Vec::from_iter(row.splitn(4, ','))[..] else {
            panic!("expected four cells: {row}");
        };
        let bytes = |mib: &str| mib.parse::<u64>().unwrap() * MIB;
        let mut replay = Replay::new().pool(pool).verify(true);
        if !limit_mib.is_empty() {
            replay = replay.limit(bytes(limit_mib));
        }
        match replay.run(&Trace::open(cases.join(file)).unwrap()) {
            Ok(report) if report.peak_held_bytes <= bytes(most_held_mib) => {}
            Ok(report) => {
                let held = report.peak_held_bytes / MIB;
                misses.push(format!(
                    "{pool}: {file} holds {held} MiB, over {most_held_mib}: {what}"
                ));
            }
            Err(error) => misses.push(format!("{pool}: {error}: {what}")),
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
