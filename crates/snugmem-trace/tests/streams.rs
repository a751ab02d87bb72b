//! Traces with busy streams, on every device that needs no driver.

use std::fmt::Write;

use snugmem_trace::{Device, Replay, Trace};

const MIB: u64 = 1 << 20;

const DEVICES: &[Device] = &[
    Device::Sim,
    #[cfg(target_os = "linux")]
    Device::Host,
];

fn trace(rows: &str) -> Trace {
    let csv = format!("op,id,bytes,stream\n{rows}");
    Trace::from_reader("t.csv", csv.as_bytes()).unwrap()
}

/// Every op on four streams, with at most eight blocks of at most 24 MiB live.
fn random_trace(mut seed: u64) -> Trace {
    let mut below = |bound: u64| {
        seed = seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (seed >> 33) % bound
    };
    let mut live = [false; 8];
    let mut rows = String::new();
    for _ in 0..600 {
        let (id, stream) = (below(8) as usize, below(4));
        let largest = [2, 5000, MIB, 24 * MIB][below(4) as usize];
        match below(10) {
            0 => writeln!(rows, "b,,,{stream}"),
            1 => writeln!(rows, "s,,,{stream}"),
            2..=4 if live[id] => writeln!(rows, "u,{id},,{stream}"),
            _ if std::mem::take(&mut live[id]) => writeln!(rows, "f,{id},,"),
            _ => {
                live[id] = true;
                writeln!(rows, "a,{id},{},{stream}", below(largest))
            }
        }
        .unwrap();
    }
    trace(&rows)
}

#[test]
fn random_traces_verify_with_and_without_a_limit() {
    for &device in DEVICES {
        for seed in 0..12 {
            let (trace, replay) = (
                random_trace(seed),
                Replay::new().device(device).verify(true),
            );
            for replay in [replay.clone(), replay.limit(256 * MIB)] {
                if let Err(error) = replay.run(&trace) {
                    panic!("seed {seed}, {replay:?}: {error}");
                }
            }
        }
    }
}

#[test]
fn what_a_busy_stream_keeps_is_pending_and_is_waited_for_at_the_limit() {
    let size = 200 * MIB;
    let step = format!("a,0,{size},0\nu,0,,1\nf,0,,\n");
    let trace = trace(&format!("b,,,1\n{}", step.repeat(3)));
    for &device in DEVICES {
        let replay = Replay::new().device(device).verify(true);
        let free = replay.run(&trace).unwrap();
        assert!(free.peak_pending_bytes >= 2 * size);
        assert_eq!(free.peak_held_bytes - free.waste_bytes, 3 * size);
        let limited = replay.limit(300 * MIB).run(&trace).unwrap();
        assert!(limited.peak_held_bytes <= 300 * MIB);
    }
}

#[test]
fn running_out_of_memory_beside_a_busy_stream_names_the_line() {
    let trace = trace("b,,,1\na,0,1000,1\n# too much\na,1,1000000000,1\n");
    for &device in DEVICES {
        let replay = Replay::new().device(device).verify(true).limit(64 * MIB);
        let error = replay.run(&trace).unwrap_err();
        assert!(error.is_out_of_memory(), "{error}");
        assert_eq!(error.line(), Some(5));
    }
}
