//! The command, from its arguments to its exit status.

use std::io::Write;
use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;

const BUNDLED: &str = "../../traces/gpt2-train-fixed.csv.gz";

fn snugmem(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_snugmem"));
    command.args(args);
    command
}

/// What the command printed: its output if it should succeed, else its error.
fn run(args: &[&str], status: i32) -> String {
    let output = snugmem(args).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{args:?}: {output:?}");
    let (said, silent) = match status {
        0 => (output.stdout, output.stderr),
        _ => (output.stderr, output.stdout),
    };
    assert_eq!(silent, b"");
    String::from_utf8(said).unwrap()
}

fn replay(rows: &str, options: &[&str], status: i32) -> String {
    let mut file = NamedTempFile::with_suffix("-job.csv").unwrap();
    write!(file, "op,id,bytes,stream\n{rows}").unwrap();
    let args = [&["replay", file.path().to_str().unwrap()], options].concat();
    run(&args, status)
}

fn assert_one_line_with(message: &str, text: &str) {
    assert!(message.contains(text), "{message}");
    assert_eq!(message.lines().count(), 1, "{message}");
}

#[test]
fn the_table_explains_the_bundled_trace() {
    let table = run(&["replay", BUNDLED], 0);
    for text in [
        "simulated",
        "\nlive ",
        "\nheld ",
        "\nwaste ",
        "\ndriver time ",
    ] {
        assert!(table.contains(text), "{table}");
    }
    assert!(!table.contains("pending") && !table.contains("Verified"));
}

#[test]
fn the_table_shows_pending_memory_when_there_is_some() {
    let rows = "b,,,1\na,0,1073741824,1\nf,0,,\na,1,1073741824,0\n";
    let table = replay(rows, &["--verify"], 0);
    assert!(table.contains("\npending        1.00 GiB"), "{table}");
    assert!(table.contains("Verified"), "{table}");
}

#[test]
fn json_is_one_object_with_every_figure() {
    let options = ["--json", "--verify", "--pool=paged", "--limit", "1.5 GB"];
    let json = replay("a,9,1001,7\na,3,0,7\nf,9,,\n", &options, 0);
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(report["device"], "sim");
    assert_eq!(report["pool"], "paged");
    assert_eq!(report["verified"], true);
    for (key, value) in [
        ("limit_bytes", 1_500_000_000),
        ("events", 3),
        ("requests", 2),
        ("peak_live_bytes", 1001),
        ("peak_held_bytes", 2 << 20),
        ("device_allocations", 1),
        ("maps", 1),
        ("barriers", 0),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    for key in ["peak_pending_bytes", "driver_ms", "ns_per_event"] {
        assert!(report[key].is_number(), "{key}");
    }
}

#[test]
fn a_trace_with_no_events_holds_nothing() {
    let report: Value = serde_json::from_str(&replay("", &["--json"], 0)).unwrap();
    assert_eq!(report["peak_held_bytes"], 0);
    assert_eq!(report["ns_per_event"], 0.0);
    assert!(!replay("", &[], 0).contains("NaN"));
}

#[test]
fn a_request_that_does_not_fit_exits_1_with_its_line() {
    let rows = "a,0,700000000,0\na,1,700000000,0\n";
    let message = replay(rows, &["--limit", "1g", "--json"], 1);
    assert_one_line_with(&message, "-job.csv, line 3: out of memory");
    let message = replay("a,0,18446744073709551615,0\n", &["--verify"], 1);
    assert_one_line_with(&message, "-job.csv, line 2: ");
}

#[test]
fn bad_input_exits_2_with_its_cause() {
    let message = replay("a,0,8,0\nf,1,,\n", &[], 2);
    assert_one_line_with(&message, "-job.csv, line 3: unknown id 1");
    assert_one_line_with(&run(&["replay", "no-such.csv"], 2), "no-such.csv");
    assert!(replay("", &["--limit", "16 gigs"], 2).contains("unknown unit"));
    assert!(replay("", &["--limit", "-1"], 2).contains("negative"));
    assert!(replay("", &["--device", "tpu"], 2).contains("possible values: sim"));
    assert!(run(&[], 2).contains("Usage"));
}

#[test]
fn each_device_either_replays_or_says_why_not_as_devices_does() {
    let listing = run(&["devices"], 0);
    assert!(listing.contains("\nsim     yes"), "{listing}");
    for line in listing.lines().skip(1) {
        let (device, rest) = line.split_once(' ').unwrap();
        let options = ["--device", device, "--verify"];
        let rows = "a,0,3000001,0\nu,0,,1\nf,0,,\n";
        match rest.trim().strip_prefix("no") {
            Some(why) => assert_one_line_with(&replay(rows, &options, 1), why.trim()),
            None => assert!(replay(rows, &options, 0).contains("Verified")),
        }
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let trace = "../../traces/cases/one-modest-request.csv";
    for args in [
        &["devices"][..],
        &["replay", trace],
        &["replay", trace, "--json"],
        &["explain", trace],
        &["explain", trace, "--json"],
        &["completions", "bash"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = snugmem(args).stdout(writer).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
}

#[test]
#[cfg(feature = "vulkan")]
fn the_paged_pool_on_vulkan_is_a_usage_error() {
    let error = replay("a,1,5,0\n", &["--device", "vulkan", "--pool", "paged"], 2);
    assert_one_line_with(&error, "use the chunked pool");
}

#[test]
#[cfg(all(feature = "vulkan", target_os = "linux"))]
fn a_missing_vulkan_driver_is_named() {
    let empty = NamedTempFile::with_suffix(".json").unwrap();
    let output = snugmem(&["replay", BUNDLED, "--device", "vulkan"])
        .env("VK_ICD_FILENAMES", empty.path())
        .env("VK_DRIVER_FILES", empty.path())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_one_line_with(&String::from_utf8(output.stderr).unwrap(), "no Vulkan");
}

#[test]
fn a_page_size_for_the_chunked_pool_gets_a_warning() {
    let args = [
        "replay",
        BUNDLED,
        "--pool",
        "chunked",
        "--page-size",
        "2MiB",
    ];
    let output = snugmem(&args).output().unwrap();
    assert!(output.status.success());
    assert_one_line_with(
        &String::from_utf8(output.stderr).unwrap(),
        "--page-size has no effect",
    );
}
