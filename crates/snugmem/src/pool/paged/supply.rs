//! Getting pages for a plan, within the limit, and giving idle ones back.

use alloc::vec::Vec;

use super::pages::{Location, PageId, SlotId};
use super::{Paged, Want};
use crate::placement::Lane;
use crate::pool::Refusal;
use crate::storage::{IoError, VirtualMemory};

/// Growth past the live peak plus this fraction of it is paid for with idle pages of another size.
const TOLERATED_WASTE: u64 = 100;
/// Short of the limit, a tier keeps idle this fraction of the live peak, and at least
/// [`KEPT_BYTES`]. Otherwise two tiers would take the same memory from each other on every step.
const KEPT_FRACTION: u64 = 256;
const KEPT_BYTES: u64 = 8 << 20;
/// Before this many pages are made, the driver is asked whether it has room.
const PAGES_WORTH_ASKING: u64 = 32;

impl<D: VirtualMemory> Paged<D> {
    /// Maps a device page at every gap of the plan.
    pub(super) fn map_gaps(&mut self, want: &Want) -> Result<(), Refusal> {
        let missing = self.borrow(want, Location::Device);
        let outcome = self.grow(want, missing);
        self.map_supply(want, outcome)
    }

    /// Adds idle pages to the plan's supply, and returns how many gaps are left.
    pub(super) fn borrow(&mut self, want: &Want, location: Location) -> usize {
        let (tier, timeline) = (&self.tiers[want.tier], &self.ledger.timeline);
        self.plan.borrow(tier, want, location, timeline)
    }

    /// Maps the plan's supply at its gaps, if it was `gathered`.
    ///
    /// No page has a new home yet, so after a failure only the new pages must go back: a mapping
    /// that nothing uses is harmless.
    pub(super) fn map_supply(
        &mut self,
        want: &Want,
        gathered: Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let tier = &mut self.tiers[want.tier];
        let outcome = gathered.and_then(|()| {
            for (&slot, &page) in self.plan.gaps.iter().zip(&self.plan.supply) {
                let at = SlotId {
                    space: want.space,
                    slot,
                };
                match tier.map(page, at, &mut self.device, &mut self.ledger.counts) {
                    // Page tables take device memory too.
                    Err(IoError::OutOfMemory { .. }) => return Err(Refusal::Short),
                    outcome => outcome?,
                }
            }
            Ok(())
        });
        if outcome.is_err() {
            for page in self.plan.made.drain(..).rev() {
                // A page that the driver will not take back stays idle, and counted.
                _ = tier.release(page, &mut self.device, &mut self.ledger.counts);
            }
        }
        outcome
    }

    /// Adds `count` new device pages to the plan's supply.
    pub(super) fn grow(&mut self, want: &Want, count: usize) -> Result<(), Refusal> {
        if count == 0 {
            return Ok(());
        }
        let page_size = self.tiers[want.tier].page_size;
        self.make_room(want, count as u64 * page_size)?;
        let enough = self.plan.supply.len() + count;
        while self.plan.supply.len() < enough {
            match self.add_new_page(want, Location::Device) {
                // Something else has the memory, so the pool is at its limit.
                Err(Refusal::Short) if self.shed_others(Some(want.tier), page_size, 0)? > 0 => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn add_new_page(&mut self, want: &Want, location: Location) -> Result<(), Refusal> {
        match self.tiers[want.tier].create(location, &mut self.device, &mut self.ledger.counts) {
            Ok(page) => {
                self.plan.supply.push(page);
                self.plan.made.push(page);
                Ok(())
            }
            Err(IoError::OutOfMemory { .. }) => Err(Refusal::Short),
            Err(error) => Err(error.into()),
        }
    }

    /// Gives back idle pages of other sizes, so that `bytes` more stay within the limit, and as
    /// far as is worthwhile within the tolerated waste.
    fn make_room(&mut self, want: &Want, bytes: u64) -> Result<(), Refusal> {
        let counts = self.ledger.counts;
        let over_limit = (counts.held_bytes + bytes).saturating_sub(self.ledger.limit);
        // Making many pages only to give them all back would starve others for nothing.
        let is_many = bytes / self.tiers[want.tier].page_size >= PAGES_WORTH_ASKING;
        // A pool that spills meets a full device again and again.
        let asks = is_many || self.ledger.headroom > 0 || self.ledger.allowance > 0;
        let free = if asks {
            self.ledger.free_on(&self.device)
        } else {
            u64::MAX
        };
        let over_limit = over_limit.max(bytes.saturating_sub(free));
        if over_limit > 0 {
            self.shed_or_refuse(Some(want.tier), over_limit)?;
        }
        let peak_live = counts.peak_live_bytes.max(counts.live_bytes + want.size);
        let tolerated = counts
            .peak_held_bytes
            .max(peak_live + peak_live / TOLERATED_WASTE);
        let excess = (self.ledger.counts.held_bytes + bytes).saturating_sub(tolerated);
        self.shed_others(
            Some(want.tier),
            excess,
            KEPT_BYTES.max(peak_live / KEPT_FRACTION),
        )?;
        Ok(())
    }

    /// Gives back at least `bytes` from the tiers but `spared`, or else nothing.
    pub(super) fn shed_or_refuse(
        &mut self,
        spared: Option<usize>,
        bytes: u64,
    ) -> Result<(), Refusal> {
        if self.idle_in_others(spared, Lane::OPEN) < bytes {
            return Err(Refusal::Short);
        }
        self.shed_others(spared, bytes, 0)?;
        Ok(())
    }

    /// Gives back about `bytes` from the tiers but `spared`, leaving each `kept` bytes idle.
    /// Returns how many bytes went back.
    pub(super) fn shed_others(
        &mut self,
        spared: Option<usize>,
        bytes: u64,
        kept: u64,
    ) -> Result<u64, IoError> {
        let mut shed = 0;
        for tier in self.other_tiers(spared) {
            if shed < bytes {
                let page_size = self.tiers[tier].page_size;
                let spare = self.idle_bytes(tier, Lane::OPEN).saturating_sub(kept) / page_size;
                let count = spare.min((bytes - shed).div_ceil(page_size));
                self.shed(tier, Location::Device, count as usize)?;
                shed += count * page_size;
            }
        }
        Ok(shed)
    }

    /// Gives back up to `count` of a tier's idle pages whose work has finished.
    pub(super) fn shed(
        &mut self,
        tier: usize,
        location: Location,
        count: usize,
    ) -> Result<(), IoError> {
        self.complete_copies()?;
        let tier = &mut self.tiers[tier];
        let idle = tier
            .idle(location, Lane::OPEN, &self.ledger.timeline)
            .map(|(page, _)| page);
        let pages: Vec<PageId> = idle.take(count).collect();
        pages
            .into_iter()
            .try_for_each(|page| tier.release(page, &mut self.device, &mut self.ledger.counts))
    }

    /// Waits for the copies that may be running.
    pub(super) fn complete_copies(&mut self) -> Result<(), IoError> {
        if self.is_copying {
            self.device.relocation_complete()?;
            self.is_copying = false;
        }
        Ok(())
    }

    /// The device bytes of a tier that `heir` may have now.
    pub(super) fn idle_bytes(&self, tier: usize, heir: Lane) -> u64 {
        let tier = &self.tiers[tier];
        tier.idle(Location::Device, heir, &self.ledger.timeline)
            .count() as u64
            * tier.page_size
    }

    /// The same, summed over the tiers but `spared`.
    pub(super) fn idle_in_others(&self, spared: Option<usize>, heir: Lane) -> u64 {
        let tiers = self.other_tiers(spared);
        tiers.map(|tier| self.idle_bytes(tier, heir)).sum()
    }

    pub(super) fn other_tiers(
        &self,
        spared: Option<usize>,
    ) -> impl Iterator<Item = usize> + use<D> {
        (0..self.tiers.len()).filter(move |&tier| Some(tier) != spared)
    }
}
