//! How the paged pool's speed holds up with many blocks, many streams and two threads.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use snugmem_fake_driver::Fake;
use snugmem_trace::Trace;

use crate::meter::CAPACITY;
use crate::peers::{PoolOnSim, RuntimeOnFake};
use crate::replay::{Allocator, Script, warm_time};
use crate::traces::rewritten;
use crate::{Result, table};

const ROUNDS: usize = 7;
const CHURNS_IN_ROUND: usize = 100_000;
/// Each thread replays about this many events in a round, which takes many time slices.
const EVENTS_IN_ROUND: usize = 1_000_000;

type Block = <PoolOnSim as Allocator>::Block;

pub fn print_table(traces: &[Trace]) -> Result<()> {
    println!("| Workload | Few, ns an event | Many, ns an event | Ratio |");
    println!("|---|--:|--:|--:|");
    let row = |name: &str, few: f64, many: f64| {
        println!("| {name} | {few:.0} | {many:.0} | {:.2} |", many / few);
    };
    let blocks = "100,000 and 1,000,000 live blocks";
    let (few, many) = (beside(traces, 100_000)?, beside(traces, 1_000_000)?);
    row(&format!("{blocks}, beside the traces"), few, many);
    let (few, many) = (churn(100_000)?, churn(1_000_000)?);
    row(&format!("{blocks}, replaced at random"), few, many);
    for (turn, name) in [(10, "ten requests"), (1, "one request")] {
        let (few, many) = (in_turns(traces, 4, turn)?, in_turns(traces, 1000, turn)?);
        row(
            &format!("4 and 1,000 streams, in turns of {name}"),
            few,
            many,
        );
    }
    Ok(())
}

pub fn print_threads(traces: &[Trace]) -> Result<()> {
    println!(
        "| Two threads | One thread, ns an event | Two, over the events of both | Work done |"
    );
    println!("|---|--:|--:|--:|");
    let row = |name: &str, one: f64, two: f64| {
        println!("| {name} | {one:.0} | {two:.0} | {:.2} |", one / two);
    };
    row(
        "On two streams of a pool",
        in_threads(traces, 1)?,
        in_threads(traces, 2)?,
    );
    let one = on_gpus(traces, &[0])?;
    row(
        "On two streams, through the runtime",
        one,
        on_gpus(traces, &[0, 0])?,
    );
    row(
        "On two GPUs, through the runtime",
        one,
        on_gpus(traces, &[0, 1])?,
    );
    Ok(())
}

fn new_pool() -> Result<PoolOnSim> {
    PoolOnSim::new(&Arc::default(), 1)
}

fn mean_over(traces: &[Trace], time: impl FnMut(&Trace) -> Result<f64>) -> Result<f64> {
    let times: Vec<f64> = traces.iter().map(time).collect::<Result<_>>()?;
    Ok(table::geometric_mean(times.into_iter()))
}

/// The same sequence in every run.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    /// Up to 1 MiB, with as many in each doubling.
    fn size(&mut self) -> u64 {
        let least = 256 << self.below(12);
        (least + self.below(least)) as u64
    }
}

/// Makes `count` live blocks with holes between them, by replacing as many at random.
fn scatter(pool: &mut PoolOnSim, count: usize, random: &mut Random) -> Result<Vec<Block>> {
    let blocks = (0..count).map(|_| pool.allocate(random.size(), 0));
    let mut blocks: Vec<Block> = blocks.collect::<Result<_>>()?;
    replace(pool, &mut blocks, count, random)?;
    Ok(blocks)
}

fn replace(
    pool: &mut PoolOnSim,
    blocks: &mut [Block],
    count: usize,
    random: &mut Random,
) -> Result<Duration> {
    let start = Instant::now();
    for _ in 0..count {
        blocks[random.below(blocks.len())] = pool.allocate(random.size(), 0)?;
    }
    Ok(start.elapsed())
}

fn beside(traces: &[Trace], count: usize) -> Result<f64> {
    let mut pool = new_pool()?;
    let _blocks = scatter(&mut pool, count, &mut Random(1))?;
    mean_over(traces, |trace| warm_time(&mut pool, trace))
}

fn churn(count: usize) -> Result<f64> {
    let (mut pool, mut random) = (new_pool()?, Random(1));
    let mut blocks = scatter(&mut pool, count, &mut random)?;
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        best = best.min(replace(
            &mut pool,
            &mut blocks,
            CHURNS_IN_ROUND,
            &mut random,
        )?);
    }
    Ok(best.as_nanos() as f64 / (2 * CHURNS_IN_ROUND) as f64)
}

/// Deals a trace's requests to `streams` streams, `turn` at a time.
fn in_turns(traces: &[Trace], streams: usize, turn: usize) -> Result<f64> {
    mean_over(traces, |trace| {
        let dealt = rewritten(trace, |block, bytes, _| (bytes, block / turn % streams))?;
        warm_time(&mut new_pool()?, &dealt)
    })
}

/// Each thread replays the trace on streams of its own, in one pool.
fn in_threads(traces: &[Trace], threads: usize) -> Result<f64> {
    mean_over(traces, |trace| {
        let pool = new_pool()?;
        let own_streams = |thread| pool.with_streams_from((thread * trace.streams().len()) as u64);
        side_by_side(trace, (0..threads).map(own_streams).collect())
    })
}

/// Each thread replays the trace through the runtime, on the GPU that `gpus` has for it.
fn on_gpus(traces: &[Trace], gpus: &[usize]) -> Result<f64> {
    mean_over(traces, |trace| {
        let fake = Fake::start(&[CAPACITY; 2]);
        let process = RuntimeOnFake::new(&Arc::default(), 0)?;
        let on_gpu = |&gpu| process.on_gpu(&fake, gpu, trace.streams().len());
        side_by_side(trace, gpus.iter().map(on_gpu).collect())
    })
}

/// Nanoseconds an event, with a thread for each allocator.
fn side_by_side(trace: &Trace, mut allocators: Vec<impl Allocator + Send>) -> Result<f64> {
    let (script, start) = (Script::new(trace), Barrier::new(allocators.len()));
    let passes = EVENTS_IN_ROUND.div_ceil(script.events);
    let replay = |allocator: &mut _| {
        start.wait();
        (0..passes).all(|_| script.play(allocator).is_ok())
    };
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let has_finished = thread::scope(|scope| {
            let running =
                Vec::from_iter(allocators.iter_mut().map(|it| scope.spawn(|| replay(it))));
            running.into_iter().all(|it| it.join().unwrap_or(false))
        });
        best = best.min(began.elapsed());
        has_finished.then_some(()).ok_or("a thread failed")?;
    }
    Ok(best.as_nanos() as f64 / (allocators.len() * passes * script.events) as f64)
}
