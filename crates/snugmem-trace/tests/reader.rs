//! The trace reader: what it accepts, and what it says about the rest.

use std::io::{self, Write};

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

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn launches_are_checked_and_are_no_events() {
    let header = "op,id,bytes,stream,ns,reads,writes\na,7,100,5,,,\na,8,1,5,,,\n# a step\n";
    let plain = ops("op,id,bytes,stream\na,7,100,5\na,8,1,5\n");
    for row in [
        "k,0,,9,3000,7,8",
        "k,1,,5,,,",
        "K,2,,5,\"3,000\",\" 8  7\",",
    ] {
        assert_eq!(ops(format!("{header}{row}\n")), plain, "{row}");
    }
    for (row, cause) in [
        ("k,0,,0,1,7 9,", "line 5: unknown id 9"),
        ("k,0,,0,1,,x", "in the `writes` cell"),
        ("k,0,,0,-1,,", "in the `ns` cell"),
        ("k,,,0,1,,", "the `id` cell is missing"),
    ] {
        let message = refusal(format!("{header}{row}\n"));
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal("op,id,bytes,stream\nk,0,,0\n").contains("needs the columns"));
}

#[test]
fn round_numbers_are_read_as_r_writes_them() {
    let file = |id, bytes| format!("op,id,bytes,stream\na,{id},{bytes},0\nf,100000,,\n");
    assert_eq!(
        ops(file("1e+05", "3e+09")),
        ops(file("100000", "3000000000"))
    );
    assert!(refusal(file("1e+05", "1E+09")).contains("rounded"));
    assert!(refusal(file("1e+05", "2e+19")).contains("too large"));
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
    let each_line = |change: fn(&str) -> String| -> Vec<u8> {
        String::from_iter(CLEAN.lines().map(|line| change(line) + "\n")).into()
    };
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    };
    let marked = format!("\u{feff}{CLEAN}");
    let from_excel = marked.replace(',', "\t").replace('\n', "\r\n");
    let (first, second) = CLEAN.split_at(25);
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("gzip", gzip(CLEAN)),
        ("gzip in parts", [gzip(first), gzip(second)].concat()),
        ("gzip twice", gzip(gzip(CLEAN))),
        ("byte order mark", marked.clone().into()),
        ("UTF-16", utf16(&from_excel, u16::to_le_bytes)),
        ("UTF-16, big-endian", utf16(&marked, u16::to_be_bytes)),
        ("UTF-16, unmarked", utf16(CLEAN, u16::to_le_bytes)),
        ("UTF-16, gzipped", gzip(utf16(CLEAN, u16::to_be_bytes))),
        ("CRLF", CLEAN.replace('\n', "\r\n").into()),
        ("CR", CLEAN.replace('\n', "\r").into()),
        ("no last line end", CLEAN.trim_end().into()),
        ("semicolons", CLEAN.replace(',', ";").into()),
        ("tabs", CLEAN.replace(',', "\t").into()),
        ("bars", CLEAN.replace(',', "|").into()),
        ("spaces", CLEAN.replace(',', " \u{a0}, ").into()),
        (
            "quotes",
            each_line(|it| format!("\"{}\"", it.replace(',', "\", \""))),
        ),
        (
            "text formulas",
            each_line(|it| format!("=\"{}\"", it.replace(',', "\",=\""))),
        ),
        ("capitals", CLEAN.to_uppercase().into()),
        (
            "reordered",
            each_line(|it| Vec::from_iter(it.rsplit(',')).join(",")),
        ),
        ("extra columns", each_line(|it| format!("#1,{it},5\" wide"))),
        (
            "a note of two lines",
            each_line(|it| match it.starts_with("op") {
                true => format!("note,{it}"),
                false => format!("\"a, \"\"b\"\"\r\nc\",{it}"),
            }),
        ),
        (
            "trailing separators",
            CLEAN.replace('\n', ",\n").replacen(",\n", "\n", 1).into(),
        ),
        ("short rows", CLEAN.replace("f,7,,", "f,7").into()),
        (
            "empty rows",
            CLEAN.replace('\n', "\n\n,,,\n \"\" , ,\n").into(),
        ),
        (
            "comments",
            CLEAN
                .replace('\n', "\n# a,\"comment\n\"# saved, again\",,,\n")
                .into(),
        ),
        (
            "titles",
            format!("sep=,\n\"Run 7; id, bytes\n,,,\n{CLEAN}").into(),
        ),
        (
            "a title in a code page",
            [b"caf\xe9\n", CLEAN.as_bytes()].concat(),
        ),
    ];
    for (form, file) in forms {
        let trace = Trace::from_reader(form, &file[..]).unwrap();
        let found = Vec::from_iter(trace.events().iter().map(|event| event.op));
        assert_eq!(found, ops(CLEAN), "{form}");
    }
}

#[test]
fn a_number_may_be_written_as_in_any_country() {
    for (separator, cells, bytes) in [
        (",", &["\"1,048,576\""][..], 1_048_576),
        (",", &["\"10,48,576\""], 1_048_576),
        (",", &["\"1,048,576.00\""], 1_048_576),
        (",", &["1 048 576"], 1_048_576),
        (",", &["1'048'576"], 1_048_576),
        (",", &["1048576.0"], 1_048_576),
        (",", &["+001024"], 1024),
        (",", &["1.048576E+06"], 1_048_576),
        (";", &["1,02400e3"], 1024),
        (";", &["1.048.576,00"], 1_048_576),
        (";", &["1\u{a0}048\u{a0}576"], 1_048_576),
        (";", &["1\u{202f}024"], 1024),
        ("\t", &["1,024"], 1024),
        ("\t", &["1.024"], 1024),
        // The separator, or the cell above, tells thousands from decimals.
        (",", &["\"512,000\""], 512_000),
        (";", &["512.000"], 512_000),
        ("\t", &["0", "512.000"], 512_000),
        ("\t", &["0.000", "512.000"], 512),
    ] {
        let mut csv = ["op", "id", "bytes", "stream\n"].join(separator);
        for (id, cell) in cells.iter().enumerate() {
            csv += &["a", &id.to_string(), cell, "0\n"].join(separator);
        }
        let trace = Trace::from_reader("t.csv", csv.as_bytes()).unwrap();
        assert_eq!(trace.peak_live_bytes(), bytes, "{csv}");
    }
    let message = refusal("op,id,bytes,stream\na,0,512.000,0\n");
    assert!(message.contains("thousands or in decimals"), "{message}");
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
        ("a,2,1.5,0", "bad number \"1.5\" in the `bytes` cell"),
        ("a,2,0.125,0", "bad number \"0.125\""),
        ("a,2,1.024 576,0", "bad number \"1.024 576\""),
        ("a,2,\"10,24\",0", "bad number \"10,24\""),
        ("a,2,8,main", "bad number \"main\" in the `stream` cell"),
        ("a,2,1.04858E+06,0", "a spreadsheet has rounded it"),
        ("a,2,1.07E+09,0", "a spreadsheet has rounded it"),
        ("a,2,\"1,07E+09\",0", "a spreadsheet has rounded it"),
        ("a,18446744073709551616,8,0", "too large for 64 bits"),
        ("a,2,1,024,0", "the row has 5 cells"),
        ("f,1,024,,", "the row has 5 cells"),
        ("a,2,\"8,0", "a quote is never closed"),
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
    let zip = |name: &str| [b"PK\x03\x04", &[0; 26][..], name.as_bytes()].concat();
    let lfs = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";
    let profile = "\n{\n  \"schemaVersion\": 1,\n  \"traceEvents\": []}";
    let files: Vec<(Vec<u8>, &str)> = vec![
        (vec![], "t.csv: the file is empty"),
        ("# note\n\n".into(), "t.csv: the file is empty"),
        (
            "a,1,8,0\n".repeat(500).into(),
            "line 1: expected the header",
        ),
        (
            "Title\nop;id;size;stream\n".into(),
            "line 2: the header has no `bytes` column",
        ),
        (
            "op,id,bytes,ID,stream\n".into(),
            "more than one `id` column",
        ),
        (zip("model/data.pkl"), "this is a model checkpoint"),
        (
            b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.".into(),
            "this is a model checkpoint",
        ),
        (
            b"\x80\x02ccollections\nOrderedDict\n)R.".into(),
            "as a model checkpoint does",
        ),
        (
            b"\x50\x01\0\0\0\0\0\0{\"weight\":".into(),
            "this is a model checkpoint",
        ),
        (b"GGUF\x03\0\0\0".into(), "this is a model checkpoint"),
        (profile.into(), "this is a profiler trace"),
        (gzip(profile), "this is a profiler trace"),
        (
            "[{\"name\": \"aten::mm\", \"ph\": \"X\"}]".into(),
            "this is a profiler trace",
        ),
        ("{\"segments\": []}".into(), "this is JSON"),
        (lfs.into(), "this is a Git LFS pointer"),
        ("<!DOCTYPE html>\n<html>".into(), "this is a web page"),
        (zip("[Content_Types].xml"), "save the sheet as CSV"),
        (zip("snapshot.pickle"), "this is an archive"),
        (b"\x28\xb5\x2f\xfd\0".into(), "this is an archive"),
        (b"(dp0\nVsegments\np1\n(lp2\ns.".into(), "protocol 0 or 1"),
        (b"\x7fELF\x02\x01\x01\0".into(), "binary data"),
    ];
    for (file, cause) in files {
        let message = refusal(file);
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn a_trace_that_ends_inside_a_row_is_cut_off() {
    for rest in ["a", "a,9,10", "a,9,100,", "f,8", "f,8,"] {
        let message = refusal(format!("{CLEAN}{rest}"));
        assert!(message.contains("line 9: the file is cut off"), "{message}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused_before_it_is_read_through() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    if cfg!(unix) {
        sparse.as_file().set_len((8 << 30) + 1).unwrap();
        let message = Trace::open(&sparse).unwrap_err().to_string();
        assert!(message.contains("limit of 8.00 GiB"), "{message}");
    }

    let message = Trace::from_reader("t.csv", io::repeat(b'x'))
        .unwrap_err()
        .to_string();
    assert!(message.contains("the line is longer than"), "{message}");

    let busy = |then: &str| {
        let rows = (0..5000).map(|stream| format!("b,,,{stream}\n{then},,,{stream}\n"));
        format!("op,id,bytes,stream\n{}", String::from_iter(rows))
    };
    assert_eq!(ops(busy("s")).len(), 10_000);
    assert!(refusal(busy("b")).contains("line 8194: more than the limit of 4096 streams"));

    // A string of 2^63 bytes, which a reader passes over.
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&vec![0; 1 << 20]).unwrap();
    let zeros = encoder.finish().unwrap().repeat(1000);
    let message = refusal([gzip(b"\x80\x04\x8d\0\0\0\0\0\0\0\x80"), zeros].concat());
    assert!(message.contains("limit of 500 times its size"), "{message}");
}

#[test]
fn gzip_that_is_cut_anywhere_or_fails_its_checksum_is_refused() {
    let mut whole = gzip(CLEAN);
    for len in 2..whole.len() {
        let message = refusal(&whole[..len]);
        assert!(message.contains("cut off or damaged"), "{len}: {message}");
    }
    let checksum = whole.len() - 8;
    whole[checksum] ^= 1;
    assert!(refusal(whole).contains("cut off or damaged"));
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
