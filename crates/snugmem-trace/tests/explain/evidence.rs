//! What real PyTorch and RMM wrote, and the small files whose right verdicts are known.

use std::fs;

use serde_json::{Value, json};
use snugmem_trace::{Reader, Replay, Trace};

use crate::{GIB, MIB, assert_says, explain, from_root, json, read, refusal, skip};

fn open(name: &str) -> Trace {
    Trace::open(from_root("traces/evidence").join(name)).unwrap()
}

fn found(name: &str) -> Value {
    json(&open(name))
}

fn text(name: &str) -> String {
    fs::read_to_string(from_root("traces/evidence").join(name)).unwrap()
}

#[test]
fn every_known_verdict_holds() {
    let folder = from_root("traces/verdicts");
    let expected = fs::read_to_string(folder.join("expected.csv")).unwrap();
    assert!(expected.lines().count() > 20);
    for row in expected.lines().skip(1) {
        let [file, key, least, most, ..] = Vec::from_iter(row.split(','))[..] else {
            panic!("{row}");
        };
        let found = json(&Reader::new().failed_gpu().open(folder.join(file)).unwrap());
        let at = |key: &str| {
            found
                .pointer(&format!("/{}", key.replace('.', "/")))
                .expect(row)
        };
        let value = match key.strip_suffix(".#") {
            Some(list) => at(list).as_array().unwrap().len().into(),
            None => at(key).clone(),
        };
        let holds = match value.as_u64() {
            Some(number) => (least.parse().unwrap()..=most.parse().unwrap()).contains(&number),
            None => value == least,
        };
        assert!(holds, "{value} for {row}");
    }
}

#[test]
fn the_model_of_pytorch_needs_what_pytorch_did_on_a_gpu() {
    let check = |path: &str, key: &str, ratio: f64| {
        let found = json(&Trace::open(from_root(path)).unwrap());
        let ours = found[key].as_f64().unwrap() / found["peak_live_bytes"].as_f64().unwrap();
        assert!(
            (ours / ratio - 1.0).abs() <= 0.02,
            "{path}: {key} is {ours:.3}, not {ratio}"
        );
    };
    let keys = [
        "pytorch_smallest_device_bytes",
        "expandable_smallest_device_bytes",
    ];
    check("traces/gpt2-train-fixed.csv.gz", keys[0], 1.121);
    let Ok(peers) = fs::read_to_string(from_root("../shared/traces/peers.csv")) else {
        return skip("all but the bundled trace: there is no ../shared/traces");
    };
    for cells in peers.lines().map(|row| Vec::from_iter(row.split(','))) {
        let which = ["pytorch-default", "pytorch-expandable"]
            .iter()
            .position(|&it| it == cells[2]);
        if let Some(which) = which {
            let path = format!("../shared/traces/{}.csv.gz", cells[0]);
            check(&path, keys[which], cells[5].parse().unwrap());
        }
    }
}

#[test]
fn real_leaks_are_found_at_their_lines_and_a_healthy_job_has_none() {
    for (file, line, least, most) in [
        ("leak-in-training", 52, 96, 96),
        ("leak-in-validation", 61, 192, 200),
        ("leak-of-outputs", 68, 96, 104),
        ("leak-after-errors", 76, 384, 384),
    ] {
        let found = found(&format!("{file}.pickle.gz"));
        let leak = &found["growth"][0];
        assert_eq!(leak["line"], line, "{file}");
        let mib = leak["bytes"].as_u64().unwrap() / MIB;
        assert!((least..=most).contains(&mib), "{file}: {mib}");
        if file != "leak-after-errors" {
            assert_says(
                &found["next_step"],
                &format!("Fix the leak at /home/user/record.py:{line}"),
            );
        }
    }
    for file in ["healthy", "fragmentation", "survived", "rescued-by-spill"] {
        assert_eq!(
            found(&format!("{file}.pickle.gz"))["growth"],
            json!([]),
            "{file}"
        );
    }
    assert_says(
        &found("healthy.pickle.gz")["verdict"],
        "snugmem would not help",
    );
}

#[test]
fn real_failures_get_their_causes_and_their_next_steps() {
    for (file, cause, step) in [
        (
            "fragmentation.pickle.gz",
            "fragmentation",
            "python -m snugmem run train.py",
        ),
        (
            "fragmentation.txt",
            "fragmentation",
            "expandable_segments:True",
        ),
        (
            "leak-after-errors.pickle.gz",
            "too_much_live",
            "shrink the request at",
        ),
        ("neighbour.txt", "other_processes", "process 2315"),
        ("capped.txt", "too_much_live", "raise the cap"),
        ("snugmem.txt", "too_much_live", "raise or drop --limit"),
    ] {
        let found = found(file);
        let last = found["out_of_memory"].as_array().unwrap().last().unwrap();
        assert_eq!(
            [&last["cause"], &last["survived"]],
            [&json!(cause), &json!(false)],
            "{file}"
        );
        assert!(
            found["verdict"]
                .as_str()
                .unwrap()
                .starts_with("This job ran out of memory")
        );
        assert_says(&found["next_step"], step);
    }
    // The text and the snapshot are of the same error.
    let [snapshot, text] = ["fragmentation.pickle.gz", "fragmentation.txt"].map(found);
    for key in ["requested_bytes", "live_bytes", "recorded_held_bytes"] {
        assert_eq!(
            snapshot["out_of_memory"][0][key],
            text["out_of_memory"][0][key]
        );
    }
    assert_eq!(snapshot["sources_at_failure"][0]["bytes"], 51 * GIB);
}

#[test]
fn an_error_that_was_survived_is_not_the_verdict() {
    let found = found("survived.pickle.gz");
    assert_eq!(found["out_of_memory"][0]["survived"], true);
    assert!(
        found["verdict"]
            .as_str()
            .unwrap()
            .starts_with("snugmem would")
    );
    assert_says(&found["verdict"], "survived 1 out-of-memory error");
}

#[test]
fn a_snapshot_from_under_snugmem_is_known_for_one() {
    let explanation = explain(&open("rescued-by-spill.pickle.gz")).to_string();
    assert_says(&explanation, "This job ran under snugmem");
    assert!(!explanation.contains("not help") && !explanation.contains("PyTorch held"));
    assert_eq!(found("healthy.pickle.gz")["allocator"], "pytorch");
}

#[test]
fn the_frames_of_cpp_name_what_has_no_python() {
    let sources = found("healthy.pickle.gz")["sources"].take();
    let sources = sources.as_array().unwrap();
    let bytes = |kind: &str| {
        sources
            .iter()
            .find(|it| it["kind"] == kind)
            .map(|it| &it["bytes"])
    };
    assert_eq!(bytes("workspace").unwrap(), 32 * MIB);
    assert_eq!(bytes("gradient").unwrap(), 4 * MIB + 4096);
    assert!(bytes("backward_temporary").is_some());
    assert!(sources.iter().all(|it| it["block_bytes"].is_null()));
}

#[test]
fn a_summary_gives_its_totals_and_asks_for_a_snapshot() {
    let table = text("neighbour-summary.txt");
    // Older versions write MB for MiB, and `print` of a list leaves the line ends escaped.
    for form in [
        table.clone(),
        table.replace("MiB", "MB"),
        table.replace('\n', "\\n"),
    ] {
        let found = json(&read(form.as_bytes()));
        let totals = json!({
            "live_bytes": 0, "peak_live_bytes": 6 * GIB, "held_bytes": 6 * GIB,
            "peak_held_bytes": 6 * GIB, "in_pieces_bytes": 0, "errors": 1,
        });
        assert_eq!(
            [&found["summary"], &found["saving_bytes"]],
            [&totals, &json!(0)]
        );
        assert_says(&found["next_step"], "_record_memory_history()");
    }
    let both = table + &text("neighbour.txt");
    assert_says(explain(&read(both.as_bytes())).verdict(), "Other processes");
}

#[test]
fn a_profiler_trace_has_the_peak_that_pytorch_counted_and_replays() {
    let trace = open("profile.json.gz");
    assert_eq!(
        (trace.peak_live_bytes(), trace.gpu()),
        (156_268_032, Some(0))
    );
    Replay::new().verify(true).run(&trace).unwrap();
    let found = json(&trace);
    assert_eq!(found["out_of_memory"][0]["cause"], "too_much_live");
    assert_eq!(found["out_of_memory"][0]["live_bytes"], 68_157_440);
    assert_eq!(found["growth"], json!([]));
    assert_says(&found["sources"], "gradient");
    assert!(!found["notes"].to_string().contains("disagrees"));
}

#[test]
fn a_profile_that_starts_late_has_its_earlier_blocks_and_a_damaged_one_is_named() {
    let event = |ts: u64, address: u64, bytes: i64, live: u64| {
        json!({"name": "[memory]", "ph": "i", "ts": ts, "args": {
            "Device Type": 1, "Device Id": 3, "Addr": address, "Bytes": bytes,
            "Total Allocated": live, "Total Reserved": 4096,
        }})
    };
    let other = json!({"name": "kernel", "args": {"Bytes": "many"}});
    let events = json!([event(2, 9, -200, 1300), other, event(1, 7, 500, 1500)]);
    let file = json!({"traceEvents": events}).to_string();
    let trace = read(file.as_bytes());
    assert_eq!((trace.peak_live_bytes(), trace.gpu()), (1500, Some(3)));
    for (file, cause) in [
        (&file[..file.len() - 9], "cut off"),
        (&file.replace("\"ts\":1", "\"ts\":?"), "damaged: line 1"),
        (&file.replace("Addr", "Other"), "no number for `Addr`"),
        (
            &file.replace("Type\":1", "Type\":1.0"),
            "`Device Type` in plain digits",
        ),
        (&file.replace(":500", ":\"500\""), "`Bytes` in plain digits"),
        (&format!("```json\n{file}\n```\n"), "Markdown fence"),
        (&file.replace("Id\":3", "Id\":1024"), "limit of 1,024 GPUs"),
        (&file.replace("Type\":1", "Type\":0"), "profile_memory=True"),
    ] {
        assert_says(refusal(file.as_bytes()), cause);
    }
}

#[test]
fn the_log_of_rmm_replays_and_claims_nothing_that_it_cannot_know() {
    let log = text("rmm-log.csv");
    let trace = read(log.as_bytes());
    assert_eq!(
        (trace.peak_live_bytes(), trace.streams().len()),
        (190 * MIB + 1024, 2)
    );
    assert_eq!(
        (trace.gpu(), trace.recorded_peak_held_bytes()),
        (None, None)
    );
    Replay::new().verify(true).run(&trace).unwrap();
    let found = json(&trace);
    assert_eq!(found["out_of_memory"][0]["cause"], "unknown");
    assert!(!explain(&trace).to_string().contains("PyTorch"));
    assert_says(&found["next_step"], "snugmem run --swap 1GiB -- PROGRAM");

    let saved = log.replace(',', ";").replace('\n', "\r\n").to_uppercase();
    assert_eq!(read(saved.as_bytes()).events(), trace.events());
    let spoilt_thread = log.replacen("\n", "\n#REF!", 1);
    assert_eq!(read(spoilt_thread.as_bytes()).events(), trace.events());
    for (file, cause) in [
        (&log[..log.len() - 9], "cut off"),
        (&log.replacen("free", "drop", 1), "unknown action \"drop\""),
        (&log.replacen("0x", "0y", 1), "line 2: bad address"),
    ] {
        assert_says(refusal(file.as_bytes()), cause);
    }
}

#[test]
fn a_viewer_page_that_is_cut_off_or_empty_is_named() {
    let page = fs::read(from_root("traces/verdicts/viewer-page.html")).unwrap();
    assert_says(refusal(&page[..page.len() / 2]), "cut off");
    assert_says(
        refusal(b"<html><script>const local_files = []"),
        "no snapshot in it",
    );
}
