//! The owner of what is on the host, and why: the blocks that have spilled, and the tags that sleep.

#[cfg(feature = "std")]
mod sleep;
mod spill;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;

#[cfg(feature = "std")]
pub(super) use sleep::Mover;
pub(super) use spill::{
    check_allowance, could_waiting_help, count_spilled, need, would_remaking_help,
};

use super::addresses::Addresses;
use super::pages::{PageId, PageTable, SlotId};
use crate::pool::{DEFAULT_TAG, Error, Stats};

/// Names the arenas that sleep and wake together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TagId(usize);

impl TagId {
    pub const DEFAULT: Self = Self(0);
}

#[derive(Debug)]
struct Tag {
    name: String,
    is_asleep: bool,
}

#[derive(Debug, Default)]
pub(super) struct Residency {
    tags: Vec<Tag>,
    by_name: BTreeMap<String, TagId>,
    /// A slot is here if and only if it is asleep, with the host page that has its contents unless
    /// they were discarded.
    sleepers: BTreeMap<SlotId, Option<PageId>>,
    /// The bytes of those pages.
    saved_bytes: u64,
}

impl Residency {
    pub fn new() -> Self {
        let mut residency = Self::default();
        residency.tag(DEFAULT_TAG);
        residency
    }

    /// The tag with this name, which is made if need be.
    pub fn tag(&mut self, name: &str) -> TagId {
        *self.by_name.entry(name.into()).or_insert_with(|| {
            self.tags.push(Tag {
                name: name.into(),
                is_asleep: false,
            });
            TagId(self.tags.len() - 1)
        })
    }

    pub fn name(&self, tag: TagId) -> &str {
        &self.tags[tag.0].name
    }

    #[inline]
    pub fn is_asleep(&self, tag: TagId) -> bool {
        self.tags[tag.0].is_asleep
    }

    #[inline]
    pub fn check_awake(&self, tag: TagId) -> Result<(), Error> {
        match self.is_asleep(tag) {
            true => Err(Error::Asleep(self.name(tag).into())),
            false => Ok(()),
        }
    }

    /// The tags with these names, or all.
    #[cfg(feature = "std")]
    pub fn find(&self, names: Option<&[&str]>) -> Result<BTreeSet<TagId>, Error> {
        let find = |&name: &&str| {
            let tag = self.by_name.get(name).copied();
            tag.ok_or_else(|| Error::UnknownTag(name.into()))
        };
        match names {
            Some(names) => names.iter().map(find).collect(),
            None => Ok(self.by_name.values().copied().collect()),
        }
    }

    #[cfg(feature = "std")]
    pub fn sleeping_tags(&self) -> impl Iterator<Item = &str> {
        let asleep = self.tags.iter().filter(|tag| tag.is_asleep);
        asleep.map(|tag| tag.name.as_str())
    }

    #[cfg(feature = "std")]
    pub fn has_sleepers(&self, space: super::SpaceId) -> bool {
        let [first, last] = [0, usize::MAX].map(|slot| SlotId { space, slot });
        self.sleepers.range(first..last).next().is_some()
    }

    /// The host pages that have sleepers' contents.
    pub fn saved_pages(&self) -> BTreeSet<PageId> {
        self.sleepers.values().flatten().copied().collect()
    }

    pub fn check_invariants(&self, addresses: &Addresses, table: &PageTable, counts: &Stats) {
        let (mut sleepers, mut sleeping_bytes, mut spilled_bytes) = (0, 0, 0);
        for (id, space) in addresses.spaces() {
            let slots = &table[id];
            for slot in slots.all() {
                assert!(space.purpose.is_for_spills || !slots[slot].is_on_host);
                if slots[slot].is_asleep {
                    assert!(self.sleepers.contains_key(&SlotId { space: id, slot }));
                    assert!(self.is_asleep(addresses[space.arena].tag));
                    (sleepers, sleeping_bytes) = (sleepers + 1, sleeping_bytes + slots.bytes(slot));
                }
            }
            spilled_bytes += slots.spilled_bytes(0..usize::MAX);
        }
        assert_eq!(sleepers, self.sleepers.len());
        assert_eq!(sleeping_bytes, counts.sleeping_bytes);
        assert_eq!(spilled_bytes, counts.spilled_bytes);
        let saved = self.saved_pages().into_iter().map(|it| table.size_of(it));
        assert_eq!(self.saved_bytes, saved.sum::<u64>());
    }
}
