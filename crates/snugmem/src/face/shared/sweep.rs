//! Giving back memory that has long stood idle.

use std::format;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::{PagedPool, Pool};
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
        // A release can take milliseconds, so requests get their turn after each.
        while self.lock().engine.release_stale_page()? {
            thread::sleep(Duration::from_micros(50));
        }
        self.lock().engine.end_sweep();
        Ok(())
    }

    pub(super) fn start_sweeper(&self, period: Duration) -> Result<(), Error>
    where
        D: 'static,
    {
        Error::check_setting(!period.is_zero(), "release_after", "it must not be zero")?;
        let (shared, (alive, end)) = (Arc::downgrade(&self.shared), mpsc::channel());
        let sweep = move || {
            while end.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
                && let Some(shared) = shared.upgrade()
            {
                let pool = Pool { shared };
                pool.poll();
                // A page that the driver will not take back is offered again next time.
                _ = pool.sweep();
            }
        };
        let spawned = thread::Builder::new().name("snugmem".into()).spawn(sweep);
        spawned.map_err(|error| {
            IoError::Driver(DriverError::new(format!("cannot start a thread: {error}")))
        })?;
        self.lock().sweeper = Some(alive);
        Ok(())
    }
}
