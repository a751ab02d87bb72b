//! Tells what a file is from its first bytes.

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

use super::{Cause, viewer};

/// A kind of file that can be read.
pub(super) enum Format {
    Pickle,
    /// Text in the given encoding, or else in one that agrees with ASCII.
    Text(Text, Option<&'static Encoding>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Text {
    Profile,
    Viewer,
    /// Any other JSON, such as a notebook, which may have an error in it.
    Json,
    /// A table or a log.
    Lines,
}

const CHECKPOINT: &str = "a model checkpoint";
const WORKBOOK: &str = "a spreadsheet's own file (save the sheet as CSV)";
const ARCHIVE: &str = "an archive (unpack it first: only gzip is read directly)";
const OLD_PICKLE: &str = "a pickle of protocol 0 or 1 (write it again with Python 3's default)";

/// What other files start with.
const SIGNATURES: &[(&[u8], &str)] = &[
    // The number that `torch.save` wrote first, before it made zip files.
    (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", CHECKPOINT),
    (b"GGUF\x02", CHECKPOINT),
    (b"GGUF\x03", CHECKPOINT),
    (b"\x89HDF", "an HDF5 file, such as a model checkpoint"),
    (b"\x93NUMPY", "a NumPy array"),
    (b"\xd0\xcf\x11\xe0", WORKBOOK),
    (b"\x1f\x8b", ARCHIVE),
    (b"\x28\xb5\x2f\xfd", ARCHIVE),
    (b"\xfd7zXZ", ARCHIVE),
    (b"7z\xbc\xaf", ARCHIVE),
    (b"BZh9", ARCHIVE),
    (
        b"NVIDIA Tegra Profiler Report",
        "a profiler trace of Nsight's",
    ),
    (b"(dp0\n", OLD_PICKLE),
    (b"(lp0\n", OLD_PICKLE),
    (b"}q\0", OLD_PICKLE),
    (b"]q\0", OLD_PICKLE),
    (b"\xff\xfe\0\0", "text in UTF-32 (save it as UTF-8)"),
    (b"\0\0\xfe\xff", "text in UTF-32 (save it as UTF-8)"),
];

impl Format {
    /// The format of a file that starts with `head`, or what the file is instead.
    pub(super) fn of(head: &[u8]) -> Result<Self, Cause> {
        if let Some(what) = other_binary(head) {
            return Err(Cause::OtherFile(what));
        }
        let encoding = match head {
            [0x80, ..] => return Ok(Self::Pickle),
            [0xff, 0xfe, ..] | [1..=0xff, 0, 1..=0xff, 0, ..] => Some(UTF_16LE),
            [0xfe, 0xff, ..] | [0, 1..=0xff, 0, 1..=0xff, ..] => Some(UTF_16BE),
            _ => None,
        };
        let (text, ..) = encoding.unwrap_or(encoding_rs::UTF_8).decode(head);
        let kind = kind_of(text.trim_start()).map_err(Cause::OtherFile)?;
        Ok(Self::Text(kind, encoding))
    }
}

fn other_binary(head: &[u8]) -> Option<&'static str> {
    let has = |part: &[u8]| head.windows(part.len()).any(|window| window == part);
    Some(match head {
        [b'P', b'K', 3, 4, ..] if has(b"data.pkl") => "a model checkpoint from `torch.save`",
        [b'P', b'K', 3, 4, ..] if has(b".xml") || has(b"opendocument") => WORKBOOK,
        [b'P', b'K', 3, 4, ..] => ARCHIVE,
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a model checkpoint in safetensors format",
        _ if head.get(257..262) == Some(b"ustar") && head[99] == 0 => ARCHIVE,
        _ => SIGNATURES.iter().find(|(s, _)| head.starts_with(s))?.1,
    })
}

fn kind_of(text: &str) -> Result<Text, &'static str> {
    let text = text.to_ascii_lowercase();
    let has_any = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let inside = text.trim_start_matches(|c: char| "[{".contains(c) || c.is_whitespace());
    let is_json = text.starts_with(['{', '[']) && inside.starts_with(|c| "\"]}".contains(c));
    let is_profile = has_any(&["\"traceevents\"", "\"schemaversion\"", "\"ph\""]);
    if text.starts_with("version https://git-lfs") {
        Err("a Git LFS pointer (fetch the file itself with `git lfs pull`)")
    } else if is_json && is_profile {
        Ok(Text::Profile)
    } else if text.starts_with("```") && is_profile {
        Err("a profile within a Markdown fence (remove the lines of backticks)")
    } else if is_json {
        Ok(Text::Json)
    } else if text.starts_with('<') && text.contains(viewer::LIST) {
        Ok(Text::Viewer)
    } else if text.starts_with('<') && has_any(&["<!doctype", "<html", "<?xml"]) {
        Err("a web page or XML (a download may have saved the page in place of the file)")
    } else {
        Ok(Text::Lines)
    }
}
