//! Giving back memory that has long stood idle.

use std::format;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::PagedPool;
use crate::pool::Error;
use crate::storage::{DriverError, IoError, VirtualMemory};

impl<D: VirtualMemory> PagedPool<D> {
    /// Gives back the pages that have stood idle since the last sweep. Pages that a repeating
    /// step uses between any two sweeps stay.
    ///
    /// [`release_after`](crate::Config::release_after) does this on a timer. A sweep touches no
    /// stream, so it sees only the work that the last [`poll`](Self::poll) found finished.
    ///
    /// # Errors
    ///
    /// When the driver fails. What was given back until then stays so.
    pub fn sweep(&self) -> Result<(), Error> {
        self.inner.state.sweep()
    }
}

/// A thread that sweeps a pool. Dropping this ends it, and waits until it has let go of the pool.
pub(super) struct Sweeper {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Sweeper {
    pub(super) fn start<D: VirtualMemory + 'static>(
        pool: PagedPool<D>,
        period: Duration,
    ) -> Result<Self, Error> {
        Error::check_setting(!period.is_zero(), "release_after", "it must not be zero")?;
        let (stop, stopped) = mpsc::channel();
        let sweep = move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                pool.poll();
                // A page that the driver will not take back is offered again next time.
                _ = pool.sweep();
            }
        };
        let spawned = thread::Builder::new().name("snugmem".into()).spawn(sweep);
        let thread = spawned.map_err(|error| {
            IoError::Driver(DriverError::new(format!("cannot start a thread: {error}")))
        })?;
        Ok(Self {
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // Both fail only if the thread has ended with a panic of the device's.
        _ = self.stop.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}
