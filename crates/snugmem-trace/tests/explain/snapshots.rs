//! The snapshot reader: old and new layouts, late starts, several GPUs, and damage.

use serde_json::{Value, json};
use snugmem_trace::{Reader, Replay, Trace};

use crate::job::{Job, frames, pickle};
use crate::{MIB, assert_says, explain, json, read, refusal};

fn peaks(trace: &Trace) -> (u64, u64) {
    (
        trace.peak_live_bytes(),
        trace.recorded_peak_held_bytes().unwrap(),
    )
}

/// Its live peak is 1,110 bytes, and 110 are live at the end.
fn small_job() -> Job {
    let mut job = Job::holding(2 * MIB);
    job.allocate(10, "a.py:1");
    let large = job.allocate(1000, "a.py:2");
    job.allocate(100, "a.py:3");
    job.free(large);
    job
}

#[test]
fn a_history_is_rewound_to_its_start_wherever_that_is() {
    let mut job = small_job();
    while job.events.len() > 1 {
        job.events.remove(0);
        assert_eq!(peaks(&job.trace()), (1110, 2 * MIB));
        assert_says(explain(&job.trace()), "The history starts late");
    }
    job.events.clear();
    assert_eq!(peaks(&job.trace()), (110, 2 * MIB));
}

#[test]
fn a_block_is_live_until_its_free_completes() {
    let mut job = Job::holding(MIB);
    let first = job.allocate(1000, "");
    job.request_free(first);
    job.allocate(10, "");
    assert_eq!(job.trace().peak_live_bytes(), 1010);
    assert_says(
        explain(&job.trace()).verdict(),
        "1000 B of the peak had been freed",
    );
    job.events.clear();
    let documented = job.snapshot().to_string().replace("pending", "awaiting");
    let trace = read(&pickle(&documented.parse().unwrap()));
    assert_eq!(trace.peak_live_bytes(), 1010);
}

#[test]
fn held_follows_both_kinds_of_segment() {
    let mut job = Job::holding(10);
    for (action, bytes) in [
        ("segment_map", 300),
        ("segment_alloc", 4000),
        ("segment_unmap", 300),
        ("segment_free", 4000),
    ] {
        job.record(action, json!({"addr": 0, "size": bytes}));
    }
    assert_eq!(peaks(&job.trace()), (0, 4310));
    job.events.drain(..3);
    assert_eq!(peaks(&job.trace()), (0, 4310));
}

#[test]
fn the_oldest_layout_is_a_list_of_segments_with_no_addresses_for_blocks() {
    let history = json!([{"addr": 0, "real_size": 700, "frames": frames("old.py:4")}]);
    let segment = json!({"device": 0, "address": 4096, "total_size": 4096, "blocks": [
        {"size": 1024, "state": "active_allocated", "history": history},
        {"size": 2560, "state": "inactive", "history": history},
        {"size": 512, "state": "active_allocated"},
    ]});
    let trace = read(&pickle(&json!([segment])));
    assert_eq!(peaks(&trace), (1212, 4096));
    assert_eq!(json(&trace)["sources"][0]["file"], "old.py");

    let event = json!({"action": "alloc", "addr": 4096 + 1024 + 2560, "size": 512});
    let trace = read(&pickle(
        &json!({"segments": [segment], "device_traces": [[event]]}),
    ));
    assert_eq!((trace.requests(), trace.peak_live_bytes()), (2, 1212));
}

#[test]
fn what_later_versions_add_is_passed_over() {
    let mut job = small_job();
    job.record("annotate", json!({"size": "large", "frames": 7}));
    job.events[1]["pool_id"] = json!([0, 0]);
    job.events[2]["frames"] = Value::Null;
    job.events[3]["frames"][0] = json!({"filename": "a.py", "line": null, "fx_node": {}});
    let mut snapshot = job.snapshot();
    snapshot["host_segments"] = json!([{"total_size": 1.5}]);
    assert_eq!(peaks(&read(&pickle(&snapshot))), (1110, 2 * MIB));
}

#[test]
fn a_history_with_skipped_actions_is_read_as_far_as_it_can_be() {
    for (skipped, live, disagrees) in [
        ("free_requested", 1110, false),
        ("free_completed", 1110, false),
        ("segment_alloc", 1110, false),
        ("alloc", 1110, false),
        ("free", 1610, true),
    ] {
        let mut job = small_job();
        job.scratch(500, "");
        job.events
            .retain(|it| !it["action"].as_str().unwrap().starts_with(skipped));
        let found = json(&job.trace());
        // With no allocations, every block seems to be there from the start.
        let live = if skipped == "alloc" { live + 500 } else { live };
        assert_eq!(found["peak_live_bytes"], live, "{skipped}");
        assert_eq!(found["notes"].to_string().contains("disagrees"), disagrees);
    }
}

#[test]
fn a_gpu_that_ran_out_of_memory_can_come_first() {
    let (mut busy, mut failed) = (Job::holding(MIB), Job::holding(MIB));
    (0..9).for_each(|_| busy.scratch(1, ""));
    failed.run_out(MIB, 0, "");
    let file = pickle(&json!({"segments": [], "device_traces": [busy.events, failed.events]}));
    let chosen = |reader: Reader| reader.read("job", &file[..]).unwrap().gpu();
    assert_eq!(
        [chosen(Reader::new()), chosen(Reader::new().failed_gpu())],
        [Some(0), Some(1)]
    );
}

#[test]
fn the_busiest_gpu_is_taken_unless_another_is_chosen() {
    let (busy, mut quiet) = (small_job(), Job::holding(64 * MIB));
    quiet.allocate(5, "");
    quiet.run_out(64 * MIB, 0, "");
    let segments = [quiet.segment(1), busy.segment(3)];
    let histories = json!([[], quiet.events, [], busy.events]);
    let file = pickle(&json!({"segments": segments, "device_traces": histories}));

    let trace = read(&file);
    assert_eq!((trace.gpu(), peaks(&trace)), (Some(3), (1110, 2 * MIB)));
    assert_eq!(Vec::from_iter(trace.gpus()), [1, 3]);
    assert_says(explain(&trace), "GPU 3 alone, the busiest. --gpu N");
    assert_says(explain(&trace).verdict(), "GPU 1 ran out of memory");

    let choose = |gpu| Reader::new().gpu(gpu).read("job", &file[..]);
    assert_eq!(peaks(&choose(1).unwrap()), (5, 64 * MIB));
    assert_says(explain(&choose(1).unwrap()), "GPU 1 alone. --gpu N");
    assert_says(
        choose(0).unwrap_err(),
        "nothing on GPU 0, only on GPU 1, GPU 3",
    );
    assert_eq!(read(&pickle(&json!(segments))).gpu(), Some(1));
}

#[test]
fn a_snapshot_of_nothing_says_so() {
    for snapshot in [json!([]), json!({"segments": [], "device_traces": [[]]})] {
        let explanation = explain(&read(&pickle(&snapshot)));
        assert_says(explanation.verdict(), "nothing to explain");
        assert!(!explanation.to_string().contains("NaN"));
    }
}

#[test]
fn damage_is_named() {
    let wide = Value::from_iter((0..300).map(|key| (key.to_string(), key)));
    for (place, value, cause) in [
        ("", json!({"weights": [0.5]}), "a pickle of something else"),
        ("", json!([1, 2]), "a pickle of something else"),
        (
            "/segments",
            json!(3),
            "`segments` of the snapshot is not a list",
        ),
        ("/segments/0", json!({}), "a segment has no `total_size`"),
        (
            "/segments/0/device",
            json!(1 << 20),
            "the limit of 1,024 GPUs",
        ),
        ("/segments/0/blocks/0", json!("x"), "a block is not a dict"),
        ("/device_traces/0", json!({}), "not a list for each GPU"),
        (
            "/device_traces/0/1/size",
            json!(-5),
            "`size` of an event is not a whole",
        ),
        (
            "/device_traces/0/1/frames/0",
            json!(1),
            "a frame is not a dict",
        ),
        ("/device_traces/0/1", wide, "limit of 256 keys"),
    ] {
        let mut snapshot = small_job().snapshot();
        *snapshot.pointer_mut(place).unwrap() = value;
        assert_says(refusal(&pickle(&snapshot)), cause);
    }
}

#[test]
fn a_replay_that_fails_names_the_event() {
    let mut job = Job::holding(64 * MIB);
    job.allocate(64 * MIB, "");
    let failure = |job: &Job| Replay::new().limit(MIB).run(&job.trace()).unwrap_err();
    assert_says(failure(&job), "job, event 2: out of memory");
    job.events.clear();
    assert_says(failure(&job), "job, before the first event: out of memory");
}
