//! The timeline's calls to the driver: recording fences, asking which have passed, and choosing one
//! to wait for.

use alloc::sync::Arc;

use super::{Boundary, Scope, Timeline};
use crate::placement::{Lane, Mark};
use crate::pool::Error;
use crate::storage::{ComputeStorage, Fence, IoError, Progress, Stream};

/// Polling records no more fences on a stream that has this many unfinished.
const MOST_POLLED_FENCES: usize = 64;
/// One request asks about all the unfinished lanes up to this many, and compares as many fences.
const LANES_LOOKED_AT: usize = 64;
/// If there are more, it asks about this many of those that were known to be busy.
const LANES_IN_TURN: usize = 8;

/// A fence to wait for, and the mark that passes with it.
pub(crate) type Awaited = (Arc<dyn Fence>, Mark);

impl Timeline {
    /// Ends the current epoch of `lane` with a fence, if anything carries its mark.
    ///
    /// Where no fence can be had the epoch simply goes on, and a later fence covers its marks.
    pub fn fence(&mut self, lane: Lane, storage: &mut impl ComputeStorage) -> Result<(), IoError> {
        let track = &mut self.tracks[lane.index()];
        let (true, Some(key), Some(fences)) = (track.is_marked, track.key, storage.fences()) else {
            return Ok(());
        };
        self.fence_calls += 1;
        let epoch = track.ended + 1;
        let progress = match key {
            (stream, Scope::Stream) => fences.record(stream),
            (_, Scope::Device) => fences.record_device(),
        };
        match progress? {
            Progress::Capturing => {}
            Progress::Idle => self.pass(Mark { lane, epoch }),
            Progress::Busy(fence) => {
                let freed_bytes = track.end_epoch();
                track.fenced_bytes += freed_bytes;
                let serial = self.fence_calls;
                if track.fences.is_empty() {
                    self.by_oldest_fence.insert(serial, lane);
                }
                self.fence_count += 1;
                track.fences.push_back(Boundary {
                    fence,
                    epoch,
                    serial,
                    freed_bytes,
                });
                self.add_pending(freed_bytes);
            }
        }
        Ok(())
    }

    /// Asks which of the fences of `lane` have passed.
    pub fn query(&mut self, lane: Lane) -> Result<(), IoError> {
        while let Some(oldest) = self.tracks[lane.index()].fences.front() {
            self.fence_calls += 1;
            if !oldest.fence.has_passed()? {
                break;
            }
            self.pass(Mark {
                lane,
                epoch: oldest.epoch,
            });
        }
        Ok(())
    }

    /// Notes that `mark` has passed, and all before it in its lane.
    pub fn pass(&mut self, mark: Mark) {
        let track = &mut self.tracks[mark.lane.index()];
        if mark.epoch > track.ended {
            track.end_epoch();
        }
        track.passed = track.passed.max(mark.epoch);
        while let Some(boundary) = track.fences.pop_front_if(|fence| fence.epoch <= mark.epoch) {
            self.by_oldest_fence.remove(&boundary.serial);
            self.fence_count -= 1;
            track.fenced_bytes -= boundary.freed_bytes;
            self.pending_bytes -= boundary.freed_bytes;
        }
        if let Some(oldest) = track.fences.front() {
            self.by_oldest_fence.insert(oldest.serial, mark.lane);
        }
        while let Some((_, block)) = track.waiters.pop_front_if(|(at, _)| *at <= mark.epoch) {
            self.finished.push(block);
        }
        self.advances.add(mark.lane, self.tracks.len());
    }

    /// Notes that the whole device has been waited for.
    pub fn pass_all(&mut self) {
        self.update(usize::MAX, |timeline, lane| {
            let epoch = timeline.tracks[lane.index()].ended + 1;
            timeline.pass(Mark { lane, epoch });
        });
    }

    /// Brings every unfinished lane up to date. Work that the driver says nothing sure about
    /// stays unfinished, so a failure here matters only to a caller that must wait.
    pub fn poll(&mut self, storage: &mut impl ComputeStorage) {
        self.poll_lanes(usize::MAX, storage);
    }

    /// The same for one request, at a cost that does not grow with the busy streams. It takes the
    /// lanes that have become unfinished since the last poll, and a few of the others in turn.
    ///
    /// With no fence left to wait for, a refusal would be final, so it takes them all.
    pub fn poll_some(&mut self, storage: &mut impl ComputeStorage) {
        match self.fence_count == 0 || self.unfinished.len() <= LANES_LOOKED_AT {
            true => self.poll(storage),
            false => self.poll_lanes(self.unpolled + LANES_IN_TURN, storage),
        }
    }

    fn poll_lanes(&mut self, count: usize, storage: &mut impl ComputeStorage) {
        self.fault = None;
        self.update(count, |timeline, lane| {
            let mut outcome = timeline.query(lane);
            if timeline.tracks[lane.index()].fences.len() < MOST_POLLED_FENCES {
                outcome = outcome.and(timeline.fence(lane, storage));
            }
            timeline.fault = timeline.fault.take().or(outcome.err());
        });
    }

    /// Runs `advance` on the first `count` listed lanes. Those that it leaves unfinished go to the
    /// back of the list.
    fn update(&mut self, count: usize, mut advance: impl FnMut(&mut Self, Lane)) {
        self.unpolled = 0;
        for _ in 0..count.min(self.unfinished.len()) {
            let lane = self.unfinished.pop_front().expect("it was counted");
            advance(self, lane);
            match self.tracks[lane.index()].is_unfinished() {
                true => self.unfinished.push_back(lane),
                false => self.unlist(lane),
            }
        }
    }

    fn unlist(&mut self, lane: Lane) {
        self.tracks[lane.index()].is_listed = false;
        self.recycle(lane);
    }

    /// Records the last fence of a stream, and never touches the stream again.
    pub fn retire(
        &mut self,
        stream: Stream,
        storage: &mut impl ComputeStorage,
    ) -> Result<(), Error> {
        // Without fences the pool never touches a stream, so there is nothing to stop.
        let key = (stream, Scope::Stream);
        let (Some(&lane), Some(_)) = (self.lanes.get(&key), storage.fences()) else {
            return Ok(());
        };
        self.mark(lane);
        self.fence(lane, storage)?;
        let track = &mut self.tracks[lane.index()];
        if track.is_marked {
            return Err(Error::Capturing(stream));
        }
        track.key = None;
        self.lanes.remove(&key);
        self.recent = None;
        while let Some(lane) =
            (self.unfinished).pop_front_if(|it| !self.tracks[it.index()].is_unfinished())
        {
            self.unlist(lane);
        }
        Ok(())
    }

    /// Marks the work that may use the live blocks, for a pool that is about to end.
    pub fn mark_live(&mut self) {
        for index in 1..self.tracks.len() {
            if self.tracks[index].blocks > 0 {
                self.mark(Lane(index as u32));
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        let is_marked = |lane: &Lane| self.tracks[lane.index()].is_marked;
        self.fence_count == 0 && !self.unfinished.iter().any(is_marked)
    }

    /// How many lanes are known to be busy.
    pub fn busy_lanes(&self) -> usize {
        self.by_oldest_fence.len()
    }

    pub fn has_fences(&self) -> bool {
        self.fence_count > 0
    }

    /// How many waits would finish all the work that carries a mark now.
    pub fn waits_to_finish(&self) -> usize {
        self.fence_count + self.unfinished.len()
    }

    /// The oldest fence, or a newer one that is known to hold memory back if the oldest is not.
    ///
    /// `asker`'s own fences come last, since it can already reuse what it freed.
    pub fn fence_to_await(&mut self, asker: Stream) -> Result<Option<Awaited>, IoError> {
        let is_useless = |&&lane: &&Lane| {
            let track = &self.tracks[lane.index()];
            let has_own = track.fenced_bytes > 0 && self.stream_of(lane) != Some(asker);
            !has_own && track.waiters.is_empty()
        };
        let lanes = self.by_oldest_fence.values().take(LANES_LOOKED_AT);
        let Some(&lane) = lanes.min_by_key(is_useless) else {
            return self.fault.take().map_or(Ok(None), Err);
        };
        let Boundary { fence, epoch, .. } = &self.tracks[lane.index()].fences[0];
        Ok(Some((
            Arc::clone(fence),
            Mark {
                lane,
                epoch: *epoch,
            },
        )))
    }
}
