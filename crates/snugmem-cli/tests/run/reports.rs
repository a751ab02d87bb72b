//! The summary and the trace.

use std::fs;

use crate::{Machine, finish};

/// Each file in the working folder, with process ids left out of the names.
fn files(machine: &Machine) -> Vec<(String, String)> {
    let mut files = Vec::from_iter(fs::read_dir(machine.path("work")).unwrap().map(|entry| {
        let (name, path) = entry.map(|it| (it.file_name(), it.path())).unwrap();
        (
            name.to_str().unwrap().replace(char::is_numeric, ""),
            fs::read_to_string(path).unwrap(),
        )
    }));
    files.sort();
    files
}

#[test]
fn the_summary_counts_what_was_left_to_the_driver() {
    Machine::new().run("--summary cases graph").says(&[
        "GPU 0: peak live 65.00 MiB",
        "1.00 MiB in 1 allocation went round snugmem, as nodes of a graph",
    ]);
}

#[test]
fn the_first_process_to_use_a_gpu_has_the_plain_name_and_a_late_fork_has_nothing() {
    let machine = Machine::new();
    fs::write(machine.path("work/t.csv"), "an earlier trace").unwrap();
    let ran = machine.run("--summary --trace t.csv timeout 100 cases forks");
    ran.says(&["GPU 0: peak live 1.00 MiB", "GPU 0: peak live 2.00 MiB"]);
    let expected = [
        ("t.csv", "op,id,bytes,stream\na,0,1048576,0\n"),
        ("t.pid.csv", "op,id,bytes,stream\na,0,2097152,0\nf,0,,\n"),
    ];
    assert_eq!(
        files(&machine),
        expected.map(|(name, text)| (name.into(), text.into()))
    );
}

#[test]
fn a_program_that_dies_for_lack_of_memory_leaves_its_rows() {
    let machine = Machine::new();
    machine.run("--trace t.csv cases dies_when_refused");
    assert_eq!(files(&machine)[0].1, "op,id,bytes,stream\na,0,1048576,0\n");
}

#[test]
fn a_trace_can_be_explained() {
    let machine = Machine::new();
    machine.run("--trace t.csv.gz cases streams");
    let explained = finish(&mut machine.snugmem(&["explain", "t.csv.gz", "--json"]));
    let found: serde_json::Value = serde_json::from_str(&explained.out).unwrap();
    assert_eq!(found["peak_live_bytes"], (4 * 64 + 32 + 16) << 20);
}

#[test]
fn launches_name_their_blocks_and_keep_their_place() {
    let machine = Machine::new();
    machine
        .run("--trace t.csv --launches cases launches")
        .says(&[]);
    // On the fake driver no block changes, but a small one always counts as written.
    let rows = [
        "op,id,bytes,stream,ns,reads,writes",
        "a,0,4194304,0,,,",
        "a,1,100,0,,,",
        "k,0,,1,250000,0,1",
        "a,2,8,1,,,",
        "f,2,,,,,",
        "k,1,,0,250000,0,",
        "k,0,,0,250000,0,1",
        "k,2,,0,250000,,1",
    ];
    assert_eq!(Vec::from_iter(files(&machine)[0].1.lines()), rows);
    assert_eq!(
        finish(&mut machine.snugmem(&["replay", "t.csv", "--verify"])).status,
        Some(0)
    );
}
