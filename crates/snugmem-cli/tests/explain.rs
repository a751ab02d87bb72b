//! `snugmem explain`, snapshots on the command line, the progress bar and completions.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const FULL: &str = "../../traces/snapshots/full.pickle.gz";

/// Two GPUs, which hold 5 and 9 bytes.
const TWO_GPUS: &[u8] = b"\x80\x04](\
    }(\x8c\x06device\x94K\x00\x8c\x07address\x94K\x00\x8c\x0atotal_size\x94K\x05\x8c\x06blocks\x94]u\
    }(h\x00K\x02h\x01K\x00h\x02K\x09h\x03]ue.";

fn snugmem(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_snugmem"));
    command.args(args);
    command
}

fn printed(args: &[&str]) -> String {
    let output = snugmem(args).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(args: &[&str], status: i32, cause: &str) {
    let Output {
        status: found,
        stdout,
        stderr,
    } = snugmem(args).output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!((found.code(), stdout), (Some(status), vec![]), "{message}");
    assert!(
        message.contains(cause) && message.lines().count() == 1,
        "{message}"
    );
}

fn path_in(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).to_str().unwrap().to_owned()
}

#[test]
fn the_text_leads_with_the_verdict_that_the_json_has() {
    let found: Value = printed(&["explain", FULL, "--json"]).parse().unwrap();
    let text = printed(&["explain", FULL]);
    let (verdict, rest) = text.split_once("\n\n").unwrap();
    assert_eq!(verdict.replace('\n', " "), found["verdict"]);
    assert!(rest.contains("snapshots.py:10 in step"), "{text}");
}

#[test]
fn both_commands_know_a_snapshot_whatever_its_name() {
    let folder = TempDir::new().unwrap();
    let misnamed = path_in(&folder, "trace.csv");
    fs::copy(FULL, &misnamed).unwrap();
    for command in ["explain", "replay"] {
        let found: Value = printed(&[command, &misnamed, "--json"]).parse().unwrap();
        assert_eq!(found["peak_live_bytes"], 3_612_500_760u64);
        assert_eq!(found["recorded_peak_held_bytes"], 4_250_927_104u64);
        assert!(printed(&[command, &misnamed]).contains("PyTorch held 3.96 GiB"));
    }
}

#[test]
fn both_commands_take_the_busiest_gpu_and_offer_the_others() {
    let folder = TempDir::new().unwrap();
    let file = path_in(&folder, "two.pickle");
    fs::write(&file, TWO_GPUS).unwrap();
    for command in ["explain", "replay"] {
        let text = printed(&[command, &file]);
        assert!(
            ["GPU 2", "the busiest", "--gpu N"]
                .iter()
                .all(|it| text.contains(it)),
            "{text}"
        );
        let found: Value = printed(&[command, &file, "--gpu=0", "--json"])
            .parse()
            .unwrap();
        assert_eq!(found["recorded_peak_held_bytes"], 5);
        assert_fails(&[command, &file, "--gpu=1"], 2, "only on GPU 0, GPU 2");
        let trace = "../../traces/cases/one-modest-request.csv";
        assert_fails(&[command, trace, "--gpu=0"], 2, "only in a snapshot");
    }
}

#[test]
fn a_bad_file_or_a_bad_place_for_the_page_is_named_and_nothing_is_lost() {
    let folder = TempDir::new().unwrap();
    let (file, page) = (path_in(&folder, "job"), path_in(&folder, "page.html"));
    fs::write(&file, &TWO_GPUS[..40]).unwrap();
    fs::write(&page, "an earlier page").unwrap();
    assert_fails(&["explain", &file, "--html", &page], 2, "cut off");
    assert_eq!(fs::read(&page).unwrap(), b"an earlier page");

    fs::write(&file, TWO_GPUS).unwrap();
    let (same, nowhere) = (path_in(&folder, "./job"), path_in(&folder, "no/page.html"));
    assert_fails(&["explain", &file, "--html", &same], 2, "is the input");
    assert_eq!(fs::read(&file).unwrap(), TWO_GPUS);
    assert_fails(
        &["explain", &file, "--html", &nowhere],
        1,
        "cannot write the page",
    );
}

#[test]
fn a_page_replaces_only_a_page() {
    let folder = TempDir::new().unwrap();
    let [input, link, other, viewer, page] =
        ["job", "link.html", "other.pickle", "viewer.html", "page"]
            .map(|name| path_in(&folder, name));
    fs::write(&input, TWO_GPUS).unwrap();
    for (kept, content) in [
        (&other, TWO_GPUS),
        (&viewer, b"<html><script>const local_files = []"),
    ] {
        fs::write(kept, content).unwrap();
        assert_fails(
            &["explain", &input, "--html", kept],
            2,
            "is no earlier page",
        );
        assert_eq!(fs::read(kept).unwrap(), content);
    }
    fs::hard_link(&input, &link).unwrap();
    for name in [&link, &page, &page] {
        printed(&["explain", &input, "--html", name]);
        assert!(fs::read_to_string(name).unwrap().contains("</html>"));
    }
    assert_eq!(fs::read(&input).unwrap(), TWO_GPUS);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 5);
}

#[test]
fn a_bad_place_is_named_before_the_input_is_read() {
    assert_fails(
        &["explain", "missing", "--html", "no/page.html"],
        1,
        "cannot write the page",
    );
}

#[cfg(unix)]
#[test]
fn a_failed_write_leaves_the_earlier_page() {
    let folder = TempDir::new().unwrap();
    let page = path_in(&folder, "page.html");
    fs::write(&page, "an earlier page").unwrap();
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 4; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_snugmem"),
    ]);
    let output = limited
        .args(["explain", FULL, "--html", &page])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(fs::read(&page).unwrap(), b"an earlier page");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let piped = |args: &[&str]| {
        let output = snugmem(args)
            .stdin(fs::File::open(FULL).unwrap())
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(piped(&["replay", "-"]).starts_with("trace   standard input"));
    let page = piped(&["explain", "-", "--html", "-"]);
    assert!(page.starts_with("<!doctype html>") && page.trim_end().ends_with("</html>"));
    assert_fails(
        &["explain", FULL, "--html", "-", "--json"],
        2,
        "both be printed",
    );
}

#[test]
fn a_closed_pipe_does_not_lose_the_page() {
    let folder = TempDir::new().unwrap();
    let page = path_in(&folder, "page.html");
    let (_, closed) = std::io::pipe().unwrap();
    let mut command = snugmem(&["explain", FULL, "--html", &page]);
    assert!(command.stdout(closed).status().unwrap().success());
    assert!(fs::read_to_string(page).unwrap().contains("</html>"));
}

#[test]
fn each_shell_can_complete_the_commands_and_their_options() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = printed(&["completions", shell]);
        assert!(
            ["explain", "html", "no-relocation"]
                .iter()
                .all(|it| script.contains(it)),
            "{shell}"
        );
    }
}

/// The input arrives slowly through a pipe, so the work is long on a machine of any speed.
#[test]
#[cfg(target_os = "linux")]
fn long_work_shows_a_bar_on_a_terminal_and_nowhere_else() {
    use std::io::{Read, Write};
    use std::process::Stdio;
    use std::time::Duration;

    use rustix::pty::{self, OpenptFlags};

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
    let mut children = [terminal.into(), Stdio::piped()].map(|stderr: Stdio| {
        let mut command = snugmem(&["explain", "/dev/stdin"]);
        command.env("TERM", "xterm").env_remove("NO_COLOR");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(stderr);
        command.spawn().unwrap()
    });
    // This is more than a pipe holds, so the command has started when it has all been written.
    let start = format!("op,id,bytes,stream\n{}", "s,,,0\n".repeat(200_000));
    for child in &mut children {
        child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(start.as_bytes())
            .unwrap();
    }
    std::thread::sleep(Duration::from_millis(1100));
    let [on_terminal, on_pipe] = children.map(|child| child.wait_with_output().unwrap());
    assert!(on_terminal.status.success() && on_pipe.status.success());
    assert_eq!(on_pipe.stderr, b"");

    let mut shown = Vec::new();
    // A terminal that nobody has open ends in an error.
    _ = fs::File::from(screen).read_to_end(&mut shown);
    let shown = String::from_utf8(shown).unwrap();
    assert!(
        shown.contains("replaying") && shown.contains('%'),
        "{shown:?}"
    );
    assert!(
        shown.ends_with("\x1b[2K"),
        "the bar is not wiped: {shown:?}"
    );
}
