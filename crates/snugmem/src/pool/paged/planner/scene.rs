//! One request beside the addresses and the pages, and the places that it could have.

use core::ops::Range;

use super::Sources;
use crate::placement::{IntervalId, Lane, align_up, highest_start, lowest_start};
use crate::pool::paged::Want;
use crate::pool::paged::addresses::{Place, Room, Space};
use crate::pool::paged::pages::{PageTable, Slots};
use crate::pool::timeline::Timeline;

/// A block of a load starts on a granule if it has this many, and is short of a whole number by
/// at most [`SLIGHT_PADDING`] of its size.
const GRANULES_TO_ALIGN: u64 = 5;
const SLIGHT_PADDING: u64 = 64;

/// What the planner looks at.
#[derive(Clone, Copy)]
pub(in crate::pool::paged) struct Scene<'a> {
    pub want: &'a Want,
    pub space: &'a Space,
    pub is_frozen: bool,
    pub table: &'a PageTable,
    pub timeline: &'a Timeline,
    /// `None` if only a place that needs no driver call will do.
    pub sources: Option<Sources>,
}

impl Scene<'_> {
    /// A run of quiet slots that has room for the block, in a hole of another lane.
    ///
    /// A hole takes the mark of each free beside it, so the large hole of a stream that always
    /// lags never opens as a whole. Other streams would climb the space without end.
    pub fn quiet_part(&self) -> Option<(IntervalId, Range<u64>)> {
        let placement = self.space.placement();
        (placement.lanes())
            .filter_map(|lane| placement.largest(lane))
            .filter(|&hole| !placement[hole].is_free_for(self.want.lane))
            .find_map(|hole| Some((hole, self.quiet_addresses(hole)?)))
    }

    /// The lowest run of whole, quiet slots in `hole` that has room, to the run's end.
    fn quiet_addresses(&self, hole: IntervalId) -> Option<Range<u64>> {
        let (slots, grid) = (self.slots(), self.space.grid);
        let inside = grid.within(&self.space.room_of(hole).addresses);
        let has_room = |run: &Range<usize>| grid.bytes(run.len()) >= self.want.size;
        let mut quiet = inside.start..inside.start;
        for at in slots.touching(inside.clone()) {
            let slot = &slots[at];
            if inside.start <= at && slot.end() <= inside.end && slot.is_quiet(self.timeline) {
                quiet.end = slot.end();
            } else if has_room(&quiet) {
                break;
            } else {
                quiet = slot.end()..slot.end();
            }
        }
        has_room(&quiet).then(|| grid.address_of(quiet.start)..grid.address_of(quiet.end))
    }

    /// The alignment for a block of a load. One odd size would otherwise make all the blocks after
    /// it share granules with their neighbours.
    pub fn alignment_apart(&self) -> u64 {
        let (granule, Want { size, align, .. }) = (self.space.grid.bytes(1), *self.want);
        let padding = size.next_multiple_of(granule) - size;
        match size >= GRANULES_TO_ALIGN * granule && padding <= size / SLIGHT_PADDING {
            true => align.max(granule),
            false => align,
        }
    }

    /// Whether the best fit lies in the room that a block of twice the size has left. A caching
    /// allocator would share that room too, and cutting its pages again costs many calls.
    pub fn is_in_larger_room(&self) -> bool {
        let (slots, want) = (self.slots(), self.want);
        let page = self.holes().next().and_then(|hole| {
            let run = slots
                .grid
                .run(self.space.placement()[hole].offset, want.size);
            slots[slots.touching(run).last()?].page
        });
        page.is_some_and(|page| self.table[page].came_for / 2 >= want.size)
    }

    pub(super) fn slots(&self) -> &Slots {
        &self.table[self.want.space]
    }

    /// The lane whose unfinished work a borrowed page may have. A frozen arena accepts none,
    /// because its graph can be replayed on any stream.
    pub fn heir(&self) -> Lane {
        match self.is_frozen {
            true => Lane::OPEN,
            false => self.want.lane,
        }
    }

    /// Whether the block may go to the top of the space although it has a place lower down.
    pub(super) fn may_climb(&self) -> bool {
        (self.sources).is_some_and(|sources| self.space.spread() < sources.most_spread)
    }

    /// Whether a slot's page may be unmapped. The driver does that at once, whatever work is
    /// still using the address.
    pub(super) fn may_clear(&self, slot: usize) -> bool {
        let slot = &self.slots()[slot];
        !slot.is_kept() && slot.is_quiet(self.timeline)
    }

    /// The holes that the block fits in, best first.
    pub(super) fn holes(&self) -> impl Iterator<Item = IntervalId> {
        self.space.placement().fits(self.want.lane, self.want.size)
    }

    /// The place at the low end of each of those. The high end would often cost fewer calls, but
    /// blocks that are replaced in turn, as growing caches are, would lose their order.
    pub(super) fn places(&self) -> impl Iterator<Item = Option<Place>> {
        let rooms = self.holes().map(|hole| self.space.room_of(hole));
        rooms.map(|room| self.lowest(room.addresses.start, room))
    }

    /// The places at the low and the high end of a hole.
    pub(super) fn ends(&self, hole: IntervalId) -> impl Iterator<Item = Place> {
        let (interval, want) = (&self.space.placement()[hole], self.want);
        let starts = [lowest_start, highest_start].map(|end| end(interval, want.size, want.align));
        starts.into_iter().flatten().map(move |start| Place {
            room: self.space.room_of(hole),
            start,
        })
    }

    /// The lowest place in `room` that starts at `address` or above.
    pub(super) fn lowest(&self, address: u64, room: Room) -> Option<Place> {
        let start = align_up(address, self.want.align)?;
        let fits = start.checked_add(self.want.size)? <= room.addresses.end;
        fits.then_some(Place { room, start })
    }
}
