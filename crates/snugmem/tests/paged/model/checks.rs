//! What must hold between the model, the pool and the device.

use std::collections::BTreeSet;

use snugmem::{Error, Stats, Stream};

use super::{Model, Reach};
use crate::{KIB, MIB, PAGE, assert_counts_agree, span};

/// An idle stream that the pool never hears of, so that reading on it holds nothing back.
pub(super) const OBSERVER: Stream = Stream::new(u64::MAX);

impl Model {
    /// Runs after every operation.
    pub(super) fn check(&mut self, before: &Stats, reach: &mut Reach) {
        assert_eq!(self.device.violations(), []);
        self.pool.check_invariants();
        self.check_contents(reach);
        assert_counts_agree(&self.device, &self.pool);

        let stats = self.pool.stats();
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes());
        assert_eq!(stats.live_bytes, self.live_bytes());
        assert_eq!(stats.live_blocks, self.live.len() as u64);
        assert_eq!(stats.peak_live_bytes, self.peak_live_bytes);
        assert!(stats.peak_held_bytes <= self.limit().unwrap_or(u64::MAX));

        // When the pool looks is its own business, so the model gives bounds.
        let stuck = self.freed.iter().filter(|freed| !freed.stuck.is_empty());
        let least: u64 = stuck.map(|freed| freed.bytes).sum();
        let most: u64 = self.freed.iter().map(|freed| freed.bytes).sum();
        assert!(
            (least..=most).contains(&stats.pending_bytes),
            "{least}..={most}: {stats:?}"
        );
        let bare = self.freed.iter().filter(|freed| freed.was_asleep);
        let elsewhere =
            stats.host_bytes + stats.sleeping_bytes + bare.map(|freed| freed.bytes).sum::<u64>();
        assert!(
            stats.live_bytes + stats.pending_bytes <= stats.held_bytes + elsewhere,
            "{stats:?}"
        );
        assert!(stats.peak_pending_bytes >= stats.pending_bytes.max(before.peak_pending_bytes));
        assert!(stats.spilled_bytes <= stats.host_bytes, "{stats:?}");
        reach.surely_pending += u64::from(least > 0);
    }

    fn check_contents(&self, reach: &mut Reach) {
        for live in self.live.iter().filter(|live| !self.asleep[live.group]) {
            self.device
                .read(OBSERVER, &span(&live.block), live.tag)
                .unwrap();
        }
        let arenas = self.arenas.iter().zip(self.asleep);
        let awake = arenas.filter_map(|(open, is_asleep)| open.as_ref().filter(|_| !is_asleep));
        for (span, tag) in awake.flat_map(|open| &open.kept) {
            self.device.read(OBSERVER, span, *tag).unwrap();
            reach.frozen_reads += 1;
        }
    }

    pub(super) fn check_driver_error(&self, error: &Error, calls: u64, reach: &mut Reach) {
        assert!(matches!(error, Error::Device(_)), "{error}");
        assert!(self.has_failed_since(calls), "{error}");
        reach.driver_errors += 1;
    }

    /// Checks that a request had a reason to fail.
    pub(super) fn check_refusal(
        &mut self,
        error: &Error,
        bytes: u64,
        align: u64,
        calls: u64,
        reach: &mut Reach,
    ) {
        let Error::OutOfMemory(report) = error else {
            return self.check_driver_error(error, calls, reach);
        };
        reach.refusals += 1;
        let stats = self.pool.stats();
        assert_eq!(report.requested_bytes, bytes);
        assert_eq!(report.live_bytes, self.live_bytes());
        assert_eq!(report.pending_bytes, stats.pending_bytes);
        assert_eq!(report.held_bytes, stats.held_bytes);
        assert_eq!(report.limit_bytes, self.limit());

        let is_hopeless = self
            .limit()
            .is_some_and(|limit| self.live_bytes() + bytes > limit);
        if is_hopeless || self.has_failed_since(calls) || !self.capturing.is_empty() {
            return;
        }
        // The pool must have waited for everything, and the pages in use must leave no room.
        assert_eq!(stats.pending_bytes, 0);
        self.clear_failures();
        self.check_trim();
        let needed = bytes.next_multiple_of(PAGE) + if align > 512 { PAGE } else { 0 };
        let free = self
            .setup
            .capacity
            .map(|all| all.saturating_sub(self.foreign_bytes));
        let room = free.into_iter().chain(self.setup.limit).min();
        let in_use = self.pool.stats().held_bytes;
        assert!(
            room.is_some_and(|room| in_use + needed > room),
            "{error}; {in_use} in use"
        );
    }

    /// Trims a pool that knows all its work to be finished: only the pages in use may stay.
    pub(super) fn check_trim(&self) {
        self.pool.trim().unwrap();
        if self.arenas.iter().flatten().any(|open| open.is_frozen) || self.asleep.contains(&true) {
            return;
        }
        let held = self.pool.stats().held_bytes + self.pool.stats().spilled_bytes;
        let blocks = self
            .live
            .iter()
            .map(|live| (live.block.address(), live.block.size()));
        if self.setup.page_size == Some(PAGE) {
            let slots = blocks.flat_map(|(at, size)| at / PAGE..(at + size).div_ceil(PAGE));
            assert_eq!(held, slots.collect::<BTreeSet<_>>().len() as u64 * PAGE);
        } else {
            // Where larger slots begin is not public.
            let most = blocks.map(|(_, size)| size + 2 * self.largest_page(size));
            assert!(held <= most.sum());
        }
    }

    fn largest_page(&self, bytes: u64) -> u64 {
        if bytes <= 256 * KIB {
            PAGE
        } else {
            let job = self.pool.stats().peak_held_bytes;
            self.setup.page_size.unwrap_or((job / 100).max(32 * MIB))
        }
    }

    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|live| live.block.size()).sum()
    }

    fn limit(&self) -> Option<u64> {
        self.setup
            .limit
            .into_iter()
            .chain(self.setup.capacity)
            .min()
    }
}
