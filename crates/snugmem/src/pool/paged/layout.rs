//! What a framework asks of the pool beyond blocks: where its memory is, a block at a given
//! address, a new limit, and access for other devices.

use alloc::vec::Vec;

use super::{ArenaId, Paged, Want};
use crate::pool::{Engine, Error, Grant, Refusal, Request};
use crate::storage::VirtualMemory;

/// A run of addresses that has memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The first address, where a page starts.
    pub address: u64,
    /// A multiple of the page size.
    pub size: u64,
    /// The size of each of its pages.
    pub page_size: u64,
    /// Whether it is in a range for small blocks.
    pub is_for_small_blocks: bool,
}

impl<D: VirtualMemory> Paged<D> {
    /// The extents of one arena or of all, in address order.
    pub(crate) fn extents(&self, only: Option<ArenaId>) -> Vec<Extent> {
        let mut extents: Vec<Extent> = Vec::new();
        for (index, tier) in self.tiers.iter().enumerate() {
            let spaces = tier.spaces.iter().enumerate();
            let wanted = spaces.filter(|(at, _)| only.is_none_or(|arena| arena.index() == *at));
            for space in wanted.filter_map(|(_, space)| space.as_ref()) {
                extents.extend(space.slots.backed.runs().map(|run| Extent {
                    address: space.address_of(run.start),
                    size: space.offset_of(run.len()),
                    page_size: tier.page_size,
                    is_for_small_blocks: index == 0,
                }));
            }
        }
        extents.sort_unstable_by_key(|extent| extent.address);
        extents
    }

    /// Allocates a block at an address that is free and still backed.
    pub(crate) fn allocate_at(
        &mut self,
        arena: ArenaId,
        address: u64,
        request: &Request,
    ) -> Result<Grant, Refusal> {
        let want @ Want {
            size, lane, tier, ..
        } = self.want(arena, request)?;
        self.poll();
        let now = self.ledger.timeline.mark(lane);
        let space = self.tiers[tier]
            .spaces
            .get_mut(arena.index())
            .and_then(Option::as_mut);
        let is_aligned = address.is_multiple_of(self.unit.max(want.align));
        let span = space
            .filter(|_| is_aligned)
            .and_then(|space| space.take_at(address, size, now));
        Ok(self.grant(
            &want,
            request,
            span.ok_or(Error::AddressUnavailable { address })?,
        ))
    }

    pub(crate) fn set_limit(&mut self, bytes: u64) -> Result<(), Error> {
        self.ledger.limit = bytes.min(self.device.total_memory().unwrap_or(u64::MAX));
        self.poll();
        let excess = self
            .ledger
            .counts
            .held_bytes
            .saturating_sub(self.ledger.limit);
        self.shed_others(None, excess, 0)?;
        Ok(())
    }

    pub(crate) fn grant_access(&mut self, peer: usize) -> Result<(), Error> {
        if !self.peers.contains(&peer) {
            for space in self
                .tiers
                .iter_mut()
                .flat_map(|tier| &mut tier.spaces)
                .flatten()
            {
                self.device.grant_access(&mut space.range, peer)?;
            }
            self.peers.push(peer);
        }
        Ok(())
    }
}
