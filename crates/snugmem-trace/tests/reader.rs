//! The trace reader: what it accepts, and what it says about the rest.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use snugmem_trace::{Op, Trace};

const CLEAN: &str =
    "op,id,bytes,stream\na,7,100,5\nb,,,9\nu,7,,9\nf,7,,\ns,,,9\na,7,60,9\na,8,50,5\n";

fn ops(file: impl AsRef<[u8]>) -> Vec<Op> {
    let trace = Trace::from_reader("t.csv", file.as_ref()).unwrap();
    trace.events().iter().map(|event| event.op).collect()
}

fn refusal(file: impl AsRef<[u8]>) -> String {
    let error = Trace::from_reader("t.csv", file.as_ref()).unwrap_err();
    error.to_string()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn renumbers_ids_and_streams() {
    let allocate = |block, bytes, stream| Op::Allocate {
        block,
        bytes,
        stream,
    };
    let expected = [
        allocate(0, 100, 0),
        Op::Busy { stream: 1 },
        Op::Use {
            block: 0,
            stream: 1,
        },
        Op::Free { block: 0 },
        Op::Idle { stream: 1 },
        allocate(1, 60, 1),
        allocate(2, 50, 0),
    ];
    assert_eq!(ops(CLEAN), expected);
    let trace = Trace::from_reader("t.csv", CLEAN.as_bytes()).unwrap();
    assert_eq!(trace.streams(), [5, 9]);
    assert_eq!((trace.requests(), trace.peak_live_bytes()), (3, 110));
}

#[test]
fn every_number_may_be_any_u64() {
    let max = u64::MAX;
    let csv = format!("op,id,bytes,stream\na,{max},{max},{max}\na,0,{max},0\nf,{max},,\n");
    let trace = Trace::from_reader("t.csv", csv.as_bytes()).unwrap();
    assert_eq!(trace.streams(), [max, 0]);
    assert_eq!(trace.peak_live_bytes(), max);
}

#[test]
fn the_form_of_a_file_does_not_change_its_events() {
    let quote = |line: &str| format!("\"{}\"\n", line.replace(',', "\", \""));
    let (first, second) = CLEAN.split_at(25);
    let forms: [Vec<u8>; 9] = [
        gzip(CLEAN),
        [gzip(first), gzip(second)].concat(),
        CLEAN.replace('\n', "\r\n").into(),
        format!("\u{feff}{CLEAN}").into(),
        CLEAN.replace(',', " , ").into(),
        CLEAN.lines().map(quote).collect::<String>().into(),
        CLEAN.replace('\n', "\n\n# a \"comment, with\n").into(),
        [b"# caf\xe9\n", CLEAN.trim_end().as_bytes()].concat(),
        CLEAN.replace("f,7,,", "f,7").into(),
    ];
    for form in forms {
        assert_eq!(ops(&form), ops(CLEAN), "{}", form.escape_ascii());
    }
}

#[test]
fn a_bad_row_is_named_with_its_true_line() {
    for (row, cause) in [
        ("x,1,1,0", "unknown op \"x\""),
        ("\x1b[2J,1,1,0", "unknown op \"\\u{1b}[2J\""),
        ("f,2,,", "unknown id 2"),
        ("u,2,,1", "unknown id 2"),
        ("a,1,8,0", "duplicate id 1: it was allocated on line 4"),
        ("a,2,-8,0", "bad number \"-8\" in the `bytes` cell"),
        ("a,2,1.024,0", "bad number \"1.024\" in the `bytes` cell"),
        ("a,2,8,main", "bad number \"main\" in the `stream` cell"),
        ("a,2,1.07E+09,0", "a spreadsheet may have rounded it"),
        ("a,18446744073709551616,8,0", "too large for 64 bits"),
        ("a,2,\"1,024\",0", "the row has 5 cells"),
        ("a,2,,0", "the `bytes` cell is missing"),
        ("a,2,8", "the `stream` cell is missing"),
        ("b,1,,", "the `stream` cell is missing"),
        (",2,8,0", "the `op` cell is missing"),
    ] {
        let message = refusal(format!(
            "# note\nop,id,bytes,stream\n\na,1,8,0\r\n# note\n{row}\n"
        ));
        assert!(message.starts_with("t.csv, line 6: "), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_that_is_no_trace_is_named_for_what_it_is() {
    let utf16 = "\u{feff}op".encode_utf16().flat_map(u16::to_le_bytes);
    let files: [(Vec<u8>, &str); 9] = [
        (vec![], "t.csv: the file is empty"),
        ("# note\n\n".into(), "t.csv: the file is empty"),
        ("a,1,8,0\n".into(), "line 1: expected the header"),
        (
            "op,bytes,id,stream\n".into(),
            "found \"op,bytes,id,stream\"",
        ),
        (
            CLEAN.replace(',', ";").into(),
            "found \"op;id;bytes;stream\"",
        ),
        (CLEAN.replace('\n', "\r").into(), "bare carriage return"),
        (b"PK\x03\x04\0\x80".into(), "binary data"),
        (utf16.collect(), "UTF-16"),
        (vec![b'x'; 2 << 20], "the line is longer than"),
    ];
    for (file, cause) in files {
        let message = refusal(file);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn gzip_that_is_cut_anywhere_or_fails_its_checksum_is_refused() {
    let mut whole = gzip(CLEAN);
    for len in 2..whole.len() {
        let message = refusal(&whole[..len]);
        assert!(message.contains("truncated or damaged"), "{len}: {message}");
    }
    let checksum = whole.len() - 8;
    whole[checksum] ^= 1;
    assert!(refusal(whole).contains("truncated or damaged"));
}

#[test]
fn a_path_that_is_no_file_is_named() {
    let missing = Trace::open("no-such.csv").unwrap_err();
    assert!(missing.to_string().starts_with("no-such.csv: cannot read"));
    assert_eq!(missing.line(), None);
    let directory = Trace::open("src").unwrap_err();
    assert_eq!(
        directory.to_string(),
        "src: this is a directory, not a trace"
    );
}
