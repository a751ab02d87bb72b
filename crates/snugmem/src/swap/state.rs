//! All that the pager's lock guards, and what a gate does to it.

use alloc::borrow::ToOwned;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::backlog::Intake;
use super::blocks::Named;
use super::foresight::{Entry, Event};
use super::gate::{Launch, MOST_QUEUES};
use super::links::Links;
use super::policy::{Kind, Scene, Seen};
use super::queues::Queues;
use super::slot::{Place, Rest, Slot, SlotId, bytes_of, slots_of};
use super::table::Table;
use super::watch::Watch;
use super::{LAUNCH_WORK, Work};
use crate::storage::Stream;

/// An opaque launch keeps the slots of this many before it.
const LINGER: usize = 2;
/// While the device is short, this many host pages are kept spare.
const PINNED_AHEAD: usize = 8;

/// What swap has counted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub fetched_bytes: u64,
    pub evicted_bytes: u64,
    pub in_place_bytes: u64,
    pub stalled: Duration,
    pub maps: u64,
    pub unmaps: u64,
}

/// The slots of one launch, each once.
#[derive(Debug, Default)]
pub(super) struct Claim {
    /// Those that it names.
    pub slots: Vec<SlotId>,
    /// Those that it may reach by pointers in memory.
    pub nearby: Vec<SlotId>,
    pub work: Work,
    pub is_too_wide: bool,
}

/// What a stalled gate is waiting for.
#[derive(Debug, Default)]
pub(super) struct Demand {
    /// The slots to map on the device, and those to map in place. The last goes first.
    pub on_device: Vec<SlotId>,
    pub in_place: Vec<SlotId>,
    /// Whether the first kind may be mapped in place too.
    pub is_impatient: bool,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub table: Table,
    pub links: Links,
    pub queues: Queues,
    /// What foresight has still to hear of.
    pub events: Vec<Event>,
    /// The first address and the end of each block that was allocated, and not mapped, since the last launch.
    pub newborn: BTreeMap<u64, u64>,
    /// The slots of the last few launches, newest first.
    recent: [Vec<SlotId>; LINGER],
    pub demand: Demand,
    /// The frames that the pool is waiting to give back.
    pub owed_frames: u64,
    /// The slots to take off the device, whatever the policy thinks.
    pub banished: Vec<SlotId>,
    /// Whether the device has been short of frames. Until then nothing is planned.
    pub is_pressed: bool,
    /// Whether the plan is out of date.
    pub is_stale: bool,
    /// The [`Queues::advance`] before which no plan is made, unless frames are waited for. So once
    /// launches have stopped and finished, the mover comes to rest.
    pub plan_lasts_until: Work,
    /// Whether the plan has anything to fetch or to evict.
    pub has_chores: bool,
    /// Whether to pin no more host pages ahead of need, until the device is next short.
    pub is_host_full: bool,
    pub counts: Counts,
    pub intake: Intake,
    /// If there is one, it covers that which would be made now.
    pub watch: Option<Arc<Watch>>,
    /// Under it, how many launches get one fence.
    pub stride: usize,
    /// One that fails counts too, since its slot may have been barred meanwhile.
    pub unmaps_begun: u64,
}

impl Claim {
    /// A claim for no launch.
    pub fn of(slots: impl Iterator<Item = SlotId>) -> Self {
        Self {
            slots: slots.collect(),
            ..Self::default()
        }
    }
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.on_device.is_empty() && self.in_place.is_empty()
    }
}

impl State {
    pub fn new(page: u64) -> Self {
        Self {
            table: Table::new(page),
            ..Self::default()
        }
    }

    pub fn add_block(&mut self, addresses: &Range<u64>, is_small: bool) {
        let key = self.table.add_block(addresses, is_small);
        let slotted = if is_small { 0..0 } else { addresses.clone() };
        self.events.push(Event::Allocated(key, slotted));
    }

    pub fn remove_block(&mut self, address: u64, is_frozen: bool, stream: Option<Stream>) {
        let last = stream.and_then(|stream| self.queues.last_unfinished(stream));
        if let Some((key, addresses)) = self.table.remove_block(address, is_frozen, last) {
            self.events.push(Event::Freed(key));
            self.newborn.remove(&address);
            if self.table.swapped > 0 {
                self.banish_empty_in_place(slots_of(&addresses, self.table.page));
            }
            self.links.remove_block(key, addresses);
        }
    }

    /// Finds the slots of a launch that names these blocks, and logs it.
    pub fn claim(&mut self, launch: Launch, mut named: Vec<Named>) -> Claim {
        let bytes = named.iter().map(|it| it.extent.end - it.extent.start);
        let mut claim = Claim {
            work: LAUNCH_WORK + bytes.sum::<u64>(),
            slots: Vec::with_capacity(4 * named.len()),
            ..Claim::default()
        };
        // It may have been watched for nothing, and a guess may come to lead to it.
        (self.watch).take_if(|watch| named.iter().any(|it| watch.touches(&it.extent)));
        if launch.is_opaque {
            self.links.follow(&mut named, &self.table.blocks);
        }
        for block in named.iter().filter(|it| !it.is_small) {
            claim.slots.extend(self.live_slots(&block.extent));
        }
        make_set(&mut claim.slots);
        if launch.is_opaque && (self.is_pressed || !self.newborn.is_empty()) {
            claim.nearby = self.nearby(&claim.slots);
        }
        self.newborn.clear();

        let mut blocks = Vec::with_capacity(named.len());
        blocks.extend(named.iter().filter_map(|it| it.key));
        make_set(&mut blocks);
        if !blocks.is_empty() {
            self.events.push(Event::Launched(Entry {
                kernel: launch.kernel,
                begins: self.queues.now,
                blocks,
            }));
        }
        claim
    }

    /// The slots that an opaque launch may reach besides its `own`, which are then noted as recent.
    /// A new block is often the output of the next launch, and a workspace often has the addresses
    /// that the last few were given.
    fn nearby(&mut self, own: &[SlotId]) -> Vec<SlotId> {
        let is_mapped = |&id: &SlotId| {
            let slot = self.table.get(id);
            slot.is_some_and(|it| it.place == Place::Mapped && it.live != 0)
        };
        let is_other = |id: &SlotId| own.binary_search(id).is_err();
        let mut nearby = Vec::with_capacity(self.recent.iter().map(Vec::len).sum());
        for (&start, &end) in &self.newborn {
            nearby.extend(self.live_slots(&(start..end)).filter(is_other));
        }
        for slots in &self.recent {
            nearby.extend(slots.iter().copied().filter(is_other).filter(is_mapped));
        }
        make_set(&mut nearby);
        self.recent.rotate_right(1);
        own.clone_into(&mut self.recent[0]);
        nearby
    }

    pub fn bare_claim(&self, addresses: &Range<u64>) -> Claim {
        Claim::of(self.live_slots(addresses))
    }

    /// Whether the slots of a claim are all mapped on the device.
    pub fn is_mapped(&self, claim: &Claim) -> bool {
        let is_ready = |&id: &SlotId| {
            self.table
                .get(id)
                .is_some_and(|it| it.place == Place::Mapped)
        };
        claim.slots.iter().chain(&claim.nearby).all(is_ready)
    }

    /// Holds them if so, and says whether it did.
    pub fn hold_if_mapped(&mut self, claim: &Claim) -> bool {
        let is_ready = self.is_mapped(claim);
        if is_ready {
            self.hold(claim);
        }
        is_ready
    }

    /// Holds the slots of a claim, and demands those that are not mapped. Those for which other
    /// holders leave no frame are mapped in place.
    pub fn demand(&mut self, claim: &mut Claim, is_impatient: bool) {
        let table = &self.table;
        let is_taken = |id: &SlotId| {
            table
                .get(*id)
                .is_some_and(|it| it.holds > 0 && it.is_mapped())
        };
        let held = table
            .slots()
            .filter(|(_, it)| it.holds > 0 && it.frame.is_some());
        let room = table
            .frames
            .count
            .saturating_sub(held.count() as u64 + self.owed_frames) as usize;
        // A block may have been freed since the claim was made.
        for list in [&mut claim.slots, &mut claim.nearby] {
            list.retain(|&id| table.get(id).is_some_and(|it| it.live != 0));
        }
        let mut wanted = Vec::from_iter(claim.slots.iter().copied().filter(|id| !is_taken(id)));
        if wanted.len() + claim.nearby.len() > room {
            claim.nearby.clear();
        }
        wanted.extend(claim.nearby.iter().filter(|id| !is_taken(id)));
        wanted.sort_by_key(|&id| match &table[id] {
            slot if slot.place == Place::InPlace => 3,
            slot if slot.is_swapped() => 2,
            slot => u8::from(slot.frame.is_none()),
        });
        self.demand.in_place = wanted.split_off(room.min(wanted.len()));
        claim.is_too_wide = !self.demand.in_place.is_empty();
        wanted.reverse();
        self.demand.on_device = wanted;
        self.demand.is_impatient = is_impatient;
        self.hold(claim);
        self.note_need();
    }

    /// Notes that the pool waits for so many frames.
    pub fn owe(&mut self, frames: u64) {
        self.owed_frames = self.owed_frames.max(frames);
        self.note_need();
    }

    fn note_need(&mut self) {
        let is_short = self.needed_frames() > self.table.frames.spare.len() as u64;
        if !self.is_pressed && (is_short || !self.demand.in_place.is_empty()) {
            (self.is_pressed, self.is_host_full) = (true, false);
        }
        self.is_stale = true;
    }

    /// The host pages that `more` occupied slots would lack.
    pub fn lacking(&self, more: u64) -> u64 {
        self.table.pages_lacking(more, self.owed_frames)
    }

    /// Whether to pin another page ahead of need, if there may be `most`.
    pub fn lacks_host_pages(&self, most: u64) -> bool {
        let stock = &self.table.host_pages;
        self.is_pressed
            && !self.is_host_full
            && stock.spare.len() < PINNED_AHEAD
            && stock.count < most
    }

    /// An empty slot that is mapped in place is of no use, and has a host page.
    pub fn banish_empty_in_place(&mut self, slots: impl IntoIterator<Item = SlotId>) {
        let is_useless = |&id: &SlotId| {
            self.table
                .get(id)
                .is_some_and(|it| it.place == Place::InPlace && it.live == 0)
        };
        self.banished.extend(slots.into_iter().filter(is_useless));
    }

    /// Whether the demand has been met.
    pub fn is_served(&mut self) -> bool {
        let (
            table,
            Demand {
                on_device,
                in_place,
                is_impatient,
            },
        ) = (&self.table, &mut self.demand);
        let is_there = |it: &Slot| it.place == Place::Mapped || *is_impatient && it.is_mapped();
        on_device.retain(|&id| !is_there(&table[id]) && table[id].live != 0);
        in_place.retain(|&id| !table[id].is_mapped() && table[id].live != 0);
        self.demand.is_empty()
    }

    /// How many slots and frames a gate or the pool is waiting for.
    pub fn awaited(&mut self) -> usize {
        self.is_served();
        let demanded = self.demand.on_device.len() + self.demand.in_place.len();
        demanded + self.banished.len() + self.owed_frames as usize
    }

    /// Whether the mover must go on, whatever its plan.
    pub fn is_due(&mut self) -> bool {
        self.awaited() > 0 || self.queues.len() > MOST_QUEUES
    }

    /// Notes that a claim's work is queued, and returns the work on `stream` that no fence follows.
    pub fn add_launch(&mut self, claim: &Claim, stream: Stream) -> Work {
        let unfenced = self.queues.add(stream, claim.work);
        self.release(claim, Some((stream, self.queues.now)));
        unfenced
    }

    /// Lets go of a claim's slots, which `launch` uses if there was one.
    pub fn release(&mut self, claim: &Claim, launch: Option<(Stream, Work)>) {
        let (page, mut is_in_place) = (self.table.page, false);
        for &id in claim.slots.iter().chain(&claim.nearby) {
            let slot = self.table.get_mut(id);
            slot.holds -= 1;
            is_in_place |= slot.place == Place::InPlace;
            if let Some(launch) = launch {
                slot.uses.add(launch);
                slot.uses.forget_finished(&self.queues);
                slot.last_use = launch.1;
                if slot.place == Place::InPlace {
                    self.counts.in_place_bytes += bytes_of(slot.live, page);
                }
            }
            if slot.live == 0 {
                self.table.change(id, |_| ());
            }
        }
        if is_in_place {
            self.banish_empty_in_place(claim.slots.iter().copied());
        }
    }

    pub fn note_mapped(&mut self, id: SlotId) {
        self.counts.maps += 1;
        self.table.change(id, |slot| {
            slot.place = slot.frame.map_or(Place::InPlace, |_| Place::Mapped);
            slot.contents = 0;
        });
    }

    /// Any block that it has by now may have been written, with or without the gate.
    pub fn note_unmapped(&mut self, id: SlotId) {
        self.counts.unmaps += 1;
        self.table.change(id, |slot| {
            slot.contents |= slot.live;
            slot.place = slot.frame.map_or(Place::Away, |_| Place::Unsaved);
            if let (None, Some(copy)) = (slot.frame, &mut slot.copy) {
                (copy.saved, copy.digests) = (slot.contents, None);
            }
        });
    }

    /// The frames that are waited for, beyond those that the demanded slots have.
    pub fn needed_frames(&self) -> u64 {
        let bare = (self.demand.on_device.iter()).filter(|&&id| self.table[id].frame.is_none());
        self.owed_frames + bare.count() as u64
    }

    pub fn scene(&self) -> Scene {
        let table = &self.table;
        let free = table
            .slots()
            .filter(|(_, it)| it.holds == 0 && it.rest == Rest::Awake);
        let slots = free.filter_map(|(id, slot)| {
            let kind = match slot.place {
                Place::Mapped if slot.live == 0 => Kind::Empty,
                Place::Mapped => Kind::Resident,
                Place::Unsaved if slot.copy.is_none() => return None,
                Place::Unsaved | Place::Leaving | Place::Arriving | Place::Standby => Kind::Standby,
                Place::InPlace => Kind::Swapped(bytes_of(slot.live, table.page)),
                Place::Away if slot.contents != 0 => {
                    Kind::Swapped(bytes_of(slot.contents, table.page))
                }
                Place::Away | Place::Changing => return None,
            };
            Some(Seen {
                id,
                kind,
                wait: self.queues.wait_for(slot),
                last_use: slot.last_use,
            })
        });
        Scene {
            page: table.page,
            slots: slots.collect(),
            frames: table.frames.count,
            spare_frames: table.frames.spare.len() as u64,
            needed_frames: self.needed_frames(),
            lag: self.queues.lag(),
        }
    }

    pub fn check_invariants(&self) {
        let Self { table, links, .. } = self;
        table.check_invariants();
        assert_eq!(table.pages_lacking(0, 0), 0, "every block has a page");
        assert!((self.watch.iter()).all(|it| it.covers(&Watch::new(table, links))));
    }

    fn live_slots(&self, addresses: &Range<u64>) -> impl Iterator<Item = SlotId> + use<'_> {
        let is_live = |&id: &SlotId| {
            self.table
                .get(id)
                .is_some_and(|it| it.live != 0 && it.rest == Rest::Awake)
        };
        slots_of(addresses, self.table.page).filter(is_live)
    }

    pub fn hold(&mut self, claim: &Claim) {
        for &id in claim.slots.iter().chain(&claim.nearby) {
            self.table.get_mut(id).holds += 1;
        }
    }
}

fn make_set(list: &mut Vec<u64>) {
    list.sort_unstable();
    list.dedup();
}
