//! The pickle reader: what Python writes, what it must not run, and its limits.

use std::fs;
use std::io::{self, Read};

use serde_json::json;
use snugmem_trace::Trace;

use crate::job::{Job, pickle};
use crate::{MIB, assert_says, from_root, json, promises, read, refusal};

/// A pickle of `value`, with `program` in place of the string `"here"`.
fn splice(value: &serde_json::Value, program: &[u8]) -> Vec<u8> {
    let (whole, hole) = (pickle(value), b"X\x04\0\0\0here");
    let at = whole.windows(hole.len()).position(|it| it == hole).unwrap();
    [&whole[..at], program, &whole[at + hole.len()..]].concat()
}

/// A snapshot with one block of 7 bytes, and with `program` as the value of a key that is not read.
fn with_extra(program: &[u8]) -> Vec<u8> {
    let mut job = Job::holding(MIB);
    job.allocate(7, "");
    let mut snapshot = job.snapshot();
    snapshot["extra"] = "here".into();
    splice(&snapshot, program)
}

#[test]
fn all_plain_data_is_passed_over() {
    let long_text = [&b"X\0\0\x01\0"[..], &[b'x'; 1 << 16]].concat();
    let huge_number = [&b"\x8b\x20\0\0\0"[..], &[0x55; 32]].concat();
    for program in [
        &b"J\xff\xff\xff\xff"[..],
        b"\x8a\0",
        b"G\x3f\xf0\0\0\0\0\0\0",
        b"C\x02ab",
        b"\x96\x01\0\0\0\0\0\0\0a",
        b"\x8c\x03\xed\xa0\x80",
        b"(NNNNt",
        b")N\x88\x87",
        b"\x8f(K\x01\x90",
        b"(K\x01\x91",
        // A list that holds itself.
        b"]q\0h\0a",
        &long_text,
        &huge_number,
    ] {
        assert_eq!(read(&with_extra(program)).peak_live_bytes(), 7);
    }
}

#[test]
fn code_is_named_and_never_run() {
    for program in [
        &b"cos\nsystem\n\x8c\x04true\x85R"[..],
        b"\x8c\x02os\x8c\x06system\x93\x8c\x04true\x85R",
        b"(\x8c\x04trueios\nsystem\n",
    ] {
        assert_says(refusal(&with_extra(program)), "Python code \"os.system\"");
    }
    assert_says(refusal(&with_extra(b"\x82\x01")), "opcode 0x82");
}

#[test]
fn a_pickle_that_is_cut_anywhere_is_refused_as_cut_off() {
    let whole = fs::read(from_root("traces/snapshots/oom.pickle")).unwrap();
    for len in 1..whole.len() {
        assert_says(refusal(&whole[..len]), "cut off");
    }
    // A download may make the file at its full size first.
    assert_says(refusal(&[&whole[..700], &[0; 700]].concat()), "cut off");
    assert_says(refusal(&whole.repeat(2)), "more data follows its end");
    let padded = [&whole[..], &[0; 100_000]].concat();
    assert!(snugmem_trace::Trace::from_reader("padded", &padded[..]).is_ok());
}

#[test]
fn no_change_to_one_byte_breaks_a_promise() {
    let whole = fs::read(from_root("traces/snapshots/oom.pickle")).unwrap();
    for at in 0..whole.len() {
        for flip in [0x01, 0x80] {
            let mut changed = whole.clone();
            changed[at] ^= flip;
            promises::check(&changed, 4 << 30);
        }
    }
}

#[test]
fn a_damaged_program_is_named() {
    for (program, cause) in [
        (&b"\x80\x04."[..], "an object that it has not made"),
        (b"\x80\x04h\x05.", "an object that it has not made"),
        (b"\x80\x04]((Ne.", "an object that it has not made"),
        (b"\x80\x04Nr\xff\xff\xff\xff.", "memo is out of order"),
        (b"\x80\x04N\x94\x94.", "memo is out of order"),
        (b"\x80\x04}(Nu.", "a key has no value"),
        (b"\x80\x04NNa.", "what cannot hold them"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xff.", "cut off"),
        (b"\x80\x09.", "protocol 9"),
    ] {
        assert_says(refusal(program), cause);
    }
}

#[test]
fn nesting_has_a_limit() {
    let lists = |depth: usize| with_extra(&[b"]".repeat(depth), b"a".repeat(depth - 1)].concat());
    read(&lists(63));
    assert_says(refusal(&lists(64)), "limit of 64 levels");
    assert_says(refusal(&lists(100_000)), "limit of 64 levels");
    let endless = Trace::from_reader("job", b"\x80\x04".chain(io::repeat(b'(')));
    assert_says(endless.unwrap_err(), "limit of 64 levels");
}

#[test]
fn the_count_of_events_has_a_limit() {
    // `hh` refers to object 104 of the memo.
    let start = [&b"\x80\x04"[..], &b"}\x94".repeat(105), b"]("].concat();
    let endless = Trace::from_reader("job", start.chain(io::repeat(b'h')));
    assert_says(endless.unwrap_err(), "limit of 50,000,000 events");
}

/// Copied at each use, these would be 2^60 lists, and ten billion frames.
#[test]
fn what_is_shared_stays_shared() {
    let mut doubling = b"]q\0".to_vec();
    (0..60).for_each(|level| doubling.extend([b'h', level, 0x86, b'q', level + 1]));
    assert_eq!(read(&with_extra(&doubling)).peak_live_bytes(), 7);

    let body = |value| pickle(&value)[2..].split_last().unwrap().1.to_vec();
    let repeated = |first: &[u8], memo: u8| {
        [
            b"](",
            first,
            &[b'q', memo],
            &[b'h', memo].repeat(99_999),
            b"e",
        ]
        .concat()
    };
    let frames = repeated(
        &body(json!({"filename": "deep.py", "line": 3, "name": "f"})),
        0,
    );
    let event = json!({"action": "alloc", "addr": 512, "size": 512, "frames": "here"});
    let event = splice(&event, &frames);
    let history = repeated(&event[2..event.len() - 1], 1);
    let snapshot = splice(
        &json!({"segments": [], "device_traces": ["here"]}),
        &history,
    );
    let found = json(&read(&snapshot));
    assert_eq!(found["events"], 100_000);
    assert_eq!(found["sources"][0]["file"], "deep.py");
}
