//! Which driver call comes next. What a gate or the pool waits for goes before the plan.

use alloc::vec::Vec;

use super::{Job, Mover};
use crate::swap::slot::{PageId, Place, Rest, SlotId};
use crate::swap::state::State;
use crate::swap::table::Table;

/// How many pages may be on their way in, and out. More would keep a page that a gate waits for
/// behind others. Fewer would leave the bus idle during a map, which waits for a copy out to end.
const ARRIVALS: usize = 3;
const DEPARTURES: usize = 3;

impl Mover {
    pub(super) fn choose(&mut self, state: &mut State) -> Option<Job> {
        self.serve_demand(state)
            .or_else(|| self.pay_frame(state))
            .or_else(|| self.save(state))
            .or_else(|| self.fetch_ahead(state))
            .or_else(|| self.evict(state))
    }

    pub(super) fn serve_demand(&mut self, state: &mut State) -> Option<Job> {
        if state.is_served() {
            return None;
        }
        for at in (0..state.demand.on_device.len()).rev() {
            if let Some(job) = self.bring(state.demand.on_device[at], 0, state) {
                return Some(job);
            }
        }
        let State { table, demand, .. } = state;
        let can_map = |&id: &SlotId| match table[id].place {
            Place::Standby | Place::Unsaved => true,
            Place::Away => table.give_copy(id),
            _ => false,
        };
        let impatient = demand.on_device.iter().filter(|_| demand.is_impatient);
        (demand.in_place.iter().chain(impatient).copied())
            .find(can_map)
            .map(Job::Map)
    }

    /// The next call that brings a slot nearer to being mapped on the device. It leaves `spared`
    /// frames for others.
    fn bring(&mut self, id: SlotId, spared: u64, state: &mut State) -> Option<Job> {
        let slot = state.table.get(id)?;
        match slot.place {
            Place::Standby | Place::Unsaved => Some(Job::Map(id)),
            Place::InPlace if state.queues.has_finished(slot) => Some(Job::Unmap(id)),
            Place::Away if slot.contents != 0 && self.arrivals.len() >= ARRIVALS => None,
            Place::Away if slot.live != 0 => {
                let frame = self.take_frame(spared, state)?;
                state.table.change(id, |slot| {
                    slot.frame = Some(frame);
                    let is_blank = slot.contents == 0;
                    slot.place = if is_blank {
                        Place::Standby
                    } else {
                        Place::Arriving
                    };
                    Some(if is_blank {
                        Job::Map(id)
                    } else {
                        Job::Fetch(id)
                    })
                })
            }
            _ => None,
        }
    }

    /// A spare frame, or else that of the best donor.
    fn take_frame(&mut self, spared: u64, State { table, .. }: &mut State) -> Option<PageId> {
        while table.frames.spare.len() as u64 <= spared {
            let can_give = |&id: &SlotId| {
                let slot = table.get(id);
                slot.is_some_and(|it| it.place == Place::Standby && it.holds == 0)
                    && !self.plan.wanted.contains(&id)
            };
            let donor = self.plan.donors.iter().rposition(can_give)?;
            table.take_frame(self.plan.donors.remove(donor));
        }
        table.frames.spare.pop()
    }

    fn pay_frame(&mut self, state: &mut State) -> Option<Job> {
        (state.owed_frames > 0).then_some(())?;
        self.take_frame(0, state).map(Job::Release)
    }

    fn save(&mut self, State { table, .. }: &mut State) -> Option<Job> {
        let unsaved = Vec::from_iter(table.unsaved.iter().copied());
        unsaved
            .into_iter()
            .find(|&id| table.give_copy(id))
            .map(Job::Save)
    }

    fn fetch_ahead(&mut self, state: &mut State) -> Option<Job> {
        let (table, wanted) = (&state.table, &mut self.plan.wanted);
        wanted.retain(|&id| {
            table.get(id).is_some_and(|it| {
                it.place != Place::Mapped && it.holds == 0 && it.rest == Rest::Awake
            })
        });
        let spared = state.needed_frames();
        // What a gate waits for has the bus first.
        let is_swapped = |&id: &SlotId| state.table[id].is_swapped();
        let has_bus = !state.demand.on_device.iter().any(is_swapped);
        for at in 0..self.plan.wanted.len() {
            let id = self.plan.wanted[at];
            let is_swapped = state.table[id].is_swapped();
            if let Some(job) = (has_bus || !is_swapped)
                .then(|| self.bring(id, spared, state))
                .flatten()
            {
                return Some(job);
            } else if state.table[id].place == Place::Away {
                break;
            }
        }
        None
    }

    fn evict(&mut self, state: &mut State) -> Option<Job> {
        let State {
            table,
            queues,
            banished,
            ..
        } = state;
        let has_room = self.departures.len() + table.unsaved.len() < DEPARTURES;
        // A victim gets its host page first. One that could get none would keep its frame for good.
        let is_ready = |id: SlotId, table: &mut Table| {
            let slot = &table[id];
            let is_blank = slot.live == 0 || slot.rest == Rest::Discarded;
            slot.is_mapped()
                && queues.is_quiet(slot)
                && (is_blank || has_room && table.give_copy(id))
        };
        banished.retain(|&id| {
            if table
                .get(id)
                .is_some_and(|it| it.place == Place::Standby && it.holds == 0)
            {
                table.take_frame(id);
            }
            table
                .get(id)
                .is_some_and(|it| it.place != Place::Away && it.holds == 0)
        });
        if let Some(&id) = banished.iter().find(|&&id| is_ready(id, table)) {
            return Some(Job::Unmap(id));
        }
        self.plan.victims.retain(|&(id, last_use)| {
            let slot = table.get(id);
            slot.is_some_and(|it| {
                it.place == Place::Mapped && it.last_use == last_use && it.holds == 0
            })
        });
        let at = self
            .plan
            .victims
            .iter()
            .position(|it| is_ready(it.0, table))?;
        Some(Job::Unmap(self.plan.victims.remove(at).0))
    }
}
