//! The text of an out-of-memory error, in each version's words and as people paste it.

use serde_json::{Value, json};
use snugmem_trace::{Reader, Replay};

use crate::{GIB, MIB, assert_says, explain, json, read, refusal};

/// A request for 2 GiB on a card of 24, in the words of PyTorch 2.1 and later.
fn message(free: f64, processes: &str, live: f64, idle: f64) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total \
         capacity of 24.00 GiB of which {free:.2} GiB is free. {processes} Of the allocated memory \
         {live:.2} GiB is allocated by PyTorch, and {idle:.2} GiB is reserved by PyTorch but unallocated."
    )
}

fn error(text: &str) -> Value {
    json(&read(text.as_bytes()))["out_of_memory"][0].take()
}

#[test]
fn each_version_of_the_message_gives_its_figures() {
    let old = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 24.00 GiB total \
               capacity; 16.00 GiB already allocated; 512.00 MiB free;";
    let in_async = "Allocation on device 1 would exceed allowed memory. (out of memory)\n\
        Currently allocated     : 16.00 GiB\nRequested               : 2.00 GiB\n\
        Device limit            : 24.00 GiB\nFree (according to CUDA): 512.00 MiB\n\
        PyTorch limit (set by user-supplied memory fraction)\n        : 17179869184.00 GiB";
    let private = message(0.5, "", 22.5, 0.5)
        .replace("GPU 0", "GPU 1")
        .replace(
            "PyTorch, and",
            "PyTorch, with 6.50 GiB allocated in private pools (e.g., CUDA Graphs), and",
        );
    for (text, held, cause) in [
        (
            format!("{old} 7.00 GiB cached)"),
            Some(23 * GIB),
            "fragmentation",
        ),
        (
            format!("{old} 23.00 GiB reserved in total by PyTorch)"),
            Some(23 * GIB),
            "fragmentation",
        ),
        (
            format!("{old} 17.00 GiB allowed; 16.50 GiB reserved in total"),
            Some(16 * GIB + 512 * MIB),
            "other_processes",
        ),
        (in_async.into(), None, "unknown"),
        (private, Some(23 * GIB), "private_pool"),
    ] {
        let found = json(&read(text.as_bytes()));
        let it = &found["out_of_memory"][0];
        let figures = [
            "requested_bytes",
            "live_bytes",
            "device_free_bytes",
            "recorded_held_bytes",
            "cause",
        ];
        let expected = json!([2 * GIB, 16 * GIB, 512 * MIB, held, cause]);
        assert_eq!(json!(figures.map(|key| &it[key])), expected, "{text}");
        assert_eq!(found["gpu"], 1);
    }
}

#[test]
fn wrapped_coloured_quoted_and_buried_text_reads_as_the_clean_one() {
    let clean = message(1.0, "", 15.0, 7.0);
    let chars = Vec::from_iter(clean.chars());
    let wrapped = |edge: &str| Vec::from_iter(chars.chunks(37).map(String::from_iter)).join(edge);
    let log = "step 1, loss 0.25\n".repeat(30_000);
    for form in [
        wrapped("\r\n"),
        wrapped("\n> "),
        clean.replace(".00", ",00"),
        clean.replace("2.00 GiB", "2,048.00 MiB"),
        wrapped(" │\n│ "),
        clean.replace("2.00", "\x1b[1;36m2.00\x1b[0m"),
        json!({"cells": [{"evalue": clean}]}).to_string(),
        format!("{log}[rank0]: {clean}\n{log}{clean}\n"),
    ] {
        let found = json(&read(form.as_bytes()));
        assert_eq!(found["out_of_memory"], json!([error(&clean)]));
    }
    // Wherever the search's windows end.
    for before in (262_144 - 16_384 - 300..262_144 + 300).step_by(97) {
        let buried = format!(
            "{}{clean}\n{log}",
            format!("{}\n", "x".repeat(97)).repeat(before / 97)
        );
        assert_eq!(
            read(buried.as_bytes()).recorded_peak_held_bytes(),
            Some(22 * GIB)
        );
    }
}

#[test]
fn a_gpu_that_is_printed_as_a_character_keeps_its_number() {
    let clean = message(1.0, "", 15.0, 7.0);
    for gpu in 0..=8 {
        let text = clean.replace("GPU 0", &format!("GPU {}", char::from(gpu)));
        let found = json(&read(text.as_bytes()));
        assert_eq!(found["gpu"], gpu);
        assert_eq!(found["out_of_memory"], json!([error(&clean)]));
    }
}

#[test]
fn zeros_among_the_words_of_a_log_are_passed_over() {
    let clean = message(0.5, "", 16.0, 7.0);
    for log in [
        format!("epoch 1\n\0\0\0{clean}"),
        clean.replacen("GPU", "G\0PU", 1),
    ] {
        assert_eq!(error(&log), error(&clean));
    }
    assert_says(refusal(b"epoch 1\n\0\0\0"), "binary data");
}

#[test]
fn other_processes_are_told_from_this_one() {
    let own = "Including non-PyTorch memory, this process has 23.50 GiB memory in use.";
    let listed = |sizes: &[f64]| {
        let one = |(id, gib)| format!("Process {id} has {gib:.2} GiB memory in use. ");
        String::from_iter((70..).zip(sizes).map(one))
    };
    for (processes, live, cause) in [
        (own.to_owned(), 10.0, "too_much_live"),
        (listed(&[23.5]), 22.0, "too_much_live"),
        (listed(&[10.6, 12.9]), 10.0, "other_processes"),
        (String::new(), 10.0, "other_processes"),
        (String::new(), 22.0, "too_much_live"),
    ] {
        assert_eq!(
            error(&message(0.5, &processes, live, 0.1))["cause"],
            cause,
            "{processes}"
        );
    }
    let verdict = |text: String| explain(&read(text.as_bytes())).to_string();
    assert_says(
        verdict(message(0.5, &listed(&[10.6, 12.9]), 10.0, 0.1)),
        "process 71",
    );
    assert_says(
        verdict(message(0.5, own, 10.0, 0.0)),
        "13.50 GiB more, outside PyTorch",
    );
}

#[test]
fn a_free_figure_that_has_wrapped_is_not_room() {
    let found = error(&message(17_179_869_183.9, "", 23.0, 0.1));
    assert_eq!(
        [&found["device_free_bytes"], &found["cause"]],
        [&json!(0), &json!("too_much_live")]
    );
}

#[test]
fn a_process_figure_that_has_wrapped_is_left_out() {
    for who in ["Including non-PyTorch memory, this process", "Process 7"] {
        let wrapped = format!("{who} has 17179869184.00 GiB memory in use.");
        let [found, expected] =
            [&wrapped[..], ""].map(|it| json(&read(message(0.5, it, 15.0, 1.0).as_bytes())));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_device_with_room_is_no_case_for_another_allocator() {
    let old = "CUDA out of memory. Tried to allocate 12.50 MiB (GPU 0; 10.92 GiB total capacity; \
               8.57 MiB already allocated; 9.28 GiB free; 4.68 MiB cached)";
    let found = json(&read(old.as_bytes()));
    assert_eq!(found["out_of_memory"][0]["cause"], "unknown");
    assert_says(&found["verdict"], "it had no cap");
    assert_says(&found["next_step"], "nvidia-smi");

    let found = json(&read(message(12.0, "", 11.0, 0.25).as_bytes()));
    assert_says(&found["next_step"], "raise the cap");
}

#[test]
fn snugmem_is_offered_only_where_it_runs() {
    let (full, in_pieces) = (message(1.0, "", 22.0, 0.1), message(1.0, "", 15.0, 7.0));
    let step = |text: &str| explain(&read(text.as_bytes())).next_step().to_owned();
    assert_says(step(&full), "python -m snugmem run --swap 24GiB train.py");
    let on_windows = |text| format!("File \"C:\\env\\Lib\\site-packages\\torch\\x.py\"\n{text}");
    for (text, advice) in [
        (full.replace("CUDA", "HIP"), "Cut the batch to 90%"),
        (
            in_pieces.replace("CUDA", "HIP"),
            "PYTORCH_HIP_ALLOC_CONF=expandable_segments:True",
        ),
        (on_windows(&full), "Cut the batch"),
        (on_windows(&in_pieces), "max_split_size_mb"),
    ] {
        assert_says(step(&text), advice);
        let all = explain(&read(text.as_bytes())).to_string();
        assert!(!all.contains("snugmem"), "{all}");
        assert_says(all, "It cannot show which lines");
    }
}

#[test]
fn a_log_of_several_ranks_is_read_one_gpu_at_a_time() {
    let log = message(1.0, "", 15.0, 7.0) + &message(1.0, "", 22.0, 0.5).replace("GPU 0", "GPU 5");
    let cause = |reader: Reader| {
        json(&reader.read("log", log.as_bytes()).unwrap())["out_of_memory"][0]["cause"].take()
    };
    assert_eq!(cause(Reader::new()), "too_much_live");
    assert_eq!(cause(Reader::new().gpu(0)), "fragmentation");
    let absent = Reader::new().gpu(1).read("log", log.as_bytes());
    assert_says(absent.unwrap_err(), "only on GPU 0, GPU 5");
}

#[test]
fn an_error_without_figures_is_refused_and_none_can_be_replayed() {
    let whole = message(1.0, "", 15.0, 7.0);
    for text in ["RuntimeError: CUDA error: out of memory", &whole[..150]] {
        assert_says(refusal(text.as_bytes()), "but not its figures");
    }
    let error = Replay::new().run(&read(whole.as_bytes())).unwrap_err();
    assert!(error.is_bad_usage());
    assert_says(error, "no events to replay");
}

#[test]
fn a_log_with_endless_errors_keeps_the_last() {
    let errors =
        (0..3000).map(|count| message(1.0, "", 10.0 + f64::from(count % 1200) / 100.0, 0.0));
    let found = json(&read(Vec::from_iter(errors).join("\n").as_bytes()));
    assert_eq!(found["out_of_memory"].as_array().unwrap().len(), 1000);
    assert_eq!(found["gpus"][0]["out_of_memory_events"], 3000);
}
