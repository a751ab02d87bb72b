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

mod polling;

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{BlockId, Error};
use crate::placement::{Lane, Mark, Placement};
use crate::storage::{ComputeStorage, Fence, IoError, Stream};

/// Idle lanes with device fences are forgotten when there are this many, or twice as many as the
/// last time left.
const FEWEST_TO_FORGET: usize = 64;

/// A stream with fewer live blocks than this is taken to have only temporaries.
const FEW_BLOCKS: u64 = 16;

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
    /// The lanes with marks that have not passed, and some whose marks passed lately, in the order
    /// in which to poll them.
    unfinished: VecDeque<Lane>,
    /// How many have joined those, at the front, since the last poll.
    unpolled: usize,
    /// A lane is here, under the serial of its oldest fence, if and only if it has one.
    by_oldest_fence: BTreeMap<u64, Lane>,
    /// The fences of all lanes.
    fence_count: usize,
    advances: Advances,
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

/// The lanes that passed an epoch lately, oldest first, for the tables that file things by mark.
#[derive(Debug, Default)]
struct Advances {
    lanes: Vec<Lane>,
    /// How many came before them.
    forgotten: u64,
}

impl Advances {
    /// It keeps no more than there are `lanes`, since looking at them all would be as quick.
    fn add(&mut self, lane: Lane, lanes: usize) {
        if self.lanes.len() >= lanes {
            self.forgotten += self.lanes.len() as u64;
            self.lanes.clear();
        }
        self.lanes.push(lane);
    }
}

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
            unfinished: VecDeque::new(),
            unpolled: 0,
            by_oldest_fence: BTreeMap::new(),
            fence_count: 0,
            advances: Advances::default(),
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

    pub(super) fn lanes(&self) -> impl Iterator<Item = Lane> {
        (0..self.tracks.len() as u32).map(Lane)
    }

    /// The lanes that have advanced since `seen` advances, which becomes their present count. `None`
    /// if any lane may have.
    pub(super) fn advanced_since(&self, seen: &mut u64) -> Option<&[Lane]> {
        let Advances { lanes, forgotten } = &self.advances;
        let known = core::mem::replace(seen, forgotten + lanes.len() as u64);
        Some(&lanes[known.checked_sub(*forgotten)? as usize..])
    }

    /// Lets every lane have the holes whose work is known to be finished.
    pub(super) fn open_holes(&self, placement: &mut Placement) {
        let advanced = self.advanced_since(&mut placement.advances_seen);
        placement.open(advanced, |lane| self.passed(lane));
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
            self.unfinished.push_front(lane);
            self.unpolled += 1;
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

    /// Whether `lane` is one of several busy ones, and has few blocks. Such a stream should reuse
    /// what it freed before any better fit, since all that it touches is lost to the others.
    #[inline]
    pub(super) fn is_busy_consumer(&self, lane: Lane) -> bool {
        let track = &self.tracks[lane.index()];
        self.busy_lanes() > 1 && track.blocks < FEW_BLOCKS && !track.fences.is_empty()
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

    /// Checks the timeline against the ledger's count of each lane's blocks, and of the bytes that
    /// wait for other streams.
    pub(super) fn check_invariants(&self, blocks: &BTreeMap<Lane, u64>, waiting_bytes: u64) {
        let mut pending_bytes = waiting_bytes;
        let (mut by_oldest_fence, mut fence_count) = (BTreeMap::new(), 0);
        let listed = BTreeSet::from_iter(&self.unfinished);
        assert_eq!(listed.len(), self.unfinished.len());
        for (lane, track) in (0..).map(Lane).zip(&self.tracks).skip(1) {
            let is_known = track.key.is_some_and(|key| self.lanes[&key] == lane);
            assert_eq!(is_known, track.key.is_some());
            assert_eq!(track.blocks, blocks.get(&lane).copied().unwrap_or(0));
            assert_eq!(track.is_listed, listed.contains(&lane));
            assert!(track.is_listed || !track.is_unfinished());
            let is_unused = !is_known && track.blocks == 0 && !track.is_listed;
            assert_eq!(is_unused, self.unused.contains(&lane));

            let epochs = track.fences.iter().map(|boundary| boundary.epoch);
            assert!(epochs.eq(track.passed + 1..=track.ended));
            let fenced: u64 = track.fences.iter().map(|it| it.freed_bytes).sum();
            assert_eq!(track.fenced_bytes, fenced);
            assert!(track.waiters.iter().all(|&(epoch, _)| epoch > track.passed));
            pending_bytes += fenced;
            fence_count += track.fences.len();
            by_oldest_fence.extend(track.fences.front().map(|oldest| (oldest.serial, lane)));
        }
        assert_eq!(
            (&self.by_oldest_fence, self.fence_count),
            (&by_oldest_fence, fence_count)
        );
        assert_eq!(self.pending_bytes, pending_bytes);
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
