//! Carries out demands and plans, one driver call at a time, and never with the state locked.
//!
//! After a call that fails, the slot is where it was and no byte is lost.

mod choice;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem;

use super::fences::{fence_tails, poll_fences};
use super::policy::Plan;
use super::replanner::Replanner;
use super::slot::{PageId, Pieces, Place, Slot, SlotId, bytes_of, runs_of};
use super::threads::{Locked, Shared};
use crate::storage::{Digesting, Digests, IoError, Progress};

/// What one step came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Worked,
    /// There will be more to do when the device has finished something.
    Waiting,
    Idle,
}

/// One driver call.
#[derive(Clone, Copy, Debug)]
enum Job {
    /// It has a frame with its contents, or none and goes in place.
    Map(SlotId),
    Unmap(SlotId),
    Fetch(SlotId),
    Save(SlotId),
    Release(PageId),
}

/// An eviction under way.
struct Departure {
    slot: SlotId,
    /// Until they have come.
    digesting: Option<Box<dyn Digesting>>,
    digests: Option<Box<Digests>>,
    /// The pieces whose copies have been queued, and the last of those.
    copied: Pieces,
    copy: Progress,
}

#[derive(Default)]
pub(super) struct Mover {
    replanner: Replanner,
    plan: Plan,
    arrivals: VecDeque<(SlotId, Progress)>,
    departures: VecDeque<Departure>,
}

fn has_passed(progress: &Progress) -> Result<bool, IoError> {
    match progress {
        Progress::Busy(fence) => fence.has_passed(),
        _ => Ok(true),
    }
}

impl Mover {
    pub fn new(page: u64) -> Self {
        Self {
            replanner: Replanner::new(page),
            ..Self::default()
        }
    }

    fn is_copying(&self) -> bool {
        !self.arrivals.is_empty() || !self.departures.is_empty()
    }

    pub fn step(&mut self, shared: &Shared) -> Result<Step, IoError> {
        if self.end_arrival(shared)? || self.advance_departure(shared)? {
            return Ok(Step::Worked);
        }
        // A plan takes longer than a map does, so a gate does not wait for one that it has no need of.
        let mut state = shared.lock();
        let has_frames = state.needed_frames() <= state.table.frames.spare.len() as u64;
        if has_frames && let Some(job) = self.serve_demand(&mut state) {
            return self.run(job, state, shared).map(|()| Step::Worked);
        }
        // The frames that are waited for may be behind work that no fence follows yet.
        let is_due = state.is_due();
        drop(state);
        if is_due {
            fence_tails(shared)?;
        }
        poll_fences(shared)?;
        self.replanner.think(&mut self.plan, shared);
        let mut state = shared.lock();
        if let Some(job) = self.choose(&mut state) {
            return self.run(job, state, shared).map(|()| Step::Worked);
        }
        let is_due = state.is_due();
        let (is_blocked, has_fences) = (!self.plan.victims.is_empty(), state.queues.has_fences());
        drop(state);
        if is_blocked && !has_fences && fence_tails(shared)? {
            return Ok(Step::Worked);
        }
        Ok(
            match self.is_copying() || is_due || is_blocked && has_fences {
                true => Step::Waiting,
                false => Step::Idle,
            },
        )
    }

    /// Waits for the copies under way, and begins no more.
    pub fn finish_copies(&mut self, shared: &Shared) -> Result<(), IoError> {
        while self.is_copying() {
            if !self.end_arrival(shared)? && !self.advance_departure(shared)? {
                shared.pause(core::time::Duration::ZERO);
            }
        }
        Ok(())
    }

    /// Gives back a spare frame, or that of one of the `empty` slots. Says whether there was one
    /// that the blocks could do without.
    pub fn release_idle_frame(
        &mut self,
        empty: &mut Vec<SlotId>,
        shared: &Shared,
    ) -> Result<bool, IoError> {
        loop {
            let mut state = shared.lock();
            let needed = state.needed_frames();
            let is_unclaimed = state.table.frames.spare.len() as u64 > needed;
            if state.table.pages_lacking(0, needed + 1) > 0 {
                return Ok(false);
            } else if let Some(frame) = state.table.frames.spare.pop_if(|_| is_unclaimed) {
                return self.run(Job::Release(frame), state, shared).map(|()| true);
            }
            let Some(id) = empty.pop() else {
                return Ok(false);
            };
            let is_idle =
                |it: &Slot| it.place == Place::Mapped && it.live == 0 && state.queues.is_quiet(it);
            if state.table.get(id).is_some_and(is_idle) {
                self.run(Job::Unmap(id), state, shared)?;
            }
        }
    }

    fn run(&mut self, job: Job, mut state: Locked<'_>, shared: &Shared) -> Result<(), IoError> {
        let (memory, page) = (&*shared.memory, state.table.page);
        match job {
            Job::Map(id) | Job::Unmap(id) => {
                state.watch = None;
                state.unmaps_begun += u64::from(matches!(job, Job::Unmap(_)));
                let (before, backing) = state.table.change(id, |slot| {
                    let backing = slot.frame.or(slot.copy.as_ref().map(|it| it.page));
                    (mem::replace(&mut slot.place, Place::Changing), backing)
                });
                drop(state);
                let outcome = match job {
                    Job::Map(_) => memory.map(id * page, backing.expect("it was given a page")),
                    _ => memory.unmap(id * page, page),
                };
                let mut state = shared.lock();
                match (&outcome, job) {
                    (Err(_), _) => state.table.change(id, |slot| slot.place = before),
                    (Ok(()), Job::Map(_)) => state.note_mapped(id),
                    (Ok(()), _) => state.note_unmapped(id),
                }
                outcome
            }
            Job::Fetch(id) => {
                let slot = &state.table[id];
                let (pieces, [frame, copy]) = (slot.contents, slot.pages());
                drop(state);
                let outcome = memory.copy(copy, frame, &runs_of(pieces, page));
                let state = &mut *shared.lock();
                let copy = outcome.inspect_err(|_| {
                    state.table.change(id, |slot| slot.place = Place::Standby);
                    if state.table.get(id).is_some_and(|slot| slot.frame.is_some()) {
                        state.table.take_frame(id);
                    }
                })?;
                state.counts.fetched_bytes += bytes_of(pieces, page);
                self.arrivals.push_back((id, copy));
                Ok(())
            }
            Job::Save(slot) => {
                state.table.change(slot, |slot| slot.place = Place::Leaving);
                let [frame, _] = state.table[slot].pages();
                drop(state);
                shared.announce();
                let digesting = memory.digests(frame).inspect_err(|_| {
                    (shared.lock().table).change(slot, |slot| slot.place = Place::Unsaved);
                })?;
                self.departures.push_back(Departure {
                    slot,
                    digesting: Some(digesting),
                    digests: None,
                    copied: 0,
                    copy: Progress::Idle,
                });
                Ok(())
            }
            Job::Release(frame) => {
                drop(state);
                let outcome = memory.release(frame);
                let state = &mut *shared.lock();
                outcome.inspect_err(|_| state.table.frames.spare.push(frame))?;
                state.table.frames.count -= 1;
                state.owed_frames = state.owed_frames.saturating_sub(1);
                Ok(())
            }
        }
    }

    fn end_arrival(&mut self, shared: &Shared) -> Result<bool, IoError> {
        let Some((id, copy)) = self.arrivals.front() else {
            return Ok(false);
        };
        if !has_passed(copy)? {
            return Ok(false);
        }
        let mut state = shared.lock();
        state.table.change(*id, |slot| {
            slot.place = Place::Standby;
            slot.copy.as_mut().expect("it was fetched").saved = slot.contents;
        });
        state.is_stale = true;
        self.arrivals.pop_front();
        Ok(true)
    }

    /// Takes one eviction a step further. What was never saved is copied while it is being hashed,
    /// since the hash may wait for a long kernel.
    fn advance_departure(&mut self, shared: &Shared) -> Result<bool, IoError> {
        for at in 0..self.departures.len() {
            let departure = &mut self.departures[at];
            if let Some(digesting) = &mut departure.digesting {
                departure.digests = digesting.poll()?;
                departure.digesting.take_if(|_| departure.digests.is_some());
            }
            let mut state = shared.lock();
            let (page, slot) = (state.table.page, &state.table[departure.slot]);
            let unsaved = slot.unsaved(departure.digests.as_deref());
            let (pieces, [frame, copy]) = (unsaved & !departure.copied, slot.pages());
            if pieces != 0 {
                drop(state);
                departure.copy = shared.memory.copy(frame, copy, &runs_of(pieces, page))?;
                departure.copied |= pieces;
                shared.lock().counts.evicted_bytes += bytes_of(pieces, page);
                return Ok(true);
            }
            drop(state);
            if departure.digests.is_some() && has_passed(&departure.copy)? {
                let Departure {
                    slot,
                    digests,
                    copied,
                    ..
                } = self.departures.remove(at).expect("it is there");
                state = shared.lock();
                state.table.change(slot, |slot| {
                    let copy = slot.copy.as_mut().expect("it was saved");
                    (copy.saved, copy.digests) = (slot.contents, digests);
                    (slot.place, slot.was_clean) = (Place::Standby, copied == 0);
                });
                state.is_stale = true;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
