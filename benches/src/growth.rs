//! Whether the paged pool's cost grows faster than the job, from a cold start.

use std::time::{Duration, Instant};

use snugmem::sim::SimDevice;
use snugmem::{Config, PagedPool, Request, Stream};

use crate::Result;

const MIB: u64 = 1 << 20;
const FEW: u64 = 10_000;
const ROUNDS: usize = 3;

/// Runs a job of this size to its end, on a new pool.
type Job = fn(&SimDevice, u64) -> Result<()>;

const JOBS: [(&str, Job); 7] = [
    ("Tags, each with a block", tags),
    (
        "Busy streams, each taking and freeing 1 MiB",
        |device, count| busy_streams(device, count, u64::MAX),
    ),
    (
        "The same under a limit, so that half must wait",
        |device, count| busy_streams(device, count, count / 2 * MIB),
    ),
    ("Busy streams that use one block", users),
    ("Pending blocks, which finish one by one", pending_blocks),
    ("Pages, made one request at a time", |device, count| {
        pages(device, count, false)
    }),
    ("Idle pages, borrowed by larger blocks", |device, count| {
        pages(device, count, true)
    }),
];

pub fn print_table() -> Result<()> {
    println!("| Job | 10,000, ms | 100,000, ms | Ratio |");
    println!("|---|--:|--:|--:|");
    for (name, job) in JOBS {
        let [few, many] = [time(job, FEW)?, time(job, 10 * FEW)?].map(|it| it.as_secs_f64() * 1e3);
        println!("| {name} | {few:.1} | {many:.1} | {:.1} |", many / few);
    }
    Ok(())
}

fn time(job: Job, count: u64) -> Result<Duration> {
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let (device, start) = (SimDevice::unlimited(), Instant::now());
        job(&device, count)?;
        best = best.min(start.elapsed());
    }
    Ok(best)
}

fn tags(device: &SimDevice, count: u64) -> Result<()> {
    let pool = PagedPool::with_config(device.clone(), Config::new())?;
    let tagged = (0..count).map(|tag| {
        let arena = pool.tagged(&tag.to_string());
        Ok((arena.allocate(MIB)?, arena))
    });
    tagged.collect::<Result<Vec<_>>>().map(drop)
}

fn busy_streams(device: &SimDevice, count: u64, limit: u64) -> Result<()> {
    let pool = PagedPool::with_config(device.clone(), Config::new().limit(limit))?;
    for stream in (1..=count).map(Stream::new) {
        device.hold(stream);
        drop(pool.allocate(Request::new(MIB).stream(stream))?);
    }
    Ok(())
}

fn users(device: &SimDevice, count: u64) -> Result<()> {
    let block = PagedPool::new(device.clone())?.allocate(MIB)?;
    for stream in (1..=count).map(Stream::new) {
        device.hold(stream);
        block.record_use(stream)?;
    }
    Ok(())
}

fn pending_blocks(device: &SimDevice, count: u64) -> Result<()> {
    let (pool, consumer) = (PagedPool::new(device.clone())?, Stream::new(1));
    device.hold(consumer);
    for _ in 0..count {
        pool.allocate(MIB)?.record_use(consumer)?;
    }
    let larger = (0..count).rev().map(|unfinished| {
        device.advance(consumer, unfinished as usize);
        Ok(pool.allocate(2 * MIB)?)
    });
    larger.collect::<Result<Vec<_>>>().map(drop)
}

fn pages(device: &SimDevice, count: u64, is_borrowed: bool) -> Result<()> {
    let pool = PagedPool::with_config(device.clone(), Config::new().page_size(2 * MIB))?;
    let allocate = |count, bytes| -> Result<Vec<_>> {
        (0..count).map(|_| Ok(pool.allocate(bytes)?)).collect()
    };
    let blocks = allocate(count, 2 * MIB)?;
    if is_borrowed {
        let _walls = Vec::from_iter(blocks.into_iter().step_by(2));
        allocate(count / 4, 4 * MIB)?;
    }
    Ok(())
}
