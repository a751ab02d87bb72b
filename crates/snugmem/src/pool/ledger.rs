//! The books that both pools keep: blocks, their streams, the limit and the statistics.

use alloc::sync::Arc;
use alloc::vec::Vec;

use slab::Slab;

use super::buffers::{BufferId, Dedicated};
use super::timeline::Timeline;
use super::{Config, Error, OutOfMemory, Request, Stats};
use crate::placement::{Lane, Mark};
use crate::storage::{ComputeStorage, Fence, IoError, Stream};

/// Names a block from its allocation to its free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId(u32);

#[derive(Debug)]
pub(crate) struct Ledger<Site> {
    pub(crate) timeline: Timeline,
    /// Its pending bytes and fence calls are kept by the timeline.
    pub(super) counts: Stats,
    /// The most that may be held; `u64::MAX` if there is no limit and the device's size is unknown.
    pub(super) limit: u64,
    /// The live blocks, and the freed ones that other streams still use.
    blocks: Slab<Block<Site>>,
    pub(super) dedicated: Dedicated,
    /// Whether a freed block must wait for its own stream, as for any other that uses it.
    waits_for_own_stream: bool,
}

#[derive(Debug)]
struct Block<Site> {
    home: Home<Site>,
    /// While this is not zero the block must not move. A pending block is pinned too.
    pins: u32,
    bytes: u64,
    /// The block's own lane, and once it is pending, the epoch of its free.
    own: Mark,
    /// The other lanes that use it. Once it is pending, only their number matters.
    others: Vec<Lane>,
}

/// Where a block is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Home<Site> {
    Pooled(Site),
    Dedicated(BufferId),
}

/// What a request at the limit must wait for before it tries again.
#[derive(Debug)]
pub(crate) enum Wait {
    /// Wait for the fence, then report the mark to [`Ledger::waited`].
    Fence(Arc<dyn Fence>, Mark),
    /// The storage has no fences: wait for all its work, then call [`Timeline::pass_all`].
    Device,
}

/// How many more times one request may wait.
///
/// Other threads keep adding fences, so without a bound a hopeless request would never fail.
#[derive(Debug, Default)]
pub(crate) struct Patience(Option<usize>);

impl Patience {
    /// Waits allowed beyond one for each fence that was unfinished at the start.
    const EXTRA: usize = 64;
}

impl<Site: Copy> Ledger<Site> {
    pub(super) fn new(config: &Config, storage: &impl ComputeStorage) -> Self {
        let limit = config.limit.into_iter().chain(storage.total_memory()).min();
        Self {
            timeline: Timeline::new(),
            counts: Stats::default(),
            limit: limit.unwrap_or(u64::MAX),
            blocks: Slab::new(),
            dedicated: Dedicated::default(),
            waits_for_own_stream: storage.is_used_outside_streams(),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            pending_bytes: self.timeline.pending_bytes,
            peak_pending_bytes: self.timeline.peak_pending_bytes,
            fence_calls: self.timeline.fence_calls,
            ..self.counts
        }
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        (self.limit != u64::MAX).then_some(self.limit)
    }

    /// A block's home and its size as requested.
    pub(crate) fn block(&self, id: BlockId) -> (Home<Site>, u64) {
        let block = &self.blocks[id.0 as usize];
        (block.home, block.bytes)
    }

    pub(super) fn rehouse(&mut self, id: BlockId, site: Site) {
        self.blocks[id.0 as usize].home = Home::Pooled(site);
    }

    pub(crate) fn pin(&mut self, id: BlockId) {
        self.blocks[id.0 as usize].pins += 1;
    }

    pub(crate) fn unpin(&mut self, id: BlockId) {
        self.blocks[id.0 as usize].pins -= 1;
    }

    pub(crate) fn is_pinned(&self, id: BlockId) -> bool {
        self.blocks[id.0 as usize].pins > 0
    }

    #[inline]
    pub(super) fn add(&mut self, home: Home<Site>, bytes: u64, lane: Lane) -> BlockId {
        self.counts.live_blocks += 1;
        self.counts.live_bytes += bytes;
        self.counts.peak_live_bytes = self.counts.peak_live_bytes.max(self.counts.live_bytes);
        self.timeline.retain(lane);
        self.timeline.count_allocation(lane, bytes);
        let (own, mut others) = (Mark { lane, epoch: 0 }, Vec::new());
        if self.waits_for_own_stream {
            self.timeline.retain(lane);
            others.push(lane);
        }
        BlockId(self.blocks.insert(Block {
            home,
            pins: 0,
            bytes,
            own,
            others,
        }) as u32)
    }

    pub(super) fn record_use(
        &mut self,
        id: BlockId,
        stream: Stream,
        storage: &mut impl ComputeStorage,
    ) -> Result<(), Error> {
        let lane = self.timeline.lane(stream, storage)?;
        let block = &mut self.blocks[id.0 as usize];
        if lane != block.own.lane && !block.others.contains(&lane) {
            block.others.push(lane);
            self.timeline.retain(lane);
        }
        Ok(())
    }

    /// Frees a block, and returns the home to vacate. A block that was used on other streams
    /// comes out of [`next_finished`](Self::next_finished) instead.
    #[inline]
    pub(super) fn free(
        &mut self,
        id: BlockId,
        storage: &mut impl ComputeStorage,
    ) -> Option<(Home<Site>, Mark)> {
        let block = &mut self.blocks[id.0 as usize];
        let (home, bytes, lane) = (block.home, block.bytes, block.own.lane);
        self.counts.live_blocks -= 1;
        self.counts.live_bytes -= bytes;
        let mark = self.timeline.mark(lane);
        self.timeline.release(lane);
        if !block.others.is_empty() {
            block.own = mark;
            block.pins += 1;
            self.defer(id, storage);
            return None;
        }
        self.blocks.remove(id.0 as usize);
        self.timeline.count_free(mark, bytes);
        Some((home, mark))
    }

    /// Fences a freed block's streams now, so that their later work does not hold it back.
    fn defer(&mut self, id: BlockId, storage: &mut impl ComputeStorage) {
        let (timeline, block) = (&mut self.timeline, &mut self.blocks[id.0 as usize]);
        block.others.retain(|&lane| {
            let mark = timeline.mark(lane);
            timeline.release(lane);
            // A free cannot fail. If these calls do, the next poll makes them again.
            _ = timeline.query(lane).and(timeline.fence(lane, storage));
            let is_unfinished = !timeline.has_passed(mark);
            if is_unfinished {
                timeline.notify(mark, id);
            }
            is_unfinished
        });
        if block.others.is_empty() {
            timeline.finished.push(id);
        } else {
            _ = timeline
                .query(block.own.lane)
                .and(timeline.fence(block.own.lane, storage));
            timeline.add_pending(block.bytes);
        }
    }

    /// The next freed block that no other stream uses any more.
    pub(super) fn next_finished(&mut self) -> Option<(Home<Site>, Mark)> {
        loop {
            let index = self.timeline.finished.pop()?.0 as usize;
            let block = &mut self.blocks[index];
            let was_pending = block.others.pop().is_some();
            if block.others.is_empty() {
                let Block {
                    home, bytes, own, ..
                } = self.blocks.remove(index);
                if was_pending {
                    self.timeline.pending_bytes -= bytes;
                }
                self.timeline.count_free(own, bytes);
                return Some((home, self.timeline.refresh(own)));
            }
        }
    }

    /// Whether the request could fit under the limit if nothing else were held but live blocks.
    pub(super) fn could_fit(&self, request: &Request) -> bool {
        request.bytes <= self.limit.saturating_sub(self.counts.live_bytes)
    }

    /// What to do about a request that the pool was short of memory for, just after a poll.
    pub(crate) fn next_wait(
        &mut self,
        request: &Request,
        patience: &mut Patience,
        storage: &mut impl ComputeStorage,
    ) -> Result<Wait, Error> {
        let left = patience
            .0
            .get_or_insert_with(|| self.timeline.fence_count() + Patience::EXTRA);
        let wait = if *left == 0 || !self.could_fit(request) {
            None
        } else {
            self.unfinished_work(request.stream, storage)?
        };
        let wait = wait.ok_or_else(|| self.out_of_memory(request))?;
        *left -= 1;
        self.counts.waits += 1;
        Ok(wait)
    }

    fn unfinished_work(
        &mut self,
        asker: Stream,
        storage: &mut impl ComputeStorage,
    ) -> Result<Option<Wait>, IoError> {
        if storage.fences().is_none() {
            return Ok((!self.timeline.is_finished()).then_some(Wait::Device));
        }
        Ok(self
            .timeline
            .fence_to_await(asker)?
            .map(|(fence, mark)| Wait::Fence(fence, mark)))
    }

    /// Notes that the fence of a [`Wait::Fence`] has passed.
    pub(crate) fn waited(&mut self, mark: Mark) {
        self.timeline.pass(mark);
    }

    pub(crate) fn out_of_memory(&self, request: &Request) -> Error {
        Error::OutOfMemory(OutOfMemory {
            requested_bytes: request.bytes,
            live_bytes: self.counts.live_bytes,
            pending_bytes: self.timeline.pending_bytes,
            held_bytes: self.counts.held_bytes,
            limit_bytes: self.limit(),
        })
    }

    /// Ends the pool: waits for the work that may use its memory, and gives back the dedicated
    /// buffers. Returns whether the rest may go back too. If not, a leak is better than taking
    /// memory from under running work.
    pub(super) fn close(&mut self, storage: &mut impl ComputeStorage) -> bool {
        let is_finished = storage.fences().is_none() || self.drain(storage);
        if is_finished {
            self.release_all_dedicated(storage);
        }
        is_finished
    }

    fn drain(&mut self, storage: &mut impl ComputeStorage) -> bool {
        self.timeline.mark_live();
        loop {
            self.timeline.poll(storage);
            match self.timeline.fence_to_await(Stream::DEFAULT) {
                Ok(Some((fence, mark))) if fence.wait().is_ok() => self.waited(mark),
                Ok(None) => return self.timeline.is_finished(),
                _ => return storage.relocation_barrier().is_ok(),
            }
        }
    }
}
