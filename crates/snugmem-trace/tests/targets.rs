//! The memory and the driver time that the pools promise, on the simulated device.

use std::fs::{self, File};
use std::io::read_to_string;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use snugmem_trace::{Replay, Trace};

const MIB: u64 = 1 << 20;
const BUNDLED: &str = "traces/gpt2-train-fixed.csv.gz";

fn from_root(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The targets that a real job misses.
fn misses(path: &Path) -> Vec<String> {
    let trace = Trace::open(path).unwrap();
    let most_held = trace.peak_live_bytes() * 102 / 100;
    let replay = Replay::new().verify(true);
    let report = replay.run(&trace).unwrap();
    let (name, mut misses) = (trace.name(), Vec::new());
    if report.peak_held_bytes > most_held {
        let ratio = report.peak_held_bytes as f64 / report.peak_live_bytes as f64;
        misses.push(format!("{name} holds {ratio:.4} times its live peak"));
    }
    if report.driver_ms > 100.0 {
        misses.push(format!("{name} costs {} modelled ms", report.driver_ms));
    }
    if let Err(error) = replay.limit(most_held).run(&trace) {
        misses.push(error.to_string());
    }
    misses
}

#[test]
fn the_bundled_trace_holds_at_most_two_percent_over_live() {
    assert_eq!(misses(&from_root(BUNDLED)), [""; 0]);
}

#[test]
fn every_real_job_holds_at_most_two_percent_over_live() {
    let Ok(entries) = fs::read_dir(from_root("../shared/traces")) else {
        eprintln!("skipped: there is no ../shared/traces beside the repository");
        return;
    };
    let paths = entries.map(|entry| entry.unwrap().path());
    let jobs = Vec::from_iter(paths.filter(|path| path.extension() == Some("gz".as_ref())));
    assert!(!jobs.is_empty());
    let misses = Vec::from_iter(jobs.iter().flat_map(|job| misses(job)));
    assert!(misses.is_empty(), "{misses:#?}");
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
    let cases = from_root("traces/cases");
    let expected = fs::read_to_string(cases.join("expected.csv")).unwrap();
    let rows = Vec::from_iter(expected.lines().skip(1));
    assert!(!rows.is_empty());
    let mut misses = Vec::new();
    for row in rows {
        let [file, limit_mib, most_held_mib, what] = Vec::from_iter(row.splitn(4, ','))[..] else {
            panic!("expected four cells: {row}");
        };
        let bytes = |mib: &str| mib.parse::<u64>().unwrap() * MIB;
        let mut replay = Replay::new().verify(true);
        if !limit_mib.is_empty() {
            replay = replay.limit(bytes(limit_mib));
        }
        match replay.run(&Trace::open(cases.join(file)).unwrap()) {
            Ok(report) if report.peak_held_bytes <= bytes(most_held_mib) => {}
            Ok(report) => {
                let held = report.peak_held_bytes / MIB;
                misses.push(format!(
                    "{file} holds {held} MiB, over {most_held_mib}: {what}"
                ));
            }
            Err(error) => misses.push(format!("{error}: {what}")),
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
