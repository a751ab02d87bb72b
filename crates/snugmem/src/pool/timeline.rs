//! Stream ordering: how far each stream's work is known to have come.
//!
//! Each stream has a lane, whose time is cut into epochs by fences. A free marks its memory with
//! the current epoch and makes no driver call. The fence that ends the epoch is recorded only
//! when someone needs that memory, and when it passes, so have all the marks before it.
//!
//! ```text
//!   epoch 1     |  epoch 2  |  epoch 3 (current)
//! --free--free--F----free---F----free------------>  the stream
//!            passed     unfinished
//! ```
//!
//! A fence follows the lane's stream, or the whole device: see [`Scope`].

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{BlockId, Error};
use crate::placement::{Lane, Mark};
use crate::storage::{ComputeStorage, Fence, IoError, Progress, Stream};

/// Polling records no more fences on a stream that has this many unfinished.
const MOST_POLLED_FENCES: usize = 64;

/// Idle lanes with device fences are forgotten when there are this many, or twice as many as the
/// last time left.
const FEWEST_TO_FORGET: usize = 64;

/// Whose work a lane's fences follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Stream,
    /// Every stream's, for callers that need not say which streams used a block. Such a lane
    /// never touches its stream, which may therefore be destroyed at any time.
    Device,
}

type Key = (Stream, Scope);

#[derive(Debug)]
pub(crate) struct Timeline {
    /// That of the lanes on which blocks are allocated.
    scope: Scope,
    /// By lane. The first is the open lane's, which has passed every epoch.
    tracks: Vec<Track>,
    /// A lane is here if and only if its track has this key.
    lanes: BTreeMap<Key, Lane>,
    forget_at: usize,
    /// The last stream that was allocated on, and its lane.
    recent: Option<(Stream, Lane)>,
    /// The lanes with marks that have not passed, and some whose marks passed lately.
    unfinished: Vec<Lane>,
    /// Retired lanes that nothing refers to any more.
    unused: Vec<Lane>,
    /// A block appears here once for each fence that it waited for and that has passed.
    pub(super) finished: Vec<BlockId>,
    /// The first driver failure of the last poll.
    fault: Option<IoError>,
    pub(super) fence_calls: u64,
    pub(super) pending_bytes: u64,
    pub(super) peak_pending_bytes: u64,
}

#[derive(Debug, Default)]
struct Track {
    /// `None` once retired. Epochs keep counting when the lane is used for another stream.
    key: Option<Key>,
    /// The last epoch that has ended. The current one is the next.
    ended: u64,
    passed: u64,
    /// Whether any mark carries the current epoch.
    is_marked: bool,
    /// Whether the lane is in `unfinished`.
    is_listed: bool,
    /// The live blocks that name this lane.
    blocks: u64,
    /// Bytes freed in the current epoch, less what the stream has allocated since.
    freed_bytes: u64,
    /// The same for the epochs in `fences`, summed.
    fenced_bytes: u64,
    /// Oldest first.
    fences: VecDeque<Boundary>,
    /// Other streams' blocks that wait for an epoch of this lane, oldest first.
    waiters: VecDeque<(u64, BlockId)>,
}

/// The fence that ends an epoch.
#[derive(Debug)]
struct Boundary {
    fence: Arc<dyn Fence>,
    epoch: u64,
    /// Orders the fences of all streams by age.
    serial: u64,
    freed_bytes: u64,
}

/// A fence to wait for, and the mark that passes with it.
pub(crate) type Awaited = (Arc<dyn Fence>, Mark);

impl Timeline {
    pub(super) fn new(scope: Scope) -> Self {
        Self {
            scope,
            forget_at: FEWEST_TO_FORGET,
            tracks: alloc::vec![Track {
                passed: u64::MAX,
                ..Track::default()
            }],
            lanes: BTreeMap::new(),
            recent: None,
            unfinished: Vec::new(),
            unused: Vec::new(),
            finished: Vec::new(),
            fault: None,
            fence_calls: 0,
            pending_bytes: 0,
            peak_pending_bytes: 0,
        }
    }

    /// The lane of the blocks that are allocated on `stream`.
    #[inline]
    pub(super) fn lane(
        &mut self,
        stream: Stream,
        storage: &mut impl ComputeStorage,
    ) -> Result<Lane, Error> {
        match self.recent {
            Some((recent, lane)) if recent == stream => Ok(lane),
            _ => {
                let lane = self.look_up((stream, self.scope), storage)?;
                self.recent = Some((stream, lane));
                Ok(lane)
            }
        }
    }

    /// The lane that follows `stream` as a further user of a block of `owner`, unless it is that
    /// block's own stream.
    pub(super) fn user_lane(
        &mut self,
        owner: Lane,
        stream: Stream,
        storage: &mut impl ComputeStorage,
    ) -> Result<Option<Lane>, Error> {
        if self.stream_of(owner) == Some(stream) {
            return Ok(None);
        }
        self.look_up((stream, Scope::Stream), storage).map(Some)
    }

    /// A mark that passes when all the work now queued on the device has finished. No request has
    /// its lane.
    #[cfg(feature = "std")]
    pub(super) fn mark_device(&mut self) -> Mark {
        let key = (Stream::new(u64::MAX), Scope::Device);
        let known = self.lanes.get(&key).copied();
        let lane = known.unwrap_or_else(|| self.add_lane(key));
        self.mark(lane)
    }

    /// `None` once it has been retired.
    pub(super) fn stream_of(&self, lane: Lane) -> Option<Stream> {
        self.tracks[lane.index()].key.map(|(stream, _)| stream)
    }

    fn look_up(&mut self, key: Key, storage: &mut impl ComputeStorage) -> Result<Lane, Error> {
        if let Some(&lane) = self.lanes.get(&key) {
            return Ok(lane);
        }
        if let ((stream, Scope::Stream), Some(fences)) = (key, storage.fences())
            && !fences.has_stream(stream)
        {
            return Err(Error::UnknownStream(stream));
        }
        Ok(self.add_lane(key))
    }

    fn add_lane(&mut self, key: Key) -> Lane {
        if self.lanes.len() >= self.forget_at {
            self.forget_idle_lanes();
        }
        let lane = self.unused.pop().unwrap_or_else(|| {
            self.tracks.push(Track::default());
            Lane(self.tracks.len() as u32 - 1)
        });
        self.tracks[lane.index()].key = Some(key);
        self.lanes.insert(key, lane);
        lane
    }

    /// Nobody retires the streams of lanes with device fences.
    fn forget_idle_lanes(&mut self) {
        self.lanes.retain(|&(_, scope), &mut lane| {
            let track = &mut self.tracks[lane.index()];
            let is_idle = scope == Scope::Device && track.blocks == 0 && !track.is_listed;
            if is_idle {
                track.key = None;
                self.unused.push(lane);
            }
            !is_idle
        });
        self.recent = None;
        self.forget_at = FEWEST_TO_FORGET.max(2 * self.lanes.len());
    }

    /// The last epoch of `lane` whose work is known to be finished.
    #[inline]
    pub(super) fn passed(&self, lane: Lane) -> u64 {
        self.tracks[lane.index()].passed
    }

    #[inline]
    pub(super) fn has_passed(&self, mark: Mark) -> bool {
        mark.epoch <= self.passed(mark.lane)
    }

    /// A mark that passes when all the work now queued on `lane` has finished.
    #[inline]
    pub(super) fn mark(&mut self, lane: Lane) -> Mark {
        let track = &self.tracks[lane.index()];
        if track.is_marked {
            Mark {
                lane,
                epoch: track.ended + 1,
            }
        } else {
            self.first_mark(lane)
        }
    }

    fn first_mark(&mut self, lane: Lane) -> Mark {
        let track = &mut self.tracks[lane.index()];
        if track.key.is_none() {
            let last = Mark {
                lane,
                epoch: track.ended,
            };
            return self.refresh(last);
        }
        track.is_marked = true;
        if !core::mem::replace(&mut track.is_listed, true) {
            self.unfinished.push(lane);
        }
        Mark {
            lane,
            epoch: track.ended + 1,
        }
    }

    /// Notes that a live block names `lane`, which must then outlast it.
    #[inline]
    pub(super) fn retain(&mut self, lane: Lane) {
        self.tracks[lane.index()].blocks += 1;
    }

    /// Undoes [`retain`](Self::retain), and returns the mark of the block's work on `lane`.
    pub(super) fn release(&mut self, lane: Lane) -> Mark {
        let mark = self.mark(lane);
        self.tracks[lane.index()].blocks -= 1;
        self.recycle(lane);
        mark
    }

    /// Counts a new block of `lane`, which is taken to reuse what its stream freed last.
    #[inline]
    pub(super) fn add_block(&mut self, lane: Lane, bytes: u64) {
        let track = &mut self.tracks[lane.index()];
        let reused = bytes.min(track.freed_bytes);
        track.blocks += 1;
        track.freed_bytes -= reused;
        if track.fenced_bytes > 0 && reused < bytes {
            self.pending_bytes -= track.reuse_fenced(bytes - reused);
        }
    }

    /// Counts the free of a block that only `lane` used, and returns its mark.
    #[inline]
    pub(super) fn remove_block(&mut self, lane: Lane, bytes: u64) -> Mark {
        let track = &mut self.tracks[lane.index()];
        if !track.is_marked {
            return self.remove_first_block(lane, bytes);
        }
        track.blocks -= 1;
        track.freed_bytes += bytes;
        let epoch = track.ended + 1;
        Mark { lane, epoch }
    }

    #[inline(never)]
    fn remove_first_block(&mut self, lane: Lane, bytes: u64) -> Mark {
        let mark = self.release(lane);
        self.count_free(mark, bytes);
        mark
    }

    #[inline]
    fn recycle(&mut self, lane: Lane) {
        let track = &self.tracks[lane.index()];
        if track.key.is_none() && track.blocks == 0 && !track.is_listed {
            self.unused.push(lane);
        }
    }

    /// Counts bytes that are pending from when `mark` is fenced until it passes.
    #[inline]
    pub(super) fn count_free(&mut self, mark: Mark, bytes: u64) {
        let track = &mut self.tracks[mark.lane.index()];
        if mark.epoch > track.ended {
            track.freed_bytes += bytes;
        } else if mark.epoch > track.passed {
            let at = track
                .fences
                .partition_point(|boundary| boundary.epoch < mark.epoch);
            track.fences[at].freed_bytes += bytes;
            track.fenced_bytes += bytes;
            self.add_pending(bytes);
        }
    }

    /// The pending bytes that `lane` cannot use until a fence passes.
    pub(super) fn pending_for(&self, lane: Lane) -> u64 {
        self.pending_bytes - self.tracks[lane.index()].fenced_bytes
    }

    /// `mark`, or the open mark if it has passed.
    pub(super) fn refresh(&self, mark: Mark) -> Mark {
        if self.has_passed(mark) {
            Mark::OPEN
        } else {
            mark
        }
    }

    pub(super) fn add_pending(&mut self, bytes: u64) {
        self.pending_bytes += bytes;
        self.peak_pending_bytes = self.peak_pending_bytes.max(self.pending_bytes);
    }

    /// Puts `block` in [`finished`](Self::finished) when `mark`, the newest of its lane, passes.
    pub(super) fn notify(&mut self, mark: Mark, block: BlockId) {
        self.tracks[mark.lane.index()]
            .waiters
            .push_back((mark.epoch, block));
    }

    /// Ends the current epoch of `lane` with a fence, if anything carries its mark.
    ///
    /// Where no fence can be had the epoch simply goes on, and a later fence covers its marks.
    pub(super) fn fence(
        &mut self,
        lane: Lane,
        storage: &mut impl ComputeStorage,
    ) -> Result<(), IoError> {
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
    pub(super) fn query(&mut self, lane: Lane) -> Result<(), IoError> {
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
    pub(super) fn pass(&mut self, mark: Mark) {
        let track = &mut self.tracks[mark.lane.index()];
        if mark.epoch > track.ended {
            track.end_epoch();
        }
        track.passed = track.passed.max(mark.epoch);
        while let Some(boundary) = track.fences.pop_front_if(|fence| fence.epoch <= mark.epoch) {
            track.fenced_bytes -= boundary.freed_bytes;
            self.pending_bytes -= boundary.freed_bytes;
        }
        while let Some((_, block)) = track.waiters.pop_front_if(|(at, _)| *at <= mark.epoch) {
            self.finished.push(block);
        }
    }

    /// Notes that the whole device has been waited for.
    pub(crate) fn pass_all(&mut self) {
        self.update(|timeline, lane| {
            let epoch = timeline.tracks[lane.index()].ended + 1;
            timeline.pass(Mark { lane, epoch });
        });
    }

    /// Brings every unfinished lane up to date. Work that the driver says nothing sure about
    /// stays unfinished, so a failure here matters only to a caller that must wait.
    pub(super) fn poll(&mut self, storage: &mut impl ComputeStorage) {
        self.fault = None;
        self.update(|timeline, lane| {
            let mut outcome = timeline.query(lane);
            if timeline.tracks[lane.index()].fences.len() < MOST_POLLED_FENCES {
                outcome = outcome.and(timeline.fence(lane, storage));
            }
            timeline.fault = timeline.fault.take().or(outcome.err());
        });
    }

    /// Runs `advance` on each listed lane, and unlists those that it leaves finished.
    fn update(&mut self, mut advance: impl FnMut(&mut Self, Lane)) {
        let mut at = 0;
        while let Some(&lane) = self.unfinished.get(at) {
            advance(self, lane);
            let track = &mut self.tracks[lane.index()];
            track.is_listed = track.is_unfinished();
            if track.is_listed {
                at += 1;
            } else {
                self.unfinished.swap_remove(at);
                self.recycle(lane);
            }
        }
    }

    /// Records the last fence of a stream, and never touches the stream again.
    pub(crate) fn retire(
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
        self.update(|_, _| {});
        Ok(())
    }

    /// Marks the work that may use the live blocks, for a pool that is about to end.
    pub(super) fn mark_live(&mut self) {
        for index in 1..self.tracks.len() {
            if self.tracks[index].blocks > 0 {
                self.mark(Lane(index as u32));
            }
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        !self
            .unfinished_tracks()
            .any(|(_, track)| track.is_unfinished())
    }

    pub(super) fn fence_count(&self) -> usize {
        self.unfinished_tracks()
            .map(|(_, track)| track.fences.len())
            .sum()
    }

    /// The oldest fence, among those that are known to hold memory back if there are any.
    ///
    /// `asker`'s own fences come last, since it can already reuse what it freed.
    pub(super) fn fence_to_await(&mut self, asker: Stream) -> Result<Option<Awaited>, IoError> {
        let fences = self.unfinished_tracks().filter_map(|(lane, track)| {
            let oldest = track.fences.front()?;
            let has_own = track.fenced_bytes > 0 && self.stream_of(lane) != Some(asker);
            let is_useless = !has_own && track.waiters.is_empty();
            Some(((is_useless, oldest.serial), lane, oldest))
        });
        match fences.min_by_key(|&(order, ..)| order) {
            Some((_, lane, at)) => Ok(Some((
                Arc::clone(&at.fence),
                Mark {
                    lane,
                    epoch: at.epoch,
                },
            ))),
            None => self.fault.take().map_or(Ok(None), Err),
        }
    }

    /// Checks the timeline against the ledger's count of each lane's blocks, and of the bytes that
    /// wait for other streams.
    pub(super) fn check_invariants(&self, blocks: &BTreeMap<Lane, u64>, waiting_bytes: u64) {
        let mut pending_bytes = waiting_bytes;
        for (lane, track) in (0..).map(Lane).zip(&self.tracks).skip(1) {
            let is_known = track.key.is_some_and(|key| self.lanes[&key] == lane);
            assert_eq!(is_known, track.key.is_some());
            assert_eq!(track.blocks, blocks.get(&lane).copied().unwrap_or(0));
            assert_eq!(track.is_listed, self.unfinished.contains(&lane));
            assert!(track.is_listed || !track.is_unfinished());
            let is_unused = !is_known && track.blocks == 0 && !track.is_listed;
            assert_eq!(is_unused, self.unused.contains(&lane));

            let epochs = track.fences.iter().map(|boundary| boundary.epoch);
            assert!(epochs.eq(track.passed + 1..=track.ended));
            let fenced: u64 = track.fences.iter().map(|it| it.freed_bytes).sum();
            assert_eq!(track.fenced_bytes, fenced);
            assert!(track.waiters.iter().all(|&(epoch, _)| epoch > track.passed));
            pending_bytes += fenced;
        }
        assert_eq!(self.pending_bytes, pending_bytes);
    }

    fn unfinished_tracks(&self) -> impl Iterator<Item = (Lane, &Track)> {
        self.unfinished
            .iter()
            .map(|&lane| (lane, &self.tracks[lane.index()]))
    }
}

impl Track {
    /// Takes up to `bytes` off what the fences hold back, the newest first, and returns how much.
    fn reuse_fenced(&mut self, bytes: u64) -> u64 {
        let total = bytes.min(self.fenced_bytes);
        self.fenced_bytes -= total;
        let mut rest = total;
        for boundary in self.fences.iter_mut().rev() {
            let reused = rest.min(boundary.freed_bytes);
            boundary.freed_bytes -= reused;
            rest -= reused;
            if rest == 0 {
                break;
            }
        }
        total
    }

    fn is_unfinished(&self) -> bool {
        self.is_marked || !self.fences.is_empty()
    }

    /// Returns the bytes freed in the epoch.
    fn end_epoch(&mut self) -> u64 {
        self.ended += 1;
        self.is_marked = false;
        core::mem::take(&mut self.freed_bytes)
    }
}
