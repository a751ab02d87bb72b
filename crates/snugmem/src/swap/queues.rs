//! How far each stream's launches have come.
//!
//! A launch is known by the work that had been queued, on all streams, when its pass ended. A fence
//! that is recorded afterwards follows it.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;

use super::Work;
use super::slot::Slot;
use crate::storage::{Fence, Progress, Stream};

/// A stream keeps this many fences. Nobody asks about them while there is room, and the later ones
/// cover the oldest.
const MOST_FENCES: usize = 256;

#[derive(Debug, Default)]
struct Queue {
    /// Its last launch, the last that a fence follows, and the last that has finished.
    queued: Work,
    fenced: Work,
    finished: Work,
    /// Oldest first.
    fences: VecDeque<(Work, Arc<dyn Fence>)>,
}

/// The last launch of each stream that used a slot, and may not have finished. Most slots have one
/// stream, and then this takes nothing from the heap.
#[derive(Debug, Default)]
pub(super) struct Uses {
    newest: (Stream, Work),
    others: Vec<(Stream, Work)>,
}

impl Uses {
    pub fn add(&mut self, launch: (Stream, Work)) {
        let old = mem::replace(&mut self.newest, launch);
        if old.0 != launch.0 {
            self.others.retain(|it| it.0 != launch.0);
            self.others.extend((old.1 > 0).then_some(old));
        }
    }

    pub fn forget_finished(&mut self, queues: &Queues) {
        self.others.retain(|it| queues.is_unfinished(it));
    }

    fn all(&self) -> impl Iterator<Item = &(Stream, Work)> {
        self.others.iter().chain([&self.newest])
    }
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    /// A stream is here if and only if it has a launch that is not known to have finished.
    queues: BTreeMap<Stream, Queue>,
    /// The last launch of all.
    pub now: Work,
    /// The last that is known to have finished.
    reached: Work,
}

impl Queues {
    /// Notes a launch, and returns the work on its stream that no fence follows.
    pub fn add(&mut self, stream: Stream, work: Work) -> Work {
        let queue = self.queues.entry(stream).or_insert_with(|| Queue {
            fenced: self.now,
            finished: self.now,
            ..Queue::default()
        });
        self.now += work;
        queue.queued = self.now;
        queue.queued - queue.fenced
    }

    pub fn len(&self) -> usize {
        self.queues.len()
    }

    pub fn last_unfinished(&self, stream: Stream) -> Option<(Stream, Work)> {
        Some((stream, self.queues.get(&stream)?.queued))
    }

    pub fn is_unfinished(&self, &(stream, launch): &(Stream, Work)) -> bool {
        (self.queues.get(&stream)).is_some_and(|queue| launch > queue.finished)
    }

    /// Whether no pass holds a slot, and no launch may still be using it.
    pub fn is_quiet(&self, slot: &Slot) -> bool {
        slot.holds == 0 && self.has_finished(slot)
    }

    pub fn has_finished(&self, slot: &Slot) -> bool {
        !slot.uses.all().any(|launch| self.is_unfinished(launch))
    }

    /// About how much work the device must do before a slot's launches have finished.
    pub fn wait_for(&self, slot: &Slot) -> Work {
        let wait = |(stream, launch): &(Stream, Work)| {
            (self.queues.get(stream)).map_or(0, |queue| launch.saturating_sub(queue.finished))
        };
        slot.uses.all().map(wait).max().unwrap_or(0)
    }

    /// A number that grows as work is queued, and again as it finishes.
    pub fn advance(&self) -> Work {
        self.now + self.reached
    }

    /// The work by which the device is behind the host.
    pub fn lag(&self) -> Work {
        self.now - self.reached
    }

    /// The streams with launches that no fence follows, each with the last of them.
    pub fn unfenced(&self) -> Vec<(Stream, Work)> {
        let behind = self.queues.iter().filter(|(_, it)| it.fenced < it.queued);
        behind.map(|(&stream, it)| (stream, it.queued)).collect()
    }

    /// Takes in a fence that was recorded after `launch`.
    pub fn add_fence(&mut self, stream: Stream, launch: Work, progress: &Progress) {
        match (progress, self.queues.get_mut(&stream)) {
            (Progress::Idle, _) => self.finish(stream, launch),
            (Progress::Busy(fence), Some(queue)) if launch > queue.fenced => {
                queue.fenced = launch;
                if queue.fences.len() == MOST_FENCES {
                    queue.fences.pop_front();
                }
                queue.fences.push_back((launch, Arc::clone(fence)));
            }
            _ => {}
        }
    }

    pub fn has_fences(&self) -> bool {
        self.queues.values().any(|it| !it.fences.is_empty())
    }

    /// The oldest fence of each stream that has one.
    pub fn oldest_fences(&self) -> Vec<(Stream, Work, Arc<dyn Fence>)> {
        let oldest = |(&stream, queue): (&Stream, &Queue)| {
            let (launch, fence) = queue.fences.front()?;
            Some((stream, *launch, Arc::clone(fence)))
        };
        self.queues.iter().filter_map(oldest).collect()
    }

    /// Notes that the launches of `stream` have finished, up to this one.
    pub fn finish(&mut self, stream: Stream, launch: Work) {
        let Some(queue) = self.queues.get_mut(&stream) else {
            return;
        };
        queue.finished = queue.finished.max(launch);
        queue.fenced = queue.fenced.max(launch);
        while queue.fences.pop_front_if(|it| it.0 <= launch).is_some() {}
        if queue.finished >= queue.queued {
            self.queues.remove(&stream);
        }
        self.reached = self.reached.max(launch);
    }

    /// Notes that the whole device has been waited for.
    pub fn finish_all(&mut self) {
        self.queues.clear();
        self.reached = self.now;
    }
}
