//! The addresses that a launch must not name without a look at the state.
//!
//! A launch that names none of them reaches only mapped slots. So it can go into the backlog
//! although other slots are swapped. Whatever may make that untrue drops the watch.

use alloc::vec::Vec;
use core::ops::Range;

use super::Set;
use super::links::Links;
use super::slot::Place;
use super::table::Table;

/// In order, and no two touch.
#[derive(Debug, Default)]
pub(super) struct Watch(Vec<Range<u64>>);

impl Watch {
    /// It has the blocks that are not all mapped, and all that may lead to them. A table of
    /// pointers and a frozen arena's freed block are watched wherever they lead.
    pub fn new(table: &Table, links: &Links) -> Self {
        let (blocks, page) = (&table.blocks, table.page);
        let unmapped = table.slots().filter(|it| it.1.place != Place::Mapped);
        let unmapped = unmapped.flat_map(|(id, _)| blocks.touching(id * page..(id + 1) * page));
        let (mut extents, keys): (Vec<_>, Set<_>) = (unmapped.chain(links.holders(blocks)))
            .map(|(extent, block)| (extent, block.key))
            .unzip();
        let guessed = links.guessed_to_reach(&keys);
        extents.extend(guessed.filter_map(|it| Some(blocks.around(it)?.0)));
        extents.extend(blocks.former());

        extents.sort_unstable_by_key(|it| it.start);
        extents.dedup_by(|next, joined| {
            let is_joined = next.start <= joined.end;
            if is_joined {
                joined.end = joined.end.max(next.end);
            }
            is_joined
        });
        Self(extents)
    }

    pub fn touches(&self, addresses: &Range<u64>) -> bool {
        (self.first_to_end_after(addresses.start)).is_some_and(|it| it.start < addresses.end)
    }

    pub fn has_any(&self, addresses: &[u64]) -> bool {
        (addresses.iter()).any(|&at| self.touches(&(at..at.saturating_add(1))))
    }

    /// Whether it has every address that `other` has.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|theirs| {
            let own = self.first_to_end_after(theirs.start);
            own.is_some_and(|own| own.start <= theirs.start && theirs.end <= own.end)
        })
    }

    fn first_to_end_after(&self, address: u64) -> Option<&Range<u64>> {
        self.0.get(self.0.partition_point(|it| it.end <= address))
    }
}
