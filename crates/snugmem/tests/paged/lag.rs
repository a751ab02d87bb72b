//! A stream that never catches up must not make anything grow without bound.

use std::collections::VecDeque;

use snugmem::Stream;
use snugmem::sim::SimDevice;

use crate::{A, B, C, KIB, MIB, PAGE, assert_clean, filled, pool_on, span};

const STEPS: u64 = 4000;
/// How many of its newest reads, writes and fences a lagging stream has not finished.
const LAG: usize = 6;

/// The most that the pool has used of each thing that could grow.
#[derive(Clone, Copy, Debug, Default)]
struct Peaks {
    addresses: u64,
    held: u64,
    mappings: u64,
    fences: u64,
}

/// A job whose streams take turns, and which frees each block `lifetime` turns after its own.
struct Job {
    streams: &'static [Stream],
    lagging: &'static [Stream],
    lifetime: usize,
    /// A stream that also reads every block.
    reader: Option<Stream>,
}

impl Job {
    /// Asserts that a run ten times as long needs at most twice as much of anything.
    fn assert_bounded(&self, size: impl Fn(u64) -> u64) {
        let (short, long) = (self.run(STEPS / 10, &size), self.run(STEPS, &size));
        let pairs = [
            (short.addresses, long.addresses),
            (short.held, long.held),
            (short.mappings, long.mappings),
            (short.fences, long.fences),
        ];
        let is_bounded = pairs.iter().all(|&(short, long)| long <= 2 * short);
        assert!(
            is_bounded,
            "lifetime {}: {short:?} grew to {long:?}",
            self.lifetime
        );
    }

    fn run(&self, steps: u64, size: impl Fn(u64) -> u64) -> Peaks {
        let device = SimDevice::unlimited();
        let pool = pool_on(device.clone());
        self.lagging.iter().for_each(|&stream| device.hold(stream));
        let (mut live, mut peaks, mut base) = (VecDeque::new(), Peaks::default(), None);
        for (step, &stream) in (0..steps).zip(self.streams.iter().cycle()) {
            let block = filled(&device, &pool, stream, size(step), step);
            if let Some(reader) = self.reader {
                block.record_use(reader).unwrap();
                device.read(reader, &span(&block), step).unwrap();
            }
            let end = block.address() + block.size() - *base.get_or_insert(block.address());
            live.push_back(block);
            live.drain(..live.len().saturating_sub(self.lifetime));
            self.lagging
                .iter()
                .for_each(|&stream| device.advance(stream, LAG));
            peaks = Peaks {
                addresses: peaks.addresses.max(end),
                held: pool.stats().peak_held_bytes,
                mappings: peaks.mappings.max(device.mappings() as u64),
                fences: peaks.fences.max(device.fences() as u64),
            };
        }
        assert_eq!(pool.stats().waits, 0);
        drop((live, pool));
        assert_clean(&device);
        peaks
    }
}

fn assert_bounded(streams: &'static [Stream], lagging: &'static [Stream], reader: Option<Stream>) {
    let scattered = |step: u64| step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    for lifetime in [0, 1, 5] {
        let job = Job {
            streams,
            lagging,
            lifetime,
            reader,
        };
        job.assert_bounded(|_| PAGE);
        job.assert_bounded(|step| MIB + scattered(step));
        job.assert_bounded(|step| 1 + scattered(step) % (256 * KIB));
    }
}

#[test]
fn one_lagging_stream() {
    assert_bounded(&[A], &[A], None);
}

#[test]
fn a_lagging_stream_beside_an_idle_one() {
    assert_bounded(&[A, B], &[A], None);
}

#[test]
fn several_lagging_streams() {
    assert_bounded(&[A, B, C], &[A, B, C], None);
}

#[test]
fn a_lagging_reader_of_every_block() {
    assert_bounded(&[A], &[A, B], Some(B));
}

#[test]
fn polling_a_stuck_stream_does_not_pile_up_fences() {
    let device = SimDevice::unlimited();
    let pool = pool_on(device.clone());
    device.hold(A);
    for tag in 0..1000 {
        drop(filled(&device, &pool, A, MIB, tag));
        pool.poll();
    }
    assert!(device.fences() <= 64);
}
