//! The page as a file: its size, and the peaks in its data.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::job::Job;
use crate::{MIB, html, read};

/// A million events of about 1 GiB live, but for one event with 3 GiB and one with none.
pub fn a_million_events() -> String {
    let mut csv = format!("op,id,bytes,stream\na,0,{},0\n", 1024 * MIB);
    for pair in 0..500_000 {
        match pair {
            123_457 => write!(csv, "a,1,{},0\nf,1,,\n", 2048 * MIB),
            400_001 => write!(csv, "f,0,,\na,0,{},0\n", 1024 * MIB),
            _ => write!(csv, "a,1,{},0\nf,1,,\n", pair % 1000 + 1),
        }
        .unwrap();
    }
    csv
}

#[test]
fn a_million_events_make_a_small_page_that_keeps_their_extremes() {
    let page = html(&read(a_million_events().as_bytes()));
    assert!(page.len() < 5_000_000);
    let (_, data) = page.split_once("application/json\">").unwrap();
    let data: Value = data.split_once('<').unwrap().0.parse().unwrap();
    let width = data["timeline"]["events_per_point"].as_u64().unwrap() as usize;
    assert!(width > 1);
    assert_eq!(data["peak"]["event"], 246_916);
    assert_eq!(data["timeline"]["live"][246_916 / width], 3072 * MIB);
    assert_eq!(data["timeline"]["least_live"][800_004 / width], 0);
}

#[test]
fn the_longest_names_and_lists_still_make_a_small_page() {
    let name = "<".repeat(300);
    let frame = |file: String, line| json!({"filename": file, "line": line, "name": name});
    let mut job = Job::holding(u64::MAX / 2);
    for line in 1..=400 {
        for part in 1..=4 {
            let library = frame(format!("site-packages/{name}"), part);
            job.allocate_from(200 * MIB, json!([library, frame(name.clone(), line)]));
        }
        job.run_out(u64::MAX, 0, &format!("{name}:1"));
    }
    while job.events.len() < 32_767 {
        job.record("snapshot", json!({}));
    }
    assert!(html(&job.trace()).len() < 5_000_000);
}
