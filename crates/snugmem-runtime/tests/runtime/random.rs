//! Seeded programs that are right on PyTorch's allocator, with a failure at any driver call.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use snugmem_runtime::{Error, Order, PoolId, RawStream};

use crate::{LEGACY, MIB, POOL, Process, order};

const STREAMS: usize = 4;

/// Streams are indices, and a block is an index that wraps round.
#[derive(Clone, Copy, Debug)]
enum Op {
    Allocate(usize, u64, bool),
    Free(usize),
    Read {
        block: usize,
        stream: usize,
        is_recorded: bool,
    },
    Hold(usize),
    Finish(usize),
    /// Destroys an external stream, and makes another with its handle.
    Recycle,
    /// Begins a capture on a stream that is never named, or ends it.
    Capture,
    RenewPool,
    EmptyCache,
    SleepAndWake,
    Fail(u64, u32),
}

fn op() -> impl Strategy<Value = Op> {
    let size = prop_oneof![1..256u64 << 10, MIB..24 * MIB];
    prop_oneof![
        12 => (0..STREAMS, size, prop::bool::weighted(0.1)).prop_map(|it| Op::Allocate(it.0, it.1, it.2)),
        11 => any::<usize>().prop_map(Op::Free),
        6 => (any::<usize>(), 0..STREAMS, any::<bool>())
            .prop_map(|(block, stream, is_recorded)| Op::Read { block, stream, is_recorded }),
        4 => (0..STREAMS).prop_map(Op::Hold),
        2 => (0..STREAMS).prop_map(Op::Finish),
        4 => prop::sample::select(&[Op::Recycle, Op::Capture, Op::RenewPool, Op::EmptyCache, Op::SleepAndWake][..]),
        2 => (1..40u64, prop::sample::select(&[2, 999][..])).prop_map(|it| Op::Fail(it.0, it.1)),
    ]
}

struct Live {
    address: u64,
    bytes: u64,
    tag: u64,
    own: usize,
    /// The streams that read it unrecorded, as they were then.
    readers: Vec<u64>,
}

struct Program {
    process: Process,
    streams: [RawStream; STREAMS],
    /// For each stream, those that it must wait for before it allocates again.
    owed: [Vec<u64>; STREAMS],
    live: Vec<Live>,
    capturing: Option<u64>,
    may_fail: bool,
    serial: u64,
}

impl Program {
    /// Says whether the driver's failure reached the caller.
    fn apply(&mut self, op: Op) -> bool {
        let (process, fake) = (&self.process, &self.process.fake);
        let mut outcome = Ok(());
        match op {
            Op::Allocate(own, bytes, is_private) => {
                self.owed[own]
                    .drain(..)
                    .for_each(|reader| fake.finish(reader));
                let pool = if is_private { POOL } else { PoolId::NONE };
                outcome = (process.try_order(Order {
                    pool,
                    ..order(self.streams[own], bytes)
                }))
                .map(|address| {
                    self.serial += 1;
                    let (tag, readers) = (self.serial, Vec::new());
                    (fake.write(self.streams[own].handle, address, bytes, tag)).unwrap();
                    self.live.push(Live {
                        address,
                        bytes,
                        tag,
                        own,
                        readers,
                    });
                });
            }
            Op::Free(_) | Op::Read { .. } if self.live.is_empty() => {}
            Op::Free(block) => {
                let live = self.live.swap_remove(block % self.live.len());
                self.owed[live.own].extend(live.readers);
                process.free(live.address);
            }
            Op::Read {
                block,
                stream,
                is_recorded,
            } => {
                let (count, stream) = (self.live.len(), self.streams[stream]);
                let live = &mut self.live[block % count];
                if is_recorded {
                    // SAFETY: the stream lives.
                    outcome = unsafe { process.runtime.record_use(live.address, 0, stream) };
                }
                if !is_recorded || outcome.is_err() {
                    live.readers.push(stream.handle);
                }
                (fake.read(stream.handle, live.address, live.bytes, live.tag)).unwrap();
            }
            Op::Hold(stream) => fake.hold(self.streams[stream].handle),
            Op::Finish(stream) => fake.finish(self.streams[stream].handle),
            Op::Recycle => {
                let old = self.streams[STREAMS - 1].handle;
                let ghost = fake.destroy(old);
                let readers = self.live.iter_mut().map(|live| &mut live.readers);
                let readers = readers.chain(&mut self.owed).flatten();
                readers.filter(|it| **it == old).for_each(|it| *it = ghost);
                self.streams[STREAMS - 1] = process.external();
            }
            Op::Capture => match self.capturing.take() {
                Some(stream) => {
                    assert_eq!(fake.end_capture(stream), Ok(()));
                    process.first().end_capture();
                }
                None => {
                    process.first().begin_capture();
                    fake.begin_capture(*self.capturing.insert(fake.stream(0, false)));
                }
            },
            Op::RenewPool => {
                process.first().release_pool(POOL).unwrap();
                process.first().retain_pool(POOL);
            }
            Op::EmptyCache => outcome = process.empty_cache(),
            Op::SleepAndWake => {
                // SAFETY: nothing uses the blocks until they wake.
                outcome = unsafe { process.sleep(None, &[]) };
                if self.capturing.is_none() && process.wake(None).is_err() {
                    assert!(self.may_fail && fake.fail_call(0, 0));
                    process.wake(None).unwrap();
                }
            }
            Op::Fail(nth, status) => (_, self.may_fail) = (fake.fail_call(nth, status), true),
        }
        process.first().check_invariants();
        assert_eq!(fake.violations(), [""; 0]);
        match outcome {
            Ok(()) | Err(Error::OutOfMemory(_) | Error::Capturing(_)) => return false,
            Err(error) => assert!(self.may_fail, "{error}"),
        }
        true
    }
}

#[test]
fn a_program_that_is_right_on_pytorchs_allocator_is_right_on_ours() {
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let (failures, waits) = (Cell::new(0), Cell::new(0));
    let runs = (prop::bool::weighted(0.25), 24..100u64, vec(op(), 0..200));
    let outcome = runner.run(&runs, |(is_old_driver, granules, ops)| {
        let process = Process::on(is_old_driver, [granules * 2 * MIB; 2]);
        process.first().retain_pool(POOL);
        let mut program = Program {
            streams: [
                LEGACY,
                process.lasting(),
                process.lasting(),
                process.external(),
            ],
            process,
            owed: Default::default(),
            live: Vec::new(),
            capturing: None,
            may_fail: false,
            serial: 0,
        };
        for op in ops {
            failures.update(|count| count + u64::from(program.apply(op)));
        }
        let Program { process, live, .. } = &program;
        process.fake.fail_call(0, 0);
        if let Some(stream) = program.capturing {
            assert_eq!(process.fake.end_capture(stream), Ok(()));
            process.first().end_capture();
        }
        for live in live {
            (process.fake.read(0, live.address, live.bytes, live.tag)).unwrap();
        }
        waits.update(|count| count + process.first().summary().pool.waits);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(
        failures.get() >= 100 && waits.get() >= 100,
        "{failures:?} {waits:?}"
    );
}
