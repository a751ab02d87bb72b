//! Carrying out a batch of moves, and what becomes of it when the device fails.
//!
//! | What fails | Outcome |
//! |---|---|
//! | The barrier | Nothing moves |
//! | Queuing a copy | The targets are freed, and the sources stay valid |
//! | Completion | Handles still name the sources. Both ends are quarantined until a wait succeeds |

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::Chunked;
use super::batch::{Batch, Goal, Move, Target};
use super::chunks::{ChunkId, Class, Site};
use crate::placement::{Lane, Mark};
use crate::pool::{Error, Steps};
use crate::storage::{ComputeStorage, IoError, Stream};

/// What [`compact`](crate::Manager::compact) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// Times that a block was moved.
    pub moved_blocks: u64,
    /// Bytes copied.
    pub moved_bytes: u64,
    /// By how much the held bytes fell.
    pub released_bytes: u64,
}

/// The ends of copies that may still be running. Nothing moves while there are any.
#[derive(Debug, Default)]
pub(super) struct Quarantine {
    /// Each source, with the mark of its free if its block has been freed since.
    sources: BTreeMap<(Class, usize), (Site, Option<Mark>)>,
    targets: Vec<Site>,
}

impl Quarantine {
    pub(super) fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    /// Keeps a freed block's site if a copy may still be reading it.
    #[inline]
    pub(super) fn detains(&mut self, site: Site, mark: Mark) -> bool {
        let source = self.sources.get_mut(&(site.class, site.interval.index()));
        source.map(|(_, freed)| *freed = Some(mark)).is_some()
    }
}

impl<S: ComputeStorage> Chunked<S> {
    /// Whether [`compact`](Self::compact) would move or wait for anything.
    pub(crate) fn would_compact(&mut self, budget: u64) -> Result<bool, Error> {
        Ok(self
            .plan_compaction(budget, u64::MAX)?
            .map(|batch| self.cancel(batch))
            .is_some())
    }

    /// Empties what chunks it can by copying at most `budget` bytes. Returns the blocks moved.
    pub(crate) fn compact(&mut self, mut budget: u64) -> Result<u64, Error> {
        let (mut moved_blocks, mut most_held) = (0, u64::MAX);
        while let Some(batch) = self.plan_compaction(budget, most_held)? {
            let new_bytes = batch.new_bytes();
            let (blocks, bytes, held) = (batch.moves.len() as u64, batch.moved_bytes, self.held());
            if !self.relocate(batch)? {
                most_held = held + new_bytes / 2;
                continue;
            }
            moved_blocks += blocks;
            budget -= bytes;
            if self.held() >= held {
                break;
            }
        }
        Ok(moved_blocks)
    }

    fn plan_compaction(&mut self, budget: u64, most_held: u64) -> Result<Option<Batch>, Error> {
        self.shelf.clear(&mut self.chunks, &self.ledger.timeline);
        self.trim()?;
        if !self.storage.supports_relocation() {
            return Ok(None);
        }
        let lane = self
            .ledger
            .timeline
            .lane(Stream::DEFAULT, &mut self.storage)
            .unwrap_or(Lane::OPEN);
        let mut goal = Goal {
            lane,
            enough: self.held() - self.chunks.used,
            worthwhile: 0,
            room: self.room().min(most_held.saturating_sub(self.held())),
            budget,
        };
        // Emptying fewer chunks at once leaves more holes to move into.
        while goal.enough > 0 {
            if let Some(batch) = self.plan_evacuation(&goal) {
                return Ok(Some(batch));
            }
            goal.enough /= 4;
        }
        Ok(None)
    }

    /// Moves the blocks of a batch, and gives back the chunks that this empties. Returns false,
    /// with nothing moved, if the device has no room for the batch's new chunks.
    pub(super) fn relocate(&mut self, mut batch: Batch) -> Result<bool, Error> {
        let mut made = Vec::new();
        let outcome = self
            .make_targets(&mut batch, &mut made)
            .and_then(|has_room| {
                if has_room {
                    self.copy(&mut batch)?;
                }
                Ok(has_room)
            });
        let candidates = if outcome == Ok(true) {
            core::mem::take(&mut batch.emptied)
        } else {
            made
        };
        self.cancel(batch);
        let empty = candidates
            .into_iter()
            .filter(|&id| self.chunks.get(id).used == 0);
        let buffers: Vec<_> = empty
            .collect::<Vec<_>>()
            .into_iter()
            .map(|id| self.chunks.remove(id))
            .collect();
        self.ledger.release_buffers(buffers, &mut self.storage);
        self.poll();
        outcome
    }

    /// Makes the batch's new chunks, and reserves the targets in them.
    fn make_targets(&mut self, batch: &mut Batch, made: &mut Vec<ChunkId>) -> Result<bool, Error> {
        let mut holes = Vec::new();
        for new in &batch.new_chunks {
            let is_own = self.is_own_size(new.size, new.class);
            let hole = match self.create(new.size, new.class, is_own) {
                Ok(Some(hole)) => hole,
                Ok(None) | Err(Error::TooLarge { .. }) => return Ok(false),
                Err(error) => return Err(error),
            };
            made.push(self.chunks.id_of(hole));
            holes.push(Some(hole));
        }
        for Move { tenant, target, .. } in &mut batch.moves {
            if let Target::NewChunk(index) = *target {
                let hole = holes[index].expect("a new chunk has room for its blocks");
                let site = self.chunks.take(hole, tenant.size, tenant.align);
                holes[index] = self
                    .chunks
                    .placement(site.class)
                    .above(site.interval)
                    .map(|interval| Site { interval, ..site });
                *target = Target::Reserved(site, Mark::OPEN);
            }
        }
        Ok(true)
    }

    /// Runs the protocol. The moves that it leaves in the batch are to be cancelled.
    fn copy(&mut self, batch: &mut Batch) -> Result<(), IoError> {
        self.ledger.counts.barriers += 1;
        self.storage.relocation_barrier()?;
        self.ledger.timeline.pass_all();
        if batch.moves.is_empty() {
            return Ok(());
        }
        let ends = |planned: &Move| {
            [planned.source, planned.site()]
                .map(|site| self.chunks.resolve(site, planned.tenant.size))
        };
        let copies: Vec<_> = batch.moves.iter().map(ends).collect();
        let queued = self
            .storage
            .relocation_copy_batch(copies.iter().map(|[from, to]| (from, to)));
        if let Err(error) = self.storage.relocation_complete() {
            batch
                .moves
                .drain(..)
                .for_each(|planned| self.quarantine(planned));
            return Err(error);
        }
        queued?;
        for planned in batch.moves.drain(..) {
            self.chunks.vacate(planned.source, Mark::OPEN);
            self.chunks.occupy(planned.site(), planned.tenant);
            self.ledger.set_site(planned.tenant.block, planned.site());
            self.ledger.counts.moved_bytes += planned.tenant.size;
        }
        Ok(())
    }

    fn quarantine(&mut self, planned: Move) {
        let Move { source, tenant, .. } = planned;
        self.chunks.occupy(planned.site(), tenant);
        self.quarantine.targets.push(planned.site());
        self.quarantine
            .sources
            .insert((source.class, source.interval.index()), (source, None));
        self.ledger.counts.quarantined_bytes += 2 * tenant.size;
    }

    /// Waits again for the copies of a failed relocation, if there was one.
    pub(super) fn lift_quarantine(&mut self) -> Result<(), IoError> {
        if self.quarantine.is_empty() {
            return Ok(());
        }
        self.storage.relocation_complete()?;
        let Quarantine { sources, targets } = core::mem::take(&mut self.quarantine);
        let freed = sources
            .into_values()
            .filter_map(|(site, freed)| Some((site, freed?)));
        for (site, mark) in freed.chain(targets.into_iter().map(|site| (site, Mark::OPEN))) {
            self.chunks.vacate(site, self.ledger.timeline.refresh(mark));
        }
        self.ledger.counts.quarantined_bytes = 0;
        Ok(())
    }
}

impl Move {
    fn site(&self) -> Site {
        match self.target {
            Target::Reserved(site, _) => site,
            Target::NewChunk(_) => unreachable!("every target is reserved before the barrier"),
        }
    }
}
