//! What one page or buffer holds, and which work is using it.

use alloc::vec::Vec;
use core::ops::Range;

use rangemap::RangeMap;

use super::Violation;
use super::streams::{Streams, Ticket};
use crate::storage::Stream;

/// One read or write, as it was queued.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) access: Access,
    pub(super) stream: Stream,
    pub(super) tag: u64,
    /// `None` if the stream is idle, so that the work has already finished.
    pub(super) ticket: Option<Ticket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// One stream's work on a page or buffer.
///
/// Each byte keeps only its newest ticket and tag. The stream runs in order, so whoever may
/// follow that work may follow the older work too.
#[derive(Debug)]
struct User {
    newest: Ticket,
    touched: RangeMap<u64, (Ticket, u64)>,
}

/// The physical bytes of a page or buffer, by offset. All its mappings share them.
#[derive(Debug, Default)]
pub(super) struct Contents {
    /// Bytes that were never written have no tag.
    tags: RangeMap<u64, u64>,
    /// At most one for each stream. Those that have finished go at the next touch.
    users: Vec<User>,
}

impl Contents {
    /// Applies `work` to `bytes`, which it reaches through a mapping at `base`.
    pub(super) fn touch(
        &mut self,
        base: u64,
        bytes: Range<u64>,
        work: Work,
        streams: &Streams,
    ) -> Result<(), Violation> {
        self.users.retain(|user| streams.is_unfinished(user.newest));
        let race = self.find_race(base, &bytes, work, streams);
        if let Some(ticket) = work.ticket {
            self.note_use(bytes.clone(), ticket, work.tag);
        }
        let wrong_tag = match work.access {
            Access::Read => self.find_wrong_tag(base, bytes, work.tag),
            Access::Write => {
                self.tags.insert(bytes, work.tag);
                None
            }
        };
        race.or(wrong_tag).map_or(Ok(()), Err)
    }

    /// Checks that no unfinished work touches `bytes`.
    pub(super) fn check_unused(
        &self,
        bytes: &Range<u64>,
        streams: &Streams,
    ) -> Result<(), Violation> {
        streams.check_finished(self.uses(bytes).map(|(_, ticket, _)| ticket))
    }

    /// The tagged runs within `bytes`, in order.
    pub(super) fn tags_in(&self, bytes: Range<u64>) -> impl Iterator<Item = (Range<u64>, u64)> {
        let Range { start, end } = bytes;
        let runs = self.tags.overlapping(bytes);
        runs.map(move |(run, &tag)| (run.start.max(start)..run.end.min(end), tag))
    }

    /// Makes `runs` the only tags within `bytes`.
    pub(super) fn replace_tags(&mut self, bytes: Range<u64>, runs: Vec<(Range<u64>, u64)>) {
        self.tags.remove(bytes);
        self.tags.extend(runs);
    }

    /// The first offset, the ticket and the tag of each piece of work within `bytes`.
    fn uses(&self, bytes: &Range<u64>) -> impl Iterator<Item = (u64, Ticket, u64)> {
        self.users
            .iter()
            .flat_map(move |user| user.touched.overlapping(bytes))
            .map(|(run, &(ticket, tag))| (run.start.max(bytes.start), ticket, tag))
    }

    fn note_use(&mut self, bytes: Range<u64>, ticket: Ticket, tag: u64) {
        let mut users = self.users.iter_mut();
        match users.find(|user| user.newest.stream == ticket.stream) {
            Some(user) => {
                user.newest = ticket;
                user.touched.insert(bytes, (ticket, tag));
            }
            None => self.users.push(User {
                newest: ticket,
                touched: RangeMap::from([(bytes, (ticket, tag))]),
            }),
        }
    }

    fn find_race(
        &self,
        base: u64,
        bytes: &Range<u64>,
        work: Work,
        streams: &Streams,
    ) -> Option<Violation> {
        let (offset, other, _) = self.uses(bytes).find(|&(_, other, tag)| {
            other.stream != work.stream && tag != work.tag && streams.is_unfinished(other)
        })?;
        Some(Violation::Race {
            address: base + offset,
            stream: work.stream,
            other: other.stream,
        })
    }

    fn find_wrong_tag(&self, base: u64, bytes: Range<u64>, expected: u64) -> Option<Violation> {
        // Neighbours with one tag are merged, so a good read lies within a single run.
        let offset = match self.tags.get_key_value(&bytes.start) {
            Some((run, &tag)) if tag == expected => run.end,
            _ => bytes.start,
        };
        (offset < bytes.end).then(|| Violation::WrongTag {
            address: base + offset,
            expected,
            found: self.tags.get(&offset).copied(),
        })
    }
}
