//! Planning a batch of moves. A plan reserves holes, and gives them back if it is cancelled.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::chunks::{ChunkId, Class, Sharing, Site, Tenant};
use super::fit::Fit;
use super::{Chunked, Want};
use crate::placement::{Lane, Mark, align_up};
use crate::pool::MemoryLock;
use crate::storage::ComputeStorage;

/// How many of the cheapest windows are tried.
const WINDOWS_TRIED: usize = 4;

/// Moves that can run at once: each target is a hole, so no copy touches another's range.
#[derive(Debug, Default)]
pub(super) struct Batch {
    pub(super) moves: Vec<Move>,
    /// The chunks to make, for the blocks that fit in no hole.
    pub(super) new_chunks: Vec<NewChunk>,
    /// Holes that must not become targets, with the marks to restore them with.
    pub(super) set_aside: Vec<(Site, Mark)>,
    /// The chunks that the moves leave empty.
    pub(super) emptied: Vec<ChunkId>,
    pub(super) moved_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub(super) source: Site,
    pub(super) tenant: Tenant,
    pub(super) target: Target,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    /// Taken from a hole that had this mark.
    Reserved(Site, Mark),
    /// After the earlier moves to this new chunk.
    NewChunk(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NewChunk {
    pub(super) class: Class,
    pub(super) size: u64,
    filled: u64,
}

/// What an evacuation is for.
#[derive(Debug)]
pub(super) struct Goal {
    /// The lane whose holes can be targets, beside the open ones.
    pub(super) lane: Lane,
    /// Stop once this many bytes can be given back.
    pub(super) enough: u64,
    /// Do nothing unless more than this many can.
    pub(super) worthwhile: u64,
    /// The most bytes of new chunks.
    pub(super) room: u64,
    /// The most bytes to move.
    pub(super) budget: u64,
}

impl Batch {
    pub(super) fn new_bytes(&self) -> u64 {
        self.new_chunks.iter().map(|chunk| chunk.size).sum()
    }
}

impl<S: ComputeStorage> Chunked<S> {
    /// Plans to clear a run of one chunk for `want`, moving as few bytes as it can.
    pub(super) fn plan_window(
        &mut self,
        want: &Want,
        lock: Option<&MemoryLock>,
        room: u64,
    ) -> Option<Batch> {
        if self.chunks.sharing == Sharing::Nowhere
            || self.held() - self.chunks.used + room < want.size
        {
            return None;
        }
        let is_locked = |id| lock.is_some_and(|lock| lock.is_locked(id));
        let usable = self
            .chunks
            .iter()
            .filter(|(_, c)| c.size >= want.size && !is_locked(&c.buffer.id));
        let mut windows: Vec<_> = usable
            .filter_map(|(id, _)| Some((self.cheapest_window(id, want)?.0, id)))
            .collect();
        windows.sort_by_key(|&(cost, _)| cost);
        windows.into_iter().take(WINDOWS_TRIED).find_map(|(_, id)| {
            // Cancelling a plan can merge holes, so intervals found before it are out of date.
            let (_, sites) = self.cheapest_window(id, want)?;
            let mut batch = Batch::default();
            let tenants = self.close(&sites, &mut batch);
            if self.plan_moves(tenants, want.lane, &mut batch) <= room {
                return Some(batch);
            }
            self.cancel(batch);
            None
        })
    }

    /// The run of intervals that has room for `want` and the fewest bytes to move, and that number.
    fn cheapest_window(&self, id: ChunkId, want: &Want) -> Option<(u64, Vec<Site>)> {
        let sites: Vec<Site> = self.chunks.sites(id).collect();
        let cost_of = |site| self.chunks.tenant(site).map_or(0, |tenant| tenant.size);
        let has_room = |first: usize, last: usize| {
            let start = align_up(self.chunks.interval(sites[first]).offset, want.align);
            start.is_some_and(|start| {
                self.chunks
                    .interval(sites[last])
                    .end()
                    .saturating_sub(start)
                    >= want.size
            })
        };
        let (mut first, mut cost) = (0, 0);
        let mut best: Option<(u64, usize, usize)> = None;
        for (last, &site) in sites.iter().enumerate() {
            if site.class != want.class || !self.can_clear(site) {
                (first, cost) = (last + 1, 0);
                continue;
            }
            cost += cost_of(site);
            while first <= last && has_room(first, last) {
                // Moving as much as the request only moves the problem.
                if cost < best.map_or(want.size, |(least, ..)| least) {
                    best = Some((cost, first, last));
                }
                cost -= cost_of(sites[first]);
                first += 1;
            }
        }
        best.map(|(cost, first, last)| (cost, sites[first..=last].to_vec()))
    }

    /// Plans to empty the sparsest chunks, which gives back the most for each byte moved.
    pub(super) fn plan_evacuation(&mut self, goal: &Goal) -> Option<Batch> {
        // A chunk with more in it than there is room for must count on holes, and they may not fit.
        let hopeful = self.plan_emptying(self.victims(goal, true), goal);
        hopeful.or_else(|| self.plan_emptying(self.victims(goal, false), goal))
    }

    fn plan_emptying(&mut self, victims: Vec<ChunkId>, goal: &Goal) -> Option<Batch> {
        let mut batch = Batch::default();
        // All are closed first, so that none is filled with another's blocks.
        let victims: Vec<_> = victims
            .into_iter()
            .map(|id| {
                let sites: Vec<Site> = self.chunks.sites(id).collect();
                (id, self.close(&sites, &mut batch))
            })
            .collect();
        let (mut freed, mut gain) = (0u64, 0);
        for (id, tenants) in victims {
            let chunk = self.chunks.get(id);
            let size = chunk.size;
            if gain >= goal.enough || chunk.used > goal.budget - batch.moved_bytes {
                continue;
            }
            let (moves, new_chunks) = (batch.moves.len(), batch.new_chunks.clone());
            let new_bytes = self.plan_moves(tenants, goal.lane, &mut batch);
            // When every byte counts, little chunks are merged for the sake of their rounding.
            let least_gain =
                u64::from(goal.worthwhile > 0 || size >= self.shared_size(Class::Large) / 2);
            if new_bytes <= goal.room && freed + size >= new_bytes + gain + least_gain {
                freed += size;
                gain = freed - new_bytes;
                batch.emptied.push(id);
            } else {
                self.unplan(&mut batch, moves);
                batch.new_chunks = new_chunks;
            }
        }
        if gain > goal.worthwhile {
            return Some(batch);
        }
        self.cancel(batch);
        None
    }

    /// The chunks worth emptying for `goal`, sparsest first.
    fn victims(&self, goal: &Goal, counts_on_holes: bool) -> Vec<ChunkId> {
        let mut sparse: Vec<_> = self
            .chunks
            .iter()
            .filter(|(_, chunk)| chunk.used < chunk.size)
            .collect();
        sparse.sort_by_key(|(_, chunk)| (u128::from(chunk.used) << 32) / u128::from(chunk.size));
        let holes: u64 = sparse
            .iter()
            .map(|(_, chunk)| chunk.size - chunk.used)
            .sum();
        let (mut waste, mut victims) = (0, Vec::new());
        for (id, chunk) in sparse {
            let own_holes = chunk.size - chunk.used;
            let other_holes = if counts_on_holes {
                holes - waste - own_holes
            } else {
                0
            };
            let could_go =
                chunk.used <= goal.budget && chunk.used <= goal.room.saturating_add(other_holes);
            let would_gain = counts_on_holes || self.rounded(chunk.used) < chunk.size;
            if waste < goal.enough
                && would_gain
                && could_go
                && self.chunks.sites(id).all(|site| self.can_clear(site))
            {
                waste += own_holes;
                victims.push(id);
            }
        }
        victims
    }

    /// Whether an interval is a hole, or a block that may move.
    fn can_clear(&self, site: Site) -> bool {
        // A storage that rounds up may have let in a block that no new chunk could hold.
        let tenant = self
            .chunks
            .tenant(site)
            .filter(|tenant| tenant.size + self.padding(tenant.align) <= self.largest_chunk());
        self.chunks.interval(site).mark().is_some()
            || tenant.is_some_and(|tenant| !self.ledger.is_pinned(tenant.block))
    }

    /// Sets aside the holes among `sites`, and returns the blocks, the largest first.
    fn close(&mut self, sites: &[Site], batch: &mut Batch) -> Vec<(Site, Tenant)> {
        let mut tenants = Vec::new();
        for &site in sites {
            match self.chunks.tenant(site) {
                Some(tenant) => tenants.push((site, tenant)),
                None => batch.set_aside.push((site, self.chunks.set_aside(site))),
            }
        }
        tenants.sort_by_key(|(_, tenant)| Reverse(tenant.size));
        tenants
    }

    /// Finds each block a target, and returns the size of all the batch's new chunks.
    fn plan_moves(&mut self, tenants: Vec<(Site, Tenant)>, lane: Lane, batch: &mut Batch) -> u64 {
        for (source, tenant) in tenants {
            let class = Class::of(tenant.size);
            let hole = self
                .chunks
                .placement(class)
                .best_fit(lane, tenant.size, tenant.align);
            let target = match hole.map(|interval| Site { class, interval }) {
                Some(hole) if self.fit(hole, tenant.size) == Fit::Good => {
                    let mark = self
                        .chunks
                        .interval(hole)
                        .mark()
                        .expect("a hole has a mark");
                    Target::Reserved(self.chunks.take(hole, tenant.size, tenant.align), mark)
                }
                _ => Target::NewChunk(self.pack(tenant, &mut batch.new_chunks)),
            };
            batch.moved_bytes += tenant.size;
            batch.moves.push(Move {
                source,
                tenant,
                target,
            });
        }
        batch.new_bytes()
    }

    /// Adds a block to the last new chunk of its class, or starts another. Returns which.
    fn pack(&self, tenant: Tenant, new_chunks: &mut Vec<NewChunk>) -> usize {
        let class = Class::of(tenant.size);
        let size = tenant.size + self.padding(tenant.align);
        let most = self.shared_size(class).min(self.largest_chunk());
        if let Some(at) = new_chunks.iter().rposition(|chunk| chunk.class == class)
            && (self.chunks.sharing == Sharing::Everywhere
                || !self.is_own_size(new_chunks[at].size, class))
            && let filled = new_chunks[at].filled.next_multiple_of(tenant.align) + size
            && filled <= most.max(new_chunks[at].size)
        {
            new_chunks[at] = NewChunk {
                class,
                size: self.rounded(filled),
                filled,
            };
            return at;
        }
        new_chunks.push(NewChunk {
            class,
            size: self.rounded(size),
            filled: size,
        });
        new_chunks.len() - 1
    }

    /// Takes back the moves after the first `kept`.
    fn unplan(&mut self, batch: &mut Batch, kept: usize) {
        for planned in batch.moves.drain(kept..).rev() {
            batch.moved_bytes -= planned.tenant.size;
            if let Target::Reserved(site, mark) = planned.target {
                self.chunks
                    .restore(site, self.ledger.timeline.refresh(mark));
            }
        }
    }

    /// Gives up what a batch still reserves.
    pub(super) fn cancel(&mut self, mut batch: Batch) {
        self.unplan(&mut batch, 0);
        for (site, mark) in batch.set_aside {
            self.chunks
                .restore(site, self.ledger.timeline.refresh(mark));
        }
    }
}
