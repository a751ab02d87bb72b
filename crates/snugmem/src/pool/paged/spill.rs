//! Blocks for which the device has no room, and the host pages behind them.
//!
//! Such a block is planned like any other, but in its arena's overflow space. It gets all the
//! device pages that can be had, and host pages for the rest. Those are slow to make, so they stay
//! mapped after the block is freed.

use super::pages::Location;
use super::{Paged, SMALL_BLOCK, Want};
use crate::placement::Lane;
use crate::pool::shortage::{Allowance, Need};
use crate::pool::{Error, Grant, Refusal, Request, Spills};
use crate::storage::VirtualMemory;

/// The pool leaves the process this much host memory. The system kills it for taking the last.
const HOST_RESERVE: u64 = 512 << 20;

pub(super) fn check_allowance(
    bytes: u64,
    page_size: u64,
    device: &impl VirtualMemory,
) -> Result<(), Error> {
    if bytes > 0 {
        let has_host_pages = device.available_host_memory().is_some();
        Error::check_setting(
            has_host_pages,
            "spill",
            "the device has no pages in host memory",
        )?;
        let reason = "it must be zero, or at least the page size";
        Error::check_setting(bytes >= page_size, "spill", reason)?;
    }
    Ok(())
}

impl<D: VirtualMemory> Paged<D> {
    /// Serves a request that its own space was short of memory for, just after a poll.
    #[cold]
    pub(super) fn spill(
        &mut self,
        request: &Request,
        want: &Want,
        spills: Spills,
    ) -> Result<Grant, Refusal> {
        let is_allowed = self.ledger.allowance > 0 && request.may_spill && spills != Spills::Never;
        if !is_allowed || !self.ledger.could_fit(request) {
            return Err(Refusal::Short);
        }
        let (may_wait, on_offer) = (
            spills != Spills::Now,
            self.pages_on_offer(want.tier, want.lane),
        );
        if may_wait && self.could_waiting_help(want, on_offer) {
            return Err(Refusal::Short);
        }
        let want = &Want {
            space: want.space.arena().overflow(),
            ..*want
        };
        self.reserve_space(want)?;
        let place = self
            .choose_old_addresses_first(want)
            .ok_or(Refusal::Short)?;
        let (tier, needed) = (&self.tiers[want.tier], self.plan.gaps.len());
        let pages = tier.space(want.space).pages_needed(place.start, want.size) as u64;
        self.plan
            .add_host_slots(tier, want, &place, &self.ledger.timeline);
        let gathered = self.gather_device_pages(want).and_then(|()| {
            self.plan.keep_host_slots(needed);
            let on_host = self.plan.host_pages(&self.tiers[want.tier], want) as u64;
            // Unfinished work keeps host pages where idle device pages could be.
            if may_wait && on_host > pages.saturating_sub(on_offer) + 1 {
                return Err(Refusal::Short);
            }
            self.gather_host_pages(want, on_host)
        });
        self.map_supply(want, gathered)?;
        let span = self.commit(want, &place);
        self.count_spilled();
        Ok(self.grant(want, request, span))
    }

    /// Waiting frees what other streams have pending. It also lets the stream's own idle pages
    /// change size, and opens the places that its work rules out.
    ///
    /// It is avoided otherwise, because the device then stands still while pages are made.
    fn could_waiting_help(&self, want: &Want, on_offer: u64) -> bool {
        let (page_size, others) = (self.tiers[want.tier].page_size, Some(want.tier));
        let busy = self.idle_in_others(others, want.lane) - self.idle_in_others(others, Lane::OPEN);
        let nearly_fits = on_offer > 0 && on_offer + 2 >= want.size.div_ceil(page_size);
        self.ledger.timeline.pending_for(want.lane) > 0 || busy >= page_size || nearly_fits
    }

    /// How many device pages of a tier `heir` could have now, idle or new.
    fn pages_on_offer(&self, tier: usize, heir: Lane) -> u64 {
        self.idle_bytes(tier, heir) / self.tiers[tier].page_size + self.pages_in_room(tier)
    }

    /// Supplies as many gaps as it can with device pages.
    fn gather_device_pages(&mut self, want: &Want) -> Result<(), Refusal> {
        let missing = self.borrow(want, Location::Device);
        if missing == 0 {
            return Ok(());
        }
        match self.grow(want, missing.min(self.pages_in_room(want.tier) as usize)) {
            Err(Refusal::Short) => Ok(()),
            outcome => outcome,
        }
    }

    /// How many pages a tier could make, if the others gave back their idle ones.
    fn pages_in_room(&self, tier: usize) -> u64 {
        let others = self.idle_in_others(Some(tier), Lane::OPEN);
        self.ledger.room(&self.device).saturating_add(others) / self.tiers[tier].page_size
    }

    /// Supplies the other gaps with host pages, if the allowance has room for `added` more.
    fn gather_host_pages(&mut self, want: &Want, added: u64) -> Result<(), Refusal> {
        let (page_size, allowance) = (self.tiers[want.tier].page_size, self.ledger.allowance);
        if self.ledger.counts.spilled_bytes + added * page_size > allowance {
            return Err(Refusal::Short);
        }
        let missing = self.borrow(want, Location::Host);
        if missing == 0 {
            return Ok(());
        }
        let bytes = missing as u64 * page_size;
        for tier in self.other_tiers(Some(want.tier)) {
            let excess = (self.unsaved_host_bytes() + bytes).saturating_sub(allowance);
            let count = excess.div_ceil(self.tiers[tier].page_size);
            self.shed(tier, Location::Host, count as usize)?;
        }
        if self.unsaved_host_bytes() + bytes > allowance {
            return Err(Refusal::Short);
        }
        // Other processes may be spilling too, so the host is asked before each page.
        (1..=missing as u64).rev().try_for_each(|left| {
            if left * page_size > self.host_room() {
                return Err(Refusal::Short);
            }
            self.add_new_page(want, Location::Host)
        })
    }

    /// The bytes in the host pages that do not have the contents of a sleeping slot.
    fn unsaved_host_bytes(&self) -> u64 {
        let saved = self.tiers.iter().map(|tier| {
            let sleeping = tier
                .reserved()
                .flat_map(|(_, space)| space.sleeping.values());
            sleeping.flatten().count() as u64 * tier.page_size
        });
        self.ledger.counts.host_bytes - saved.sum::<u64>()
    }

    /// The host memory that the pool may still take.
    pub(super) fn host_room(&self) -> u64 {
        let available = self.device.available_host_memory().unwrap_or(0);
        available.saturating_sub(HOST_RESERVE)
    }

    /// Brings the count of spilled bytes up to date, and warns of the first.
    #[cold]
    pub(super) fn count_spilled(&mut self) {
        let counts = &mut self.ledger.counts;
        counts.spilled_bytes = 0;
        for tier in &self.tiers {
            for (_, space) in tier.reserved().filter(|(id, _)| id.is_overflow()) {
                let pages = space.kept().count_common(&space.slots.on_host);
                counts.spilled_bytes += pages * tier.page_size;
            }
        }
        #[cfg(feature = "std")]
        if counts.peak_spilled_bytes == 0 && counts.spilled_bytes > 0 {
            warn();
        }
        counts.peak_spilled_bytes = counts.peak_spilled_bytes.max(counts.spilled_bytes);
    }

    /// The pages that `request` lacks, and the allowance that would make up for them.
    pub(super) fn pages_lacking(&self, request: &Request, free: u64) -> Need {
        let tier = usize::from(request.bytes > SMALL_BLOCK);
        let page_size = self.tiers[tier].page_size;
        // One page more, since the block need not start where a slot does.
        let bytes = (request.bytes.div_ceil(page_size) + 1) * page_size;
        let on_device = self.pages_on_offer(tier, Lane::OPEN) * page_size;
        let on_host = bytes.saturating_sub(on_device).max(page_size);
        let allowance = (self.ledger.counts.spilled_bytes + on_host).max(self.tiers[1].page_size);
        let spill = if !request.may_spill || self.device.available_host_memory().is_none() {
            Allowance::Useless
        } else if on_host > self.host_room() {
            Allowance::HostIsFull
        } else if allowance > self.ledger.allowance {
            Allowance::Needed(allowance)
        } else {
            Allowance::Useless
        };
        Need {
            growth: bytes.saturating_sub(self.idle_in_others(None, Lane::OPEN)),
            free,
            spill,
        }
    }
}

#[cfg(feature = "std")]
fn warn() {
    use std::io::Write;

    let warning = "the device is full, so blocks now spill to host memory, which is slower";
    // A closed standard error must not fail the request.
    _ = writeln!(std::io::stderr(), "snugmem: {warning}");
}
