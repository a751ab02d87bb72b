//! What to fetch, and what to evict. It only reads, and returns a plan.
//!
//! 1. The victim is the slot whose next use is furthest off.
//! 2. Transfers begin as late as lets the bus finish in time. Earlier ones would take the frames
//!    of slots that are needed sooner, and miss the better victims that are still to come.
//! 3. A slot is fetched only into a frame that nothing needs before it.
//!
//! An evicted slot keeps its frame until another needs that, so a wrong guess costs only a map.

use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::foresight::{NextUse, Outlook};
use super::slot::SlotId;
use super::{BUS_WORK, Work};

/// Transfers are planned as if they took this many times as long, and began this many pages late.
const MARGIN: u64 = 2;
const LATE_PAGES: u64 = 4;
/// This fraction of the frames is kept on standby, for what is not foreseen.
const RESERVE: u64 = 32;
/// A slot is busy if its launches will outlast the transfer of this many pages.
const BUSY_PAGES: u64 = 2;
/// A plan with nothing to do holds for the transfer of this many. Planning slows the launches.
const IDLE_PAGES: u64 = 8;

/// What a slot is, as far as the policy cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Mapped, with no block.
    Empty,
    /// Mapped, with blocks.
    Resident,
    /// Unmapped, with a frame that it can do without, now or soon.
    Standby,
    /// On the host, with so many bytes to fetch.
    Swapped(u64),
}

/// A slot that no pass holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seen {
    pub id: SlotId,
    pub kind: Kind,
    /// The work that the device has still to do before its launches have all finished.
    pub wait: Work,
    pub last_use: Work,
}

/// What the policy looks at.
#[derive(Debug, Default)]
pub(super) struct Scene {
    pub page: u64,
    pub slots: Vec<Seen>,
    pub frames: u64,
    pub spare_frames: u64,
    /// The frames that a gate or the pool is waiting for.
    pub needed_frames: u64,
    /// The work by which the device is behind the host.
    pub lag: Work,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// The slots to fetch or to map, soonest first.
    pub wanted: VecDeque<SlotId>,
    /// The slots to evict, each with its last use. One that has been used since is spared.
    pub victims: Vec<(SlotId, Work)>,
    /// The slots that are or will be on standby, and may lose their frames. The last goes first.
    pub donors: Vec<SlotId>,
}

impl Plan {
    pub fn has_chores(&self) -> bool {
        !self.wanted.is_empty() || !self.victims.is_empty()
    }

    /// The work for which it holds, unless a gate comes to wait.
    pub fn lasts(&self, page: u64) -> Work {
        page * BUS_WORK * if self.has_chores() { 1 } else { IDLE_PAGES }
    }
}

/// A moment ahead.
#[derive(Clone, Copy, Debug)]
struct Moment {
    after: Work,
    /// The slot that must be mapped by then, if that is why this is a moment.
    due: Option<Seen>,
    /// The most frames that new blocks take until then.
    growth: i64,
    /// The most that they and the slots due take, beyond those that can be had with no eviction.
    deficit: i64,
}

impl Scene {
    /// The work that the device does while `bytes` cross the bus, with the margins.
    fn lead(&self, bytes: u64) -> Work {
        (MARGIN * bytes + LATE_PAGES * self.page) * BUS_WORK
    }

    fn is_busy(&self, slot: &Seen) -> bool {
        slot.wait > BUSY_PAGES * self.page * BUS_WORK
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Seen> {
        self.slots.iter().filter(move |slot| slot.kind == kind)
    }
}

pub(super) fn plan(scene: &Scene, outlook: &Outlook) -> Plan {
    let mut donors = Vec::from_iter(scene.of_kind(Kind::Standby));
    donors.sort_by_cached_key(|slot| (next_use(outlook, slot).after, slot.id));
    let mut empty = Vec::from_iter(scene.of_kind(Kind::Empty));
    empty.sort_unstable_by_key(|slot| (slot.last_use, slot.id));

    let unmapped = (scene.spare_frames as usize + donors.len()) as i64 - scene.needed_frames as i64;
    let supply = unmapped + empty.len() as i64;
    // A gate that waited for a busy frame would let the device run dry, with the bus idle.
    let busy = empty
        .iter()
        .filter(|it| scene.needed_frames > 0 && scene.is_busy(it));
    let urgent = busy.count() as i64 - supply;
    let (moments, near) = moments(scene, outlook, supply, urgent);

    let (wanted, kept) = wanted(&moments, near, supply);
    // Fetching one slot into the frame of another that is due would go round in circles.
    donors.retain(|slot| !kept.contains(&slot.id));
    let emptied = (wanted.len() + kept.len()) as i64 - unmapped;
    let emptied = empty.into_iter().take(emptied.max(0) as usize);
    let victims = emptied.chain(victims(scene, outlook, &moments[..near], urgent));
    let donors = donors.into_iter().map(|slot| slot.id).collect();
    Plan {
        wanted,
        victims: victims.map(|slot| (slot.id, slot.last_use)).collect(),
        donors,
    }
}

/// A slot whose blocks were never used counts as just used.
fn next_use(outlook: &Outlook, slot: &Seen) -> NextUse {
    let unused = NextUse {
        after: 0,
        is_guess: true,
    };
    *outlook.next_uses.get(&slot.id).unwrap_or(&unused)
}

/// The moments ahead, and how many of them are near: the bus must start on those now.
fn moments(scene: &Scene, outlook: &Outlook, supply: i64, urgent: i64) -> (Vec<Moment>, usize) {
    let is_missing = |slot: &&Seen| matches!(slot.kind, Kind::Standby | Kind::Swapped(_));
    let missing = scene.slots.iter().filter(is_missing);
    let missing = missing.map(|slot| (next_use(outlook, slot), slot));
    let mut dues = Vec::from_iter(missing.filter(|(next, _)| !next.is_guess));
    dues.sort_unstable_by_key(|(next, slot)| (next.after, slot.id));
    let (mut dues, mut levels) = (
        dues.into_iter().peekable(),
        outlook.growth.iter().peekable(),
    );

    let reserve = (scene.frames / RESERVE) as i64;
    let mut moment = Moment {
        after: 0,
        due: None,
        growth: 0,
        deficit: urgent + reserve,
    };
    let (mut moments, mut near) = (alloc::vec![moment], 1);
    let (mut level, mut due_frames, mut due_bytes) = (0, 0, scene.needed_frames * scene.page);
    loop {
        let next_due = dues.peek().map_or(Work::MAX, |(next, _)| next.after);
        if let Some(&(after, bytes)) = levels.next_if(|(after, _)| *after <= next_due) {
            level = bytes.div_euclid(scene.page as i64);
            (moment.after, moment.due) = (after, None);
        } else if let Some((next, slot)) = dues.next() {
            due_frames += 1;
            if let Kind::Swapped(bytes) = slot.kind {
                due_bytes += bytes;
            }
            (moment.after, moment.due) = (next.after, Some(*slot));
        } else {
            return (moments, near);
        }
        moment.growth = moment.growth.max(level);
        moment.deficit = moment.deficit.max(level + due_frames + reserve - supply);
        moments.push(moment);
        let outgoing = moment.deficit.max(0) as u64 * scene.page;
        if scene.lead(due_bytes.max(outgoing)) >= scene.lag + moment.after {
            near = moments.len();
        }
    }
}

/// The slots that are due, as far as there are frames for them. Beyond the `near` moments, only
/// frames that would stand idle are filled, and a slot on standby is not mapped: it is listed apart.
fn wanted(moments: &[Moment], near: usize, supply: i64) -> (VecDeque<SlotId>, BTreeSet<SlotId>) {
    let dues = moments
        .iter()
        .enumerate()
        .filter_map(|(at, it)| Some((at < near, it, it.due?)));
    let have_frames = dues.zip(1..).take_while(|&((is_near, moment, _), count)| {
        count + moment.growth <= supply && (is_near || moment.deficit <= 0)
    });
    let (mut wanted, mut kept) = (VecDeque::new(), BTreeSet::new());
    for ((is_near, _, slot), _) in have_frames {
        match is_near || slot.kind != Kind::Standby {
            true => wanted.push_back(slot.id),
            false => _ = kept.insert(slot.id),
        }
    }
    (wanted, kept)
}

/// Enough slots to make up the deficits of the `near` moments, but none that is used before the
/// moment for which it would go. The first `urgent` ones go whatever their next use.
fn victims<'a>(scene: &'a Scene, outlook: &Outlook, near: &[Moment], urgent: i64) -> Vec<&'a Seen> {
    let resident = scene.of_kind(Kind::Resident);
    let mut candidates = Vec::from_iter(resident.map(|slot| (next_use(outlook, slot), slot)));
    // While the device has work for long enough, a much better victim is worth waiting for.
    if scene.lag > scene.lead((scene.needed_frames + BUSY_PAGES) * scene.page) {
        let best = candidates.iter().map(|it| it.0.after).max().unwrap_or(0);
        candidates.retain(|(next, _)| next.is_guess || next.after >= best / 4 * 3);
    }
    candidates.sort_unstable_by_key(|(next, slot)| {
        let worth = next.after >> u8::from(scene.is_busy(slot));
        (Reverse(worth), slot.last_use, slot.id)
    });
    let (mut candidates, mut victims) = (candidates.into_iter(), Vec::new());
    for moment in near {
        while (victims.len() as i64) < moment.deficit {
            let is_urgent = (victims.len() as i64) < urgent;
            match candidates.find(|(next, _)| is_urgent || next.after > moment.after) {
                Some((_, slot)) => victims.push(slot),
                None => return victims,
            }
        }
    }
    victims
}
