//! Telling a caller how far long work has come.

use std::fmt;
use std::sync::Arc;

type Listener = dyn Fn(&'static str, u64, Option<u64>) + Send + Sync;

/// Hears how far a read, a replay or an explanation has come. By default nobody listens.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Calls `listener` often, on the working thread, with a few words for the stage, the work
    /// done in that stage, and its total if that is known.
    pub fn new(listener: impl Fn(&'static str, u64, Option<u64>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub(crate) fn report(&self, stage: &'static str, done: u64, total: Option<u64>) {
        if let Some(listener) = &self.0 {
            listener(stage, done, total);
        }
    }

    /// Reports now and then, so that a loop can call it for each of its `total` items.
    #[inline]
    pub(crate) fn count(&self, stage: &'static str, done: usize, total: usize) {
        if done.is_multiple_of(1024) {
            self.report(stage, done as u64, Some(total as u64));
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
