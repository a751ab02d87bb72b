//! The operations that take pages from under live blocks.

use snugmem::Error;

use super::checks::OBSERVER;
use super::{Model, Reach, TAGS};
use crate::span;

impl Model {
    pub(super) fn sleep(&mut self, tag: usize, discard: bool, reach: &mut Reach) {
        let (names, calls) = (&TAGS[tag..=tag], self.device.calls());
        let barriers = self.device.usage().barriers;
        // SAFETY: the model leaves the blocks of a sleeping tag alone.
        let outcome = unsafe {
            self.pool
                .sleep_tags(names, if discard { names } else { &[] })
        };
        let has_waited = self.device.usage().barriers > barriers;
        self.discarded[tag] |= discard && has_waited;
        self.follow_tags();
        match outcome {
            Ok(()) => assert!(self.asleep[tag]),
            Err(Error::UnknownTag(_)) => assert!(self.arenas[tag].is_none()),
            Err(error) => assert!(self.has_failed_since(calls), "{error}"),
        }
        reach.driver_errors += u64::from(self.has_failed_since(calls));
    }

    pub(super) fn wake(&mut self, reach: &mut Reach) {
        let (before, calls, were_asleep) = (self.pool.stats(), self.device.calls(), self.asleep);
        let outcome = self.pool.wake();
        self.follow_tags();
        match outcome {
            Ok(()) => {
                assert!(!self.asleep.contains(&true));
                assert_eq!(self.pool.stats().sleeping_bytes, 0);
                reach.wakes += u64::from(before.sleeping_bytes > 0);
            }
            Err(error) => {
                assert_eq!(self.asleep, were_asleep);
                if !self.has_failed_since(calls) {
                    assert!(error.is_out_of_memory(), "{error}");
                    assert!(self.pool.stats().held_bytes <= before.held_bytes);
                    reach.refused_wakes += 1;
                }
            }
        }
    }

    pub(super) fn unspill(&mut self, reach: &mut Reach) {
        let (before, calls) = (self.pool.stats(), self.device.calls());
        // SAFETY: the model has one thread.
        match unsafe { self.pool.unspill() } {
            Ok(bytes) => {
                // Pending blocks may have gone too.
                assert!(self.pool.stats().spilled_bytes + bytes <= before.spilled_bytes);
                reach.unspills += u64::from(bytes > 0);
            }
            Err(error) => self.check_driver_error(&error, calls, reach),
        }
        self.follow_tags();
    }

    /// Learns which tags sleep, and refills the discarded blocks of those that are awake.
    fn follow_tags(&mut self) {
        let sleeping = self.pool.sleeping_tags();
        self.asleep = TAGS.map(|tag| sleeping.iter().any(|name| name == tag));
        // The pool may have waited for the whole device.
        self.freed.iter_mut().for_each(|freed| freed.stuck.clear());
        for tag in (0..TAGS.len()).filter(|&tag| !self.asleep[tag]) {
            if std::mem::take(&mut self.discarded[tag]) {
                for live in self.live.iter().filter(|live| live.group == tag) {
                    self.device
                        .write(OBSERVER, &span(&live.block), live.tag)
                        .unwrap();
                }
                if let Some(Some(open)) = self.arenas.get_mut(tag) {
                    open.kept.clear();
                }
            }
        }
    }
}
