//! A clock for tests that take the pager's steps themselves. Each pause lasts a millisecond.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use super::Clock;

#[derive(Debug, Default)]
pub(super) struct Pauses(AtomicU64);

impl Clock for Pauses {
    fn now(&self) -> Duration {
        Duration::from_millis(self.0.load(Relaxed))
    }

    fn pause(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}
