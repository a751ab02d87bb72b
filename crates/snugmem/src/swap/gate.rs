//! What a launch goes through.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;
use core::time::Duration;

use super::backlog::{Change, Ticket};
use super::blocks::{Blocks, Named};
use super::state::{Claim, State};
use super::threads::{Locked, Shared, lock};
use super::{BUS_WORK, Work, fences};
use crate::storage::{IoError, Progress, Stream};

/// The unfinished work that is in a gate's way may itself be waiting for the caller. So after this
/// long with no progress, the launch gets its blocks on the host.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// A pager that has no work wakes for this many events, or this many streams, to keep them few.
pub(super) const MOST_EVENTS: usize = 1 << 13;
pub(super) const MOST_QUEUES: usize = 256;

/// Work that is about to be queued. A [`Stream`] converts into one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Launch {
    stream: Stream,
    pub(super) kernel: u64,
    pub(super) is_opaque: bool,
}

impl Launch {
    /// Work on `stream`.
    pub const fn new(stream: Stream) -> Self {
        Self {
            stream,
            kernel: 0,
            is_opaque: false,
        }
    }

    /// Tells its kernel from the others, by any number. That helps the pool to see a job repeat.
    pub const fn kernel(mut self, kernel: u64) -> Self {
        self.kernel = kernel;
        self
    }

    /// Says that it may reach more blocks than it names, by pointers in memory.
    #[doc(hidden)] // For `snugmem-runtime` and `snugmem-trace`. It has no stable interface.
    pub const fn opaque(mut self) -> Self {
        self.is_opaque = true;
        self
    }
}

impl From<Stream> for Launch {
    fn from(stream: Stream) -> Self {
        Self::new(stream)
    }
}

/// The gate of a pool that swaps. It never takes the pool's lock.
#[derive(Clone)]
pub struct Gate(pub(super) Arc<Shared>);

/// Keeps blocks mapped. Queue the work that uses them and then drop this: they stay mapped until
/// that work has finished.
#[must_use = "the blocks may leave the device once this is dropped"]
pub struct Pass<'a> {
    /// `None` in a pool that does not swap.
    open: Option<(&'a Shared, Hold, Stream)>,
}

enum Hold {
    Claim(Claim),
    /// The state has its claim, or will have.
    Ticket(Ticket),
}

#[allow(clippy::missing_errors_doc, reason = "`Pool` has the public forms")]
impl Gate {
    /// Returns when the blocks that `addresses` lie in are mapped.
    pub fn enter(&self, launch: Launch, addresses: &[u64]) -> Result<Pass<'_>, IoError> {
        match self.0.with_backlog(|it| it.enter(launch, addresses)) {
            Some(ticket) => {
                let open = Some((&*self.0, Hold::Ticket(ticket), launch.stream));
                Ok(Pass { open })
            }
            None => self.enter_named(launch, |blocks| blocks.name_around(addresses)),
        }
    }

    /// Returns when the live blocks' bytes within `extents` are mapped, which a graph has captured.
    pub fn enter_extents(
        &self,
        launch: Launch,
        extents: &[Range<u64>],
    ) -> Result<Pass<'_>, IoError> {
        self.enter_named(launch, |blocks| name_extents(extents, blocks))
    }

    fn enter_named(
        &self,
        launch: Launch,
        name: impl FnOnce(&Blocks) -> Vec<Named>,
    ) -> Result<Pass<'_>, IoError> {
        let mut state = self.0.lock();
        let named = name(&state.table.blocks);
        let claim = state.claim(launch, named);
        let hold = Hold::Claim(self.0.hold(claim, state)?);
        let open = Some((&*self.0, hold, launch.stream));
        Ok(Pass { open })
    }

    /// The extents of the blocks that `addresses` lie in, with the freed ones of frozen arenas.
    pub fn blocks_around(&self, addresses: &[u64]) -> Vec<Range<u64>> {
        let named = self.0.lock().table.blocks.name_around(addresses);
        named.into_iter().map(|it| it.extent).collect()
    }

    /// The further blocks that a launch which names `extents` would reach, for one that is captured.
    pub fn reached_from(&self, extents: &[Range<u64>]) -> Vec<Range<u64>> {
        let state = &mut *self.0.lock();
        state.watch = None;
        let State { links, table, .. } = state;
        let mut named = name_extents(extents, &table.blocks);
        links.follow(&mut named, &table.blocks);
        named.drain(extents.len()..).map(|it| it.extent).collect()
    }

    /// Notes that the bytes of `to` now have these `words`, each with its address. Says whether
    /// they are in a block.
    pub fn note_words(&self, to: Range<u64>, words: &[(u64, u64)]) -> bool {
        let state = &mut *self.0.lock();
        state.watch = None;
        let State { links, table, .. } = state;
        let is_ours = table.blocks.around(to.start).is_some();
        is_ours
            .then(|| links.write(to, words, &table.blocks))
            .is_some()
    }

    /// Notes a copy on the device, which may move pointers.
    pub fn note_copy(&self, from: Range<u64>, to: u64) {
        self.0.make(Change::Copied(from, to));
    }

    /// Notes that these bytes have no pointer now.
    pub fn note_plain(&self, to: Range<u64>) {
        self.0.make(Change::Overwritten(to));
    }

    /// Maps the block that `address` lies in, if it is one that swaps, for as long as it lives.
    pub fn keep(&self, address: u64) -> Result<(), IoError> {
        let state = self.0.lock();
        let block = state.table.blocks.around(address);
        let Some((extent, _)) = block.filter(|it| !it.1.is_kept && !it.1.is_small) else {
            return Ok(());
        };
        let claim = self.0.hold(state.bare_claim(&extent), state)?;
        let mut state = self.0.lock();
        state.table.keep(extent.start);
        state.release(&claim, None);
        Ok(())
    }

    /// Runs `work` while swap makes no driver call and has none unfinished.
    pub fn paused<T>(&self, work: impl FnOnce() -> T) -> T {
        let (mut mover, _pinning) = (lock(&self.0.mover), lock(&self.0.pinning));
        // If this fails the context is lost, and runs nothing.
        _ = mover.finish_copies(&self.0);
        work()
    }

    /// Fences the launches so far, while that can still be done: a capture is about to begin.
    pub fn fence(&self) {
        // Without the fence, their blocks only stay longer.
        _ = fences::fence_tails(&self.0);
    }
}

/// The work after which a stream is fenced. A fence for each launch would slow the host, and frames
/// are freed no faster than this.
pub(super) fn fenced_work(page: u64, has_chores: bool) -> Work {
    let a_transfer = page * BUS_WORK;
    if has_chores {
        a_transfer / 2
    } else {
        2 * a_transfer
    }
}

fn name_extents(extents: &[Range<u64>], blocks: &Blocks) -> Vec<Named> {
    (extents.iter().map(|it| blocks.name_extent(it.clone()))).collect()
}

impl Shared {
    pub(super) fn wake_if_due(&self, state: &State) {
        let is_plan_old = state.is_stale && state.queues.advance() >= state.plan_lasts_until;
        let has_work = state.is_pressed && is_plan_old;
        if has_work || state.events.len() > MOST_EVENTS || state.queues.len() > MOST_QUEUES {
            self.wake_threads(state);
        }
    }

    /// Holds the slots of a claim, and waits until they are mapped.
    pub(super) fn hold(&self, mut claim: Claim, mut state: Locked<'_>) -> Result<Claim, IoError> {
        if state.hold_if_mapped(&claim) {
            return Ok(claim);
        }
        drop(state);
        let start = self.now();
        // Two gates that each held some of the frames could wait for each other for ever.
        let _turn = lock(&self.turn);
        let mut is_impatient = false;
        let outcome = loop {
            self.lock().demand(&mut claim, is_impatient);
            let outcome = self.drive(|state| state.is_served());
            let state = &mut *self.lock();
            state.demand = Default::default();
            if outcome == Ok(true) {
                break Ok(claim);
            }
            state.release(&claim, None);
            match outcome {
                Err(error) => break Err(error),
                Ok(_) => is_impatient = true,
            }
        };
        let state = &mut *self.lock();
        if state.is_pressed {
            state.counts.stalled += self.now() - start;
            self.wake_threads(state);
        }
        outcome
    }
}

impl Pass<'_> {
    pub(crate) const FREE: Self = Self { open: None };

    /// Ends it, for work on a stream that the device has no name for. `record` may be asked for a
    /// fence after that work.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn end_with(mut self, record: impl FnOnce() -> Result<Progress, IoError>) {
        self.end(|_, _| record());
    }

    /// Whether the device had no room for all its blocks.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn is_too_wide(&self) -> bool {
        matches!(&self.open, Some((_, Hold::Claim(claim), _)) if claim.is_too_wide)
    }

    /// Ends it, where no work was queued.
    #[doc(hidden)] // For `snugmem-runtime`. It has no stable interface.
    pub fn cancel(mut self) {
        match self.open.take() {
            Some((shared, Hold::Claim(claim), _)) => shared.lock().release(&claim, None),
            Some((shared, Hold::Ticket(ticket), _)) => shared.make(Change::Ended(ticket, None)),
            None => {}
        }
    }

    fn end(&mut self, record: impl FnOnce(&Shared, Stream) -> Result<Progress, IoError>) {
        let (shared, claim, stream) = match self.open.take() {
            Some((shared, Hold::Claim(claim), stream)) => (shared, claim, stream),
            Some((shared, Hold::Ticket(ticket), stream)) => {
                // A fence follows the launches that ended before it was recorded, so it comes second.
                shared.make(Change::Ended(ticket, Some(stream)));
                if ticket.wants_fence {
                    shared.make(Change::Fenced(ticket, stream, record(shared, stream).ok()));
                }
                return;
            }
            None => return,
        };
        let mut state = shared.lock();
        let (unfenced, launch) = (state.add_launch(&claim, stream), state.queues.now);
        if unfenced >= fenced_work(state.table.page, state.is_pressed && state.has_chores) {
            drop(state);
            let progress = record(shared, stream);
            state = shared.lock();
            // If there is none, the mover records one when it needs to.
            if let Ok(progress) = progress {
                state.queues.add_fence(stream, launch, &progress);
            }
            state.is_stale = true;
        }
        shared.wake_if_due(&state);
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.end(|shared, stream| shared.memory.record(Some(stream)));
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").finish_non_exhaustive()
    }
}
