//! Seeded runs of random operations against the model. `PROPTEST_CASES` sets how many.

use std::cell::RefCell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::model::{ARENAS, Model, Op, Reach, STREAMS, Setup, TAGS};
use crate::{KIB, MIB, PAGE};

fn size() -> impl Strategy<Value = u64> {
    prop_oneof![
        1 => select(&[0, 1, 512, 256 * KIB, 256 * KIB + 1][..]),
        3 => 1..=256 * KIB,
        4 => 256 * KIB..3 * MIB,
        3 => (1..12u64).prop_map(|count| count * MIB),
        2 => 3 * MIB..24 * MIB,
    ]
}

/// The operations of a job that uses several streams and nothing else.
fn stream_op() -> impl Strategy<Value = Op> {
    let align = prop_oneof![5 => Just(1), 1 => (0..24u32).prop_map(|power| 1 << power)];
    let arena = prop_oneof![Just(None), (0..ARENAS).prop_map(Some)];
    prop_oneof![
        12 => (0..STREAMS, arena, size(), align).prop_map(|(stream, arena, bytes, align)| {
            Op::Allocate { stream, arena, bytes, align }
        }),
        11 => any::<usize>().prop_map(Op::Free),
        3 => (any::<usize>(), 0..STREAMS).prop_map(|(block, stream)| Op::Use { block, stream }),
        3 => (0..STREAMS).prop_map(Op::Hold),
        2 => (0..STREAMS, 0..6usize).prop_map(|(stream, keep)| Op::Advance { stream, keep }),
        1 => (0..STREAMS).prop_map(Op::Finish),
        1 => Just(Op::Poll),
    ]
}

fn any_op() -> impl Strategy<Value = Op> {
    prop_oneof![
        70 => stream_op(),
        1 => (0..STREAMS).prop_map(Op::BeginCapture),
        2 => Just(Op::EndCaptures),
        2 => (0..STREAMS, any::<bool>()).prop_map(|(stream, destroy)| Op::Retire { stream, destroy }),
        3 => (0..ARENAS).prop_map(Op::Open),
        2 => (0..ARENAS).prop_map(Op::Freeze),
        1 => (0..ARENAS).prop_map(Op::Thaw),
        1 => (0..ARENAS).prop_map(Op::Close),
        1 => Just(Op::Trim),
        1 => Just(Op::Settle),
        1 => prop_oneof![Just(0), 0..48 * MIB].prop_map(Op::Foreign),
    ]
}

fn surviving_op() -> impl Strategy<Value = Op> {
    prop_oneof![
        60 => any_op(),
        2 => (0..TAGS.len(), any::<bool>()).prop_map(|(tag, discard)| Op::Sleep { tag, discard }),
        4 => Just(Op::Wake),
        3 => Just(Op::Unspill),
        2 => Just(Op::Sweep),
        1 => Just(Op::TrimHost),
    ]
}

fn faulty(op: impl Strategy<Value = Op> + 'static) -> impl Strategy<Value = Op> {
    prop_oneof![
        10 => op,
        1 => (1..12u64, any::<bool>()).prop_map(|(call, is_full)| Op::Fail { call, is_full }),
    ]
}

/// Adds uses that the pool is not told of.
fn careless(op: impl Strategy<Value = Op> + 'static) -> impl Strategy<Value = Op> {
    prop_oneof![
        8 => op,
        1 => (any::<usize>(), 0..STREAMS)
            .prop_map(|(block, stream)| Op::UnrecordedUse { block, stream }),
    ]
}

fn setup(spills: bool, device_fences: bool) -> impl Strategy<Value = Setup> {
    let (most, spill) = if spills { (48, 6..64u64) } else { (160, 0..1) };
    let room = move || proptest::option::weighted(0.6, 16 * MIB..most * MIB);
    let page_size = select(&[Some(PAGE), Some(2 * PAGE), Some(3 * PAGE), None][..]);
    (room(), room(), page_size, spill).prop_map(move |(capacity, limit, page_size, spill)| Setup {
        capacity,
        limit,
        page_size,
        spill: spill * MIB,
        device_fences,
    })
}

/// Runs the model on random operations, and checks that they came to the pool's rare paths.
fn run(op: impl Strategy<Value = Op>, spills: bool) -> Reach {
    run_on(setup(spills, false), op)
}

fn run_on(setup: impl Strategy<Value = Setup>, op: impl Strategy<Value = Op>) -> Reach {
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let reach = RefCell::new(Reach::default());
    let outcome = runner.run(&(setup, vec(op, 0..300)), |(setup, ops)| {
        let mut model = Model::new(setup);
        for op in ops {
            model.apply(op, &mut reach.borrow_mut());
        }
        model.end();
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
    let reach = reach.into_inner();
    let paths = [
        reach.page_moves,
        reach.remaps,
        reach.served_after_waiting,
        reach.refusals,
        reach.surely_pending,
    ];
    assert!(paths.iter().all(|&count| count >= 100), "{reach:?}");
    reach
}

#[test]
fn streams_share_memory_safely() {
    run(stream_op(), false);
}

#[test]
fn arenas_captures_and_retirement_keep_the_rules() {
    let reach = run(any_op(), false);
    assert!(reach.frozen_reads >= 100, "{reach:?}");
}

#[test]
fn driver_failures_break_nothing() {
    let reach = run(faulty(any_op()), false);
    assert!(reach.driver_errors >= 100, "{reach:?}");
}

#[test]
fn spill_and_sleep_lose_no_byte() {
    for reach in [run(surviving_op(), true), run(faulty(surviving_op()), true)] {
        let paths = [
            reach.spills,
            reach.unspills,
            reach.wakes,
            reach.refused_wakes,
        ];
        assert!(paths.iter().all(|&count| count >= 20), "{reach:?}");
    }
}

#[test]
fn with_device_fences_no_use_needs_recording() {
    let plain = run_on(setup(false, true), careless(any_op()));
    let hard = run_on(setup(true, true), careless(faulty(surviving_op())));
    for reach in [plain, hard] {
        assert!(reach.beside_unrecorded_work >= 1000, "{reach:?}");
    }
}
