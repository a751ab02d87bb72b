//! Verification must fail when the pool is wrong, and only then.

use snugmem::{DeviceSpan, Error, PagedPool, Stats, Stream, VirtualMemory};

use super::pool::ReplayPool;
use super::sim::SimRig;
use super::{Replay, Rig, player};
use crate::Trace;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    /// Every block is at the address of the first.
    Overlaps,
    /// Every block is far from the memory that was mapped for it.
    SkipsTheMap,
    /// No fence is recorded on the other streams that use a block.
    ForgetsUses,
    /// Every request counts as the default stream's, so memory changes streams with no fence.
    MixesStreams,
}

struct Flawed<P> {
    pool: P,
    flaw: Flaw,
    first_address: Option<u64>,
}

impl<P: ReplayPool<Resource = DeviceSpan>> ReplayPool for Flawed<P> {
    type Block = P::Block;
    type Resource = DeviceSpan;

    fn allocate(&mut self, bytes: u64, stream: Stream) -> Result<P::Block, Error> {
        match self.flaw {
            Flaw::MixesStreams => self.pool.allocate(bytes, Stream::DEFAULT),
            _ => self.pool.allocate(bytes, stream),
        }
    }

    fn record_use(&mut self, block: &P::Block, stream: Stream) -> Result<(), Error> {
        match self.flaw {
            Flaw::ForgetsUses => Ok(()),
            _ => self.pool.record_use(block, stream),
        }
    }

    fn resource(&mut self, block: &P::Block) -> DeviceSpan {
        let span = self.pool.resource(block);
        let address = match self.flaw {
            Flaw::Overlaps => *self.first_address.get_or_insert(span.address()),
            Flaw::SkipsTheMap => span.address() + (1 << 30),
            _ => span.address(),
        };
        DeviceSpan::new(address, span.size())
    }

    fn poll(&mut self) {
        self.pool.poll();
    }

    fn stats(&mut self) -> Stats {
        self.pool.stats()
    }
}

/// Each flaw, and rows that show it. `N` is the size of a block.
const CASES: [(Flaw, &str); 6] = [
    (Flaw::Overlaps, "a,0,N,0 a,1,N,0 f,0,, f,1,,"),
    // Blocks that are never freed are checked at the end.
    (Flaw::Overlaps, "a,0,N,0 a,1,N,0"),
    (Flaw::SkipsTheMap, "a,0,N,0"),
    (Flaw::ForgetsUses, "b,,,1 a,0,N,0 u,0,,1 f,0,, a,1,N,0"),
    // A use lasts until the free, so it counts even if its stream was idle at first.
    (Flaw::ForgetsUses, "a,0,N,0 u,0,,1 b,,,1 f,0,, a,1,N,0"),
    (Flaw::MixesStreams, "b,,,1 a,0,N,1 f,0,, a,1,N,2 s,,,1"),
];

fn verify<R>(rig: R, flaw: Flaw, rows: &str) -> Result<(), String>
where
    R: Rig<Storage: VirtualMemory<Resource = DeviceSpan>>,
{
    let csv = format!("op,id,bytes,stream {rows}").replace(' ', "\n");
    let trace = Trace::from_reader("test", csv.as_bytes()).unwrap();
    let pool = Flawed {
        pool: PagedPool::new(rig.storage()).unwrap(),
        flaw,
        first_address: None,
    };
    match player::play(&Replay::new().verify(true), &trace, rig, pool) {
        Ok(_) => Ok(()),
        Err(failure) => Err(failure.cause.to_string()),
    }
}

fn catches_every_flaw<R>(rig: impl Fn() -> R)
where
    R: Rig<Storage: VirtualMemory<Resource = DeviceSpan>>,
{
    for (flaw, rows) in CASES {
        for size in ["1001", "3000001"] {
            let rows = rows.replace('N', size);
            assert_eq!(verify(rig(), Flaw::None, &rows), Ok(()), "{rows}");
            let message = verify(rig(), flaw, &rows).expect_err(&rows);
            assert!(message.starts_with("verification failed"), "{message}");
        }
    }
}

#[test]
fn sim_catches_every_flaw() {
    catches_every_flaw(|| SimRig::new(None));
}

#[cfg(target_os = "linux")]
#[test]
fn host_catches_every_flaw() {
    catches_every_flaw(|| super::host::rig().unwrap());
}
