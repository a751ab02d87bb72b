//! Why each recorded request ran out of memory, and whether snugmem would have served it.

use serde::Serialize;
use snugmem::{Error, Request, Stream};

use super::MOST_LIVE_BYTES;
use super::job::{Job, Moment};
use super::model::Model;
use crate::Progress;
use crate::trace::recording::{Line, Recording, Refusal};

/// PyTorch rounds a request up by less than this when it asks the device. A device with more
/// than that to spare did not refuse it.
const MOST_ROUNDING: u64 = 32 << 20;
/// With less than this fraction of the device not live, no allocator would get much further.
const SLIVER: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reason {
    /// The live blocks and the request together were more than there was.
    TooMuchLive,
    /// There was enough, but not in one piece.
    Fragmentation,
    /// There was enough, but a CUDA graph or another private pool keeps it.
    PrivatePool,
    /// Either of the first two, depending on a cap on the process that the file does not give.
    Cap,
}

/// One recorded out-of-memory event.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Judgement {
    pub(super) at: Moment,
    pub(super) source: Option<Line>,
    pub(super) requested_bytes: u64,
    pub(super) live_bytes: u64,
    pub(super) recorded_held_bytes: u64,
    pub(super) device_free_bytes: u64,
    /// What private pools held and no block had, as far as the state at the end tells.
    pub(super) private_idle_bytes: u64,
    pub(super) cause: Reason,
    /// Unknown where it depends on the cap.
    pub(super) snugmem_serves: Option<bool>,
    /// What snugmem holds with the request, where it can serve it.
    pub(super) snugmem_needs_bytes: Option<u64>,
}

impl Judgement {
    /// What any allocator would need.
    pub(super) fn wanted_bytes(&self) -> u64 {
        self.live_bytes.saturating_add(self.requested_bytes)
    }

    /// Whether the device had room, so that something else refused.
    pub(super) fn is_capped(&self) -> bool {
        is_capped(self.requested_bytes, self.device_free_bytes)
    }

    /// The most that the allocator can have been allowed to hold.
    pub(super) fn room_bytes(&self) -> u64 {
        let (held, free) = (self.recorded_held_bytes, self.device_free_bytes);
        room(held, self.requested_bytes, free)
    }
}

fn is_capped(requested: u64, free: u64) -> bool {
    free.saturating_sub(requested) >= MOST_ROUNDING
}

/// A cap was less than what was held and what was asked for, or it would not have refused.
fn room(held: u64, requested: u64, free: u64) -> u64 {
    match is_capped(requested, free) {
        true => held.saturating_add(requested),
        false => held.saturating_add(free),
    }
}

/// Replays the job up to each refusal, and makes the same request of snugmem in the same room.
pub(super) fn judge(job: &Job<'_>, progress: &Progress) -> Result<Vec<Judgement>, Error> {
    let Some(recording) = job.recording else {
        return Ok(Vec::new());
    };
    let mut model = Model::new(job.trace)?;
    let (mut ops, mut live, mut judgements) = (job.ops().peekable(), 0, Vec::new());
    for refusal in &recording.refusals {
        progress.report("judging", refusal.event, Some(recording.events));
        while let Some((_, op)) = ops.next_if(|&(event, _)| event < refusal.event) {
            model.apply(op)?;
            live = job.live_after(op, live);
        }
        judgements.push(judge_one(job, recording, refusal, live, &model)?);
    }
    Ok(judgements)
}

fn judge_one(
    job: &Job<'_>,
    recording: &Recording,
    refusal: &Refusal,
    live_bytes: u64,
    model: &Model<'_>,
) -> Result<Judgement, Error> {
    let held = recording.held_at(refusal.event);
    let mut it = Judgement {
        at: job.moment(refusal.event),
        source: refusal.stack.map(|it| recording.line(it.source).clone()),
        requested_bytes: refusal.bytes,
        live_bytes,
        recorded_held_bytes: held,
        device_free_bytes: refusal.device_free_bytes,
        private_idle_bytes: (recording.private_idle_bytes).min(held.saturating_sub(live_bytes)),
        cause: Reason::TooMuchLive,
        snugmem_serves: Some(false),
        snugmem_needs_bytes: None,
    };
    if it.wanted_bytes() > it.room_bytes().min(MOST_LIVE_BYTES) {
        return Ok(it);
    }
    let usable = it.room_bytes() - it.private_idle_bytes;
    if it.wanted_bytes() > usable {
        it.cause = Reason::PrivatePool;
        return Ok(it);
    }
    let request = Request::new(refusal.bytes).stream(Stream::new(refusal.stream));
    it.snugmem_needs_bytes = model
        .try_within(request, usable)?
        .map(|needs| needs + it.private_idle_bytes);
    let is_full = it.room_bytes() - live_bytes < it.room_bytes() / SLIVER;
    // A cap allowed at least what was held.
    (it.cause, it.snugmem_serves) = match it.snugmem_needs_bytes {
        needs if !it.is_capped() && is_full => (Reason::TooMuchLive, Some(needs.is_some())),
        needs if !it.is_capped() => (Reason::Fragmentation, Some(needs.is_some())),
        Some(needs) if needs <= held => (Reason::Fragmentation, Some(true)),
        Some(needs) if needs < it.room_bytes() => (Reason::Cap, None),
        _ if it.wanted_bytes() <= held => (Reason::Fragmentation, Some(false)),
        _ => (Reason::TooMuchLive, Some(false)),
    };
    Ok(it)
}
