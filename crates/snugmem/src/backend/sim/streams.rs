//! Which work has finished. Counters stand in for queues, so a backlog takes no room.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use rangemap::RangeInclusiveSet;

use super::Violation;
use crate::storage::Stream;

/// The place of one piece of work, or one fence, in a busy stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    pub(super) stream: Stream,
    number: u64,
    /// How many barriers came before it. The next one finishes it.
    epoch: u64,
}

/// A busy stream. The tickets numbered above `finished`, up to `queued`, are unfinished.
#[derive(Debug)]
struct Queue {
    queued: u64,
    finished: u64,
}

/// The state of every stream. An idle stream has no entry.
#[derive(Debug, Default)]
pub(super) struct Streams {
    busy: BTreeMap<Stream, Queue>,
    capturing: BTreeSet<Stream>,
    /// Kept as runs of ids, because a program may make and destroy streams without end.
    destroyed: RangeInclusiveSet<u64>,
    /// Tickets given out on all streams. A new queue counts on from here, so that the tickets
    /// of the stream's earlier queues stay finished.
    issued: u64,
    epoch: u64,
}

impl Streams {
    pub(super) fn hold(&mut self, stream: Stream) {
        self.busy.entry(stream).or_insert(Queue {
            queued: self.issued,
            finished: self.issued,
        });
    }

    /// Queues one item. On an idle stream it finishes at once, and gets no ticket.
    pub(super) fn enqueue(&mut self, stream: Stream) -> Option<Ticket> {
        let queue = self.busy.get_mut(&stream)?;
        queue.queued += 1;
        self.issued += 1;
        Some(Ticket {
            stream,
            number: queue.queued,
            epoch: self.epoch,
        })
    }

    pub(super) fn is_unfinished(&self, ticket: Ticket) -> bool {
        let queue = self.busy.get(&ticket.stream);
        ticket.epoch == self.epoch && queue.is_some_and(|queue| ticket.number > queue.finished)
    }

    /// Checks that all of `tickets` have finished.
    pub(super) fn check_finished(
        &self,
        tickets: impl IntoIterator<Item = Ticket>,
    ) -> Result<(), Violation> {
        match tickets.into_iter().find(|&work| self.is_unfinished(work)) {
            Some(Ticket { stream, .. }) => Err(Violation::InUse { stream }),
            None => Ok(()),
        }
    }

    /// Finishes all but the newest `keep` items.
    pub(super) fn advance(&mut self, stream: Stream, keep: u64) {
        if let Some(queue) = self.busy.get_mut(&stream) {
            queue.finished = queue.finished.max(queue.queued.saturating_sub(keep));
        }
    }

    /// Finishes `ticket` and all that came before it on its stream.
    pub(super) fn finish_through(&mut self, ticket: Ticket) {
        if let Some(queue) = self.busy.get_mut(&ticket.stream) {
            queue.finished = queue.finished.max(ticket.number);
        }
    }

    /// Finishes the stream's work, and makes it idle.
    pub(super) fn finish(&mut self, stream: Stream) {
        self.busy.remove(&stream);
    }

    /// Finishes the work of every stream. Those that are busy stay so.
    pub(super) fn finish_all(&mut self) {
        self.epoch += 1;
    }

    pub(super) fn set_capturing(&mut self, stream: Stream, capturing: bool) {
        if capturing {
            self.capturing.insert(stream);
        } else {
            self.capturing.remove(&stream);
        }
    }

    pub(super) fn is_capturing(&self, stream: Stream) -> bool {
        self.capturing.contains(&stream)
    }

    pub(super) fn is_any_capturing(&self) -> bool {
        !self.capturing.is_empty()
    }

    pub(super) fn busy(&self) -> Vec<Stream> {
        self.busy.keys().copied().collect()
    }

    pub(super) fn destroy(&mut self, stream: Stream) {
        self.capturing.remove(&stream);
        self.destroyed.insert(stream.id()..=stream.id());
    }

    pub(super) fn check_exists(&self, stream: Stream) -> Result<(), Violation> {
        if self.destroyed.contains(&stream.id()) {
            return Err(Violation::DestroyedStream { stream });
        }
        Ok(())
    }
}
