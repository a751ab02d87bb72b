//! One address range: where its blocks are, and what backs its slots.

use core::ops::Range;

use super::slots::Slots;
use crate::placement::{Lane, Mark, Placement, SpanId, lowest_start};
use crate::pool::timeline::Timeline;
use crate::storage::AddressRange;

/// ```text
/// | block |  hole  |    block     | hole |      frontier: never used yet      |
/// |  slot  |  slot  |  slot  |  slot  |
/// ```
#[derive(Debug)]
pub(super) struct Space<R> {
    pub(super) range: R,
    /// Its offsets are addresses.
    pub(super) placement: Placement,
    pub(super) slots: Slots,
    /// A frozen space lends and releases no page.
    pub(super) is_frozen: bool,
    /// A taken span, from a slot boundary to the end of the range. It is never empty.
    frontier: SpanId,
    base: u64,
    slot_size: u64,
}

/// Free addresses that a block could start in.
#[derive(Clone, Debug)]
pub(super) struct Room {
    pub(super) addresses: Range<u64>,
    /// The hole that has them, or that they start in if they run on into the frontier.
    hole: Option<SpanId>,
}

impl<R: AddressRange> Space<R> {
    pub(super) fn new(range: R, size: u64, slot_size: u64) -> Self {
        let (base, mut placement) = (range.address(), Placement::new());
        let frontier = placement.add_region(base, size);
        let slots = Slots::default();
        Self {
            range,
            placement,
            slots,
            is_frozen: false,
            frontier,
            base,
            slot_size,
        }
    }

    /// The warm path: takes the best fit, if its slots are all backed.
    #[inline]
    pub(super) fn take_backed(&mut self, lane: Lane, size: u64, align: u64) -> Option<SpanId> {
        let hole = self.placement.best_fit(lane, size, align)?;
        let start = lowest_start(&self.placement[hole], size, align)?;
        let run = self.run(start, size);
        if !self.slots.backed.contains_all(run.clone()) {
            return None;
        }
        self.slots.occupy(run);
        Some(self.placement.take(hole, start, size))
    }

    /// Takes addresses whose slots have just been backed.
    ///
    /// If pages came with unfinished work, `inherited` covers it. The rest of the room gets that
    /// mark, since the block may share such a page with it.
    pub(super) fn take(
        &mut self,
        room: &Room,
        start: u64,
        size: u64,
        inherited: Option<Mark>,
    ) -> SpanId {
        let run = self.run(start, size);
        let own = room.hole.and_then(|hole| self.placement[hole].mark());
        let mark = inherited.or(own).unwrap_or(Mark::OPEN);
        let hole = match room.hole {
            Some(hole) if start + size <= self.placement[hole].end() => match inherited {
                Some(mark) => self.placement.remark(hole, mark),
                None => hole,
            },
            _ => {
                let gained = self.frontier;
                self.frontier = self.placement.split(gained, self.address_of(run.end));
                self.placement.release(gained, mark)
            }
        };
        self.slots.occupy(run);
        self.placement.take(hole, start, size)
    }

    #[inline]
    pub(super) fn vacate(&mut self, span: SpanId, mark: Mark, timeline: &Timeline) {
        let run = self.run(self.placement[span].offset, self.placement[span].size);
        self.slots.vacate(run, mark, timeline);
        self.placement.release(span, mark);
    }

    pub(super) fn room_of(&self, hole: SpanId) -> Room {
        let span = &self.placement[hole];
        Room {
            addresses: span.offset..span.end(),
            hole: Some(hole),
        }
    }

    /// All that `lane` may take above the last block.
    pub(super) fn room_at_top(&self, lane: Lane) -> Room {
        let (placement, frontier) = (&self.placement, &self.placement[self.frontier]);
        let hole = placement
            .below(self.frontier)
            .filter(|&id| placement[id].is_free_for(lane));
        let start = hole.map_or(frontier.offset, |hole| placement[hole].offset);
        Room {
            addresses: start..frontier.end() - self.slot_size,
            hole,
        }
    }

    /// The slots that a block touches.
    #[inline]
    pub(super) fn run(&self, start: u64, size: u64) -> Range<usize> {
        let offset = start - self.base;
        (offset / self.slot_size) as usize..((offset + size - 1) / self.slot_size) as usize + 1
    }

    pub(super) fn offset_of(&self, slot: usize) -> u64 {
        slot as u64 * self.slot_size
    }

    pub(super) fn address_of(&self, slot: usize) -> u64 {
        self.base + self.offset_of(slot)
    }
}
