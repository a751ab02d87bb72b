//! What the pool asks of swap: blocks, frames, and sleep. Frames are made only in these calls.

mod sleep;

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;
use core::ops::Range;
use std::process;
use std::thread::JoinHandle;

use super::backlog::Change;
use super::fences::{fence_tails, poll_fences};
use super::gate::Gate;
use super::memory::{Numbered, Side};
use super::mover::Step;
use super::slot::{Place, Slot, SlotId, slots_of};
use super::state::{Claim, Counts, State};
use super::table::{Footing, Table};
use super::threads::{Setup, Shared, lock, try_lock};
use super::{Set, Work};
use crate::storage::{Fence, IoError, Progress, StorageId, Stream, VirtualMemory};

/// A device that had no room is asked again after this many blocks that could have used it.
const ASKED_EVERY: u32 = 64;

pub(crate) struct Pager {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// A forked child has none of the threads.
    process: u32,
    /// The blocks to go until the device is asked for room again.
    until_asking: u32,
    /// The last launch at the last sweep.
    swept_at: Work,
    /// Slots that were mapped after so many unmaps. Reading this takes no lock.
    mapped: Option<(Set<SlotId>, u64)>,
}

/// The pages that there are, and how they are used. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    pub counts: Counts,
    pub held: u64,
    pub host: u64,
    pub occupied: u64,
    pub swapped: u64,
    pub peak_swapped: u64,
    pub sleeping: u64,
}

/// Frames that the pool waits to get back.
struct Debt(Arc<Shared>);

impl Pager {
    pub fn start<D: VirtualMemory + 'static>(device: &D, setup: Setup) -> Result<Self, IoError> {
        let mut pager = Self {
            shared: Arc::new(Shared::new(Box::new(Numbered::new(device)?), setup)),
            threads: Vec::new(),
            process: process::id(),
            until_asking: 0,
            swept_at: 0,
            mapped: None,
        };
        for which in (0..2).filter(|_| pager.shared.setup.clock.is_none()) {
            pager.threads.push(pager.shared.spawn(which)?);
        }
        Ok(pager)
    }

    pub fn gate(&self) -> Gate {
        Gate(Arc::clone(&self.shared))
    }

    pub fn page(&self) -> u64 {
        self.shared.setup.page
    }

    pub fn allowance(&self) -> u64 {
        self.shared.setup.allowance
    }

    /// The host memory that the machine could still give.
    pub fn host_room(&self) -> u64 {
        self.shared.host_pages_on_offer() * self.page()
    }

    pub fn figures(&self) -> Figures {
        let (State { table, counts, .. }, page) = (&*self.shared.lock(), self.page());
        Figures {
            counts: *counts,
            held: table.frames.count * page,
            host: table.host_pages.count * page,
            occupied: table.occupied * page,
            swapped: table.swapped * page,
            peak_swapped: table.peak_swapped * page,
            sleeping: table.sleeping * page,
        }
    }

    /// Reserves addresses for blocks, which begin where a slot does.
    pub fn reserve(&self, bytes: u64) -> Result<(Range<u64>, (u64, StorageId)), IoError> {
        let (bytes, page) = (bytes.next_multiple_of(self.page()), self.page());
        let (address, id) = self.shared.memory.reserve(bytes + page)?;
        let start = address.next_multiple_of(page);
        Ok((start..start + bytes, (address, id)))
    }

    pub fn grant_access(&self, peer: usize) -> Result<(), IoError> {
        self.shared.memory.grant_access(peer)
    }

    /// Lets `look` read the slots, which cannot change meanwhile.
    pub fn survey<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        let State { table, queues, .. } = &mut *self.shared.lock();
        table
            .barred
            .retain(|_, launch| queues.is_unfinished(launch));
        look(table)
    }

    /// Some of the slots that are mapped, if a block there can go into the backlog.
    pub fn mapped_slots(&self) -> Option<&Set<SlotId>> {
        let (slots, unmaps) = self.mapped.as_ref()?;
        (self.shared.with_backlog(|it| it.takes_blocks(*unmaps))).then_some(slots)
    }

    /// Admits a block within those, and says whether it still could.
    pub fn add_block_quickly(&self, addresses: Range<u64>) -> bool {
        let add = |&(_, unmaps): &_| self.shared.with_backlog(|it| it.add(addresses, unmaps));
        self.mapped.as_ref().is_some_and(add)
    }

    /// Admits a block. The device gives frames for it, up to `room` bytes, and the host the rest.
    /// Until the device is short, it is mapped at once.
    pub fn add_block(&mut self, addresses: &Range<u64>, room: u64) -> Result<(), IoError> {
        let mut state = self.shared.lock();
        let slots = slots_of(addresses, self.page()).map(|id| state.table.get(id));
        let (mut new, mut bare) = (0, 0);
        for slot in slots {
            new += u64::from(slot.is_none_or(|it| it.live == 0));
            bare += u64::from(slot.is_none_or(|it| it.frame.is_none()));
        }
        let frames = bare.saturating_sub(state.table.frames.spare.len() as u64);
        if frames > 0 || state.lacking(new) > 0 {
            drop(state);
            self.admit(new, frames, room)?;
            state = self.shared.lock();
        }
        state.add_block(addresses, false);
        self.shared.wake_if_due(&state);
        let claim = state.bare_claim(addresses);
        if !state.is_mapped(&claim) {
            state.watch = None;
            drop(state);
            let is_mapped = self.map_now(claim);
            state = self.shared.lock();
            state
                .newborn
                .extend((!is_mapped).then_some((addresses.start, addresses.end)));
        }
        if state.permit().is_some() {
            let (table, unmaps) = (&state.table, state.unmaps_begun);
            let is_mapped = |&id: &SlotId| table.footing(id, false) == Footing::Mapped;
            self.mapped.take_if(|it| it.1 != unmaps);
            let all = || {
                (
                    table.slots().map(|it| it.0).filter(is_mapped).collect(),
                    unmaps,
                )
            };
            let (mapped, _) = self.mapped.get_or_insert_with(all);
            mapped.extend(slots_of(addresses, table.page).filter(is_mapped));
        }
        Ok(())
    }

    /// Notes a block that has the pool's ordinary pages.
    pub fn add_small_block(&self, addresses: &Range<u64>) {
        self.shared.make(Change::AddedSmall(addresses.clone()));
    }

    /// `stream` is the block's own, if work on it may be unfinished.
    pub fn remove_block(&self, address: u64, is_frozen: bool, stream: Option<Stream>) {
        self.shared
            .make(Change::Removed(address, is_frozen, stream));
    }

    /// Drops the contents of the blocks that were freed in a frozen space.
    pub fn thaw(&self, space: &Range<u64>) {
        let state = &mut *self.shared.lock();
        let slots = state.table.thaw(space);
        state.banish_empty_in_place(slots);
    }

    /// Begins to give back `bytes` of frames, or as many as the host can make up for. The fence
    /// passes when they have gone. `None` if none can go.
    pub fn borrow_back(&mut self, bytes: u64) -> Option<Arc<dyn Fence>> {
        let (shared, most) = (&self.shared, self.shared.most_host_pages());
        let state = shared.lock();
        let held = state
            .table
            .slots()
            .filter(|it| it.1.holds > 0 && it.1.frame.is_some());
        let free = state.table.frames.count - held.count() as u64;
        let frames = bytes.div_ceil(self.page()).min(free);
        drop(state);
        let is_short = |State { table, .. }: &State| {
            table.pages_lacking(0, frames) > 0 && table.host_pages.count < most
        };
        while shared.pin(is_short) == Ok(true) {}
        let state = &mut *shared.lock();
        let frames = (1..=frames).rfind(|&it| state.table.pages_lacking(0, it) == 0)?;
        state.owe(frames);
        shared.wake_threads(state);
        self.until_asking = ASKED_EVERY;
        Some(Arc::new(Debt(Arc::clone(shared))))
    }

    /// Makes frames for swapped slots, up to `room` bytes, if the device has come to have them.
    pub fn regain(&mut self, room: u64) -> Result<(), IoError> {
        let state = self.shared.lock();
        let frames = state
            .table
            .occupied
            .saturating_sub(state.table.frames.count);
        let frames = if state.owed_frames > 0 { 0 } else { frames };
        drop(state);
        self.until_asking = 0;
        self.admit(0, frames, room)
    }

    /// Gives back up to `bytes` of the frames that no block has, and whose launches have finished.
    /// The `spared` slots keep theirs.
    pub fn trim(&mut self, bytes: u64, spared: &BTreeSet<SlotId>) -> Result<(), IoError> {
        self.release_idle(bytes / self.page(), spared)?;
        let state = &mut *self.shared.lock();
        state.is_pressed &= state.table.swapped > 0 || state.awaited() > 0;
        self.until_asking = 0;
        Ok(())
    }

    /// Gives them all back, unless a job that is short of frames has run since the last sweep.
    pub fn sweep(&mut self, spared: &BTreeSet<SlotId>) -> Result<(), IoError> {
        let state = self.shared.lock();
        let since = mem::replace(&mut self.swept_at, state.queues.now);
        let is_busy = state.is_pressed && since != self.swept_at;
        drop(state);
        self.release_idle(if is_busy { 0 } else { u64::MAX }, spared)
    }

    /// Gives back the host pages that the blocks can do without.
    pub fn trim_host(&self) -> Result<(), IoError> {
        let _mover = lock(&self.shared.mover);
        loop {
            let mut state = self.shared.lock();
            state.is_host_full = true;
            let owed = state.owed_frames;
            let Some(page) = state.table.take_needless_host_page(owed) else {
                return Ok(());
            };
            drop(state);
            let released = self.shared.memory.release(page);
            released.inspect_err(|_| self.shared.lock().table.host_pages.add(page))?;
        }
    }

    /// Notes that the whole device has been waited for, and drops every fence.
    pub fn note_all_finished(&self) -> Result<(), IoError> {
        self.shared.lock().queues.finish_all();
        let mut mover = lock(&self.shared.mover);
        mover.finish_copies(&self.shared)
    }

    /// Ends its threads, so that no more driver calls come from them. Gates go on working.
    pub fn stop(&mut self) {
        self.shared.stop();
        for thread in self.threads.drain(..) {
            match self.process == process::id() {
                // It fails only if the thread has ended with a panic of the device's.
                true => _ = thread.join(),
                false => mem::forget(thread),
            }
        }
    }

    /// Ends it, and leaves its memory as it is, for work that may still be running.
    pub fn leak(mut self) {
        self.stop();
        mem::forget(self);
    }

    pub fn check_invariants(&self) {
        let _mover = lock(&self.shared.mover);
        self.shared.lock().check_invariants();
    }

    /// Makes up to `frames` frames, and then the host pages that `new` more slots still lack.
    fn admit(&mut self, new: u64, frames: u64, room: u64) -> Result<(), IoError> {
        let (shared, page) = (&self.shared, self.page());
        let state = shared.lock();
        let lacking = state.lacking(new);
        // With a frame for each slot, no page is needed to exchange them through.
        let frameless = state.table.frames_lacking(new, state.owed_frames);
        drop(state);
        let mut frames = frames.max(lacking.min(frameless)).min(room / page);
        if lacking == 0 && self.until_asking > 0 {
            (frames, self.until_asking) = (0, self.until_asking - 1);
        } else if frames > 0 {
            let free = shared.memory.available(Side::Device);
            let on_offer = free.saturating_sub(shared.setup.headroom) / page;
            self.until_asking = if on_offer < frames { ASKED_EVERY } else { 0 };
            frames = frames.min(on_offer);
        }
        let (full, most) = (
            IoError::OutOfMemory { size: page },
            shared.most_host_pages(),
        );
        let unpinned = most.saturating_sub(shared.lock().table.host_pages.count);
        if lacking > frames + unpinned + 1 {
            return Err(full);
        }
        for _ in 0..frames {
            match shared.memory.create(Side::Device, page) {
                Ok(frame) => shared.lock().table.frames.add(frame),
                Err(IoError::OutOfMemory { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        let is_short = |it: &State| it.lacking(new) > 0 && it.table.host_pages.count < most;
        while shared.pin(is_short)? {}
        (shared.lock().lacking(new) == 0).then_some(()).ok_or(full)
    }

    /// Maps a new block if that needs no eviction, and says whether it did.
    fn map_now(&self, mut claim: Claim) -> bool {
        let Some(_turn) = try_lock(&self.shared.turn) else {
            return false;
        };
        let mut state = self.shared.lock();
        let bare = claim
            .slots
            .iter()
            .filter(|&&id| state.table[id].frame.is_none());
        if state.is_pressed || bare.count() > state.table.frames.spare.len() {
            return false;
        }
        state.demand(&mut claim, false);
        drop(state);
        // After a failure, the first launch makes the call again.
        let is_mapped = self.shared.drive(State::is_served) == Ok(true);
        let state = &mut *self.shared.lock();
        state.demand = Default::default();
        state.release(&claim, None);
        is_mapped
    }

    /// Gives back up to `most` frames that are spare, or whose slots are empty and not `spared`.
    fn release_idle(&self, most: u64, spared: &BTreeSet<SlotId>) -> Result<(), IoError> {
        let shared = &self.shared;
        let is_idle = |(id, slot): (SlotId, &Slot)| {
            slot.place == Place::Mapped && slot.live == 0 && !spared.contains(&id)
        };
        let state = shared.lock();
        if most == 0 || state.table.frames.spare.is_empty() && !state.table.slots().any(is_idle) {
            return Ok(());
        }
        drop(state);
        fence_tails(shared)?;
        poll_fences(shared)?;
        let mut mover = lock(&shared.mover);
        let state = shared.lock();
        let idle = state
            .table
            .slots()
            .filter(|&it| is_idle(it) && state.queues.is_quiet(it.1));
        let mut idle = Vec::from_iter(idle.map(|(id, _)| id));
        idle.sort_unstable();
        drop(state);
        for _ in 0..most {
            if !mover.release_idle_frame(&mut idle, shared)? {
                break;
            }
        }
        Ok(())
    }

    /// Waits for all work, and gives back every page.
    fn release_all(&self) -> Result<(), IoError> {
        let (memory, page) = (&self.shared.memory, self.page());
        if self.shared.lock().queues.len() > 0
            && let progress = memory.record(None)?
        {
            match progress {
                Progress::Busy(fence) => fence.wait()?,
                Progress::Idle => {}
                Progress::Capturing => return Err(IoError::Unsupported("a wait in a capture")),
            }
        }
        self.note_all_finished()?;
        let table = &self.shared.lock().table;
        for (id, _) in table.slots().filter(|it| it.1.is_mapped()) {
            memory.unmap(id * page, page)?;
        }
        table.pages().try_for_each(|page| memory.release(page))
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.stop();
        // A leak is better than taking memory from under running work.
        if self.process != process::id() || self.release_all().is_err() {
            self.shared.memory.leak();
        }
    }
}

impl Gate {
    /// Takes one of the mover's steps, for the owner of a [`Clock`](super::Clock), and says whether
    /// it did anything.
    ///
    /// # Errors
    ///
    /// When the driver fails.
    pub fn step(&self) -> Result<bool, IoError> {
        // The pager's thread would not have been woken yet.
        let is_early = self.0.with_backlog(|it| it.notes.len() > 0 && !it.is_due());
        Ok(!is_early && self.0.step(&mut lock(&self.0.mover))? == Step::Worked)
    }
}

impl Fence for Debt {
    fn has_passed(&self) -> Result<bool, IoError> {
        Ok(self.0.lock().owed_frames == 0)
    }

    fn wait(&self) -> Result<(), IoError> {
        let paid = self.0.drive(|state| state.owed_frames == 0);
        if paid != Ok(true) {
            // A frame that is on its way back must count as owed until it has gone.
            let _mover = lock(&self.0.mover);
            self.0.lock().owed_frames = 0;
        }
        let refusal = IoError::Unsupported("an eviction under work that does not finish");
        paid?.then_some(()).ok_or(refusal)
    }
}

impl core::fmt::Debug for Debt {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Debt").finish_non_exhaustive()
    }
}

#[cfg(all(test, feature = "sim"))]
#[test]
fn events_stay_few_for_a_job_that_keeps_asking_for_figures() {
    use super::gate::MOST_EVENTS;

    let page = 2 << 20;
    let setup = Setup {
        page,
        allowance: 8 * page,
        headroom: 0,
        has_device_fences: false,
        clock: None,
    };
    let pager = Pager::start(&crate::sim::SimDevice::new(8 * page), setup).unwrap();
    // The pager's thread may lag, but must not sleep through it all.
    let has_shrunk = (0..100).any(|_| {
        for _ in 0..MOST_EVENTS {
            pager.add_small_block(&(page..page + 512));
            pager.remove_block(page, false, None);
            pager.figures();
        }
        pager.shared.lock().events.len() <= MOST_EVENTS
    });
    assert!(has_shrunk);
}
