//! What `run` does before the program starts.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Machine, finish};

#[test]
fn arguments_and_the_exit_status_pass_through() {
    let script = r#"printf '[%s]' "$@"; exit 7"#;
    let args = [
        "run",
        "--summary",
        "sh",
        "-c",
        script,
        "sh",
        "--limit",
        "--",
        "",
        "a b",
        "-h",
    ];
    let ran = finish(&mut Machine::new().snugmem(&args));
    assert_eq!(
        (ran.status, &*ran.out),
        (Some(7), "[--limit][--][][a b][-h]")
    );
}

#[test]
fn input_and_signals_reach_the_program() {
    let machine = Machine::new();
    let mut command = machine.snugmem(&["run", "cat"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut input, mut line) = (child.stdin.take().unwrap(), String::new());
    input.write_all(b"hello\n").unwrap();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    Command::new("sh")
        .args(["-c", &format!("kill -TERM {}", child.id())])
        .status()
        .unwrap();
    assert_eq!(
        (&*line, child.wait().unwrap().signal()),
        ("hello\n", Some(15))
    );
}

#[test]
fn with_no_driver_the_program_runs_as_it_would_have() {
    let machine = Machine::new();
    let plain = finish(machine.command("env").env_remove("LD_LIBRARY_PATH"));
    let output = machine
        .snugmem(&["run", "--spill=1g", "env"])
        .env_remove("LD_LIBRARY_PATH")
        .output()
        .unwrap();
    if Path::new("/dev/nvidiactl").exists() {
        return eprintln!("skipped: this machine has a driver");
    }
    assert_eq!(
        (output.stdout, output.stderr),
        (plain.out.into_bytes(), Vec::new())
    );
    assert_eq!(fs::read_dir(machine.path("home")).unwrap().count(), 0);
}

#[test]
fn it_turns_arenas_off_unless_the_user_has_chosen_and_says_so_in_one_line() {
    let machine = Machine::new();
    let mut command = machine.snugmem(&["run", "env"]);
    command
        .env("PYTORCH_ALLOC_CONF", "backend:native")
        .env("TF_GPU_ALLOCATOR", "memory_guard");
    let output = command.output().unwrap();
    assert_eq!(
        String::from_utf8(output.stderr).unwrap(),
        "snugmem: running with XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async \
         XLA_PYTHON_CLIENT_PREALLOCATE=false, so that no runtime keeps an arena\n"
    );
    let variables = String::from_utf8(output.stdout).unwrap();
    assert!(variables.contains("\nTF_GPU_ALLOCATOR=memory_guard\n"));
    assert!(variables.contains("\nXLA_PYTHON_CLIENT_ALLOCATOR=cuda_async\n"));
    assert!(!variables.contains("PYTORCH_CUDA_ALLOC_CONF"));
}

#[test]
fn the_folder_belongs_to_the_user_alone() {
    let machine = Machine::new();
    let folder = || {
        PathBuf::from(
            machine
                .run("printenv LD_LIBRARY_PATH")
                .out
                .split(':')
                .next()
                .unwrap(),
        )
    };
    let open_to_all =
        |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    let in_cache = folder();
    assert!(in_cache.starts_with(machine.path("home/.cache/snugmem")));
    assert_eq!(in_cache.metadata().unwrap().mode() & 0o777, 0o700);

    fs::remove_file(in_cache.join("libcuda.so.1")).unwrap();
    assert_eq!(machine.run("cases linked").out, "snugmem\n");

    open_to_all(&machine.path("home/.cache"));
    let temporary = folder();
    assert!(temporary.starts_with(machine.path("tmp")));
    open_to_all(&temporary);
    let ran = finish(&mut machine.snugmem(&["run", "echo", "ran"]));
    assert_eq!((ran.status, &*ran.out), (Some(1), ""));
    ran.says(&["others can change"]);
}

#[test]
fn a_setting_that_the_job_has_spoilt_is_named_and_the_others_hold() {
    let ran = Machine::new().run("--limit=50% env SNUGMEM_TRACE=gone/t.csv cases size");
    assert_eq!(ran.out, "384 of 512\n");
    ran.says(&["ignoring the invalid value 'gone/t.csv' for SNUGMEM_TRACE"]);
}

#[test]
fn what_cannot_be_run_is_named() {
    let machine = Machine::new();
    fs::write(machine.path("work/job.sh"), "").unwrap();
    for (args, status, part) in [
        (&["nothing"][..], 127, "cannot run nothing"),
        (&["job.sh"], 127, "use ./job.sh"),
        (&["./job.sh"], 126, "Permission denied"),
        (&["train.py"], 127, "snugmem run -- python train.py"),
        (&["--sumary", "true"], 2, "unknown option --sumary"),
        (&["--limit", "120%", "true"], 2, "'120%' for --limit"),
        (&["--launches", "true"], 2, "--trace"),
    ] {
        let ran = finish(machine.snugmem(&["run"]).args(args));
        assert_eq!(ran.status, Some(status));
        ran.says(&[part]);
    }
}
