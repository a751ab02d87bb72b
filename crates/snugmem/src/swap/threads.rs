//! What the gate, the pool and the two threads share, and how each waits.
//!
//! One thread moves pages ahead of need, and one pins host pages, which is slow. Whoever waits for
//! the mover takes its steps too, so nothing depends on either thread.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use core::fmt::Debug;
use core::mem;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

use super::backlog::{Backlog, Change};
use super::gate::PATIENCE;
use super::memory::{Memory, Side};
use super::mover::{Mover, Step};
use super::state::State;
use crate::storage::{DriverError, HOST_RESERVE, IoError};

/// A waiter spins for this long, and then naps for an eighth of its wait, up to the second.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// Waking a parked thread costs a launch a system call, so a pager with chores naps for this long first.
const ALERT: Duration = Duration::from_millis(4);
/// The backlog stays open while more than this many notes are worked through, for so many rounds.
const FEW_NOTES: usize = 16;
const OPEN_ROUNDS: usize = 4;

/// Simulated time. A pool that has one starts no thread, and its owner takes the mover's steps.
pub trait Clock: Debug + Send + Sync + core::panic::RefUnwindSafe {
    /// The time since some moment.
    fn now(&self) -> Duration;

    /// Lets a little pass.
    fn pause(&self);
}

/// What a pager is made with.
#[derive(Debug)]
pub(crate) struct Setup {
    pub page: u64,
    /// The most host memory to pin.
    pub allowance: u64,
    /// The device memory to leave free.
    pub headroom: u64,
    /// Whether a stream may be touched only during its own launch.
    pub has_device_fences: bool,
    pub clock: Option<Arc<dyn Clock>>,
}

/// The state, up to date. Unlocking it opens the backlog, if it allows that.
pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    backlog: &'a Mutex<Backlog>,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if let Some(permit) = self.permit() {
            lock_briefly(self.backlog).permit = Some(permit);
            self.intake.is_open = true;
        }
    }
}

/// The locks are in the order in which they are taken.
pub(super) struct Shared {
    pub setup: Setup,
    /// Held by the one gate that may stall.
    pub turn: Mutex<()>,
    pub mover: Mutex<Mover>,
    /// Held while a host page is made.
    pub pinning: Mutex<()>,
    state: Mutex<State>,
    backlog: Mutex<Backlog>,
    pub memory: Box<dyn Memory>,
    /// The mover's and the pinner's.
    threads: [OnceLock<Thread>; 2],
    is_stopped: AtomicBool,
    has_announced: AtomicBool,
    start: Instant,
}

/// Locks in spite of poison: only the device can panic, and never with the state locked.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// For a lock that is never held for long. Sleeping for it would cost a launch more than the wait
/// does, and would cost the holder a system call.
fn lock_briefly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut start = None;
    loop {
        match try_lock(mutex) {
            Some(guard) => return guard,
            None if start.get_or_insert_with(Instant::now).elapsed() < SPIN => thread::yield_now(),
            None => return lock(mutex),
        }
    }
}

impl Shared {
    pub fn new(memory: Box<dyn Memory>, setup: Setup) -> Self {
        Self {
            turn: Mutex::new(()),
            mover: Mutex::new(Mover::new(setup.page)),
            pinning: Mutex::new(()),
            state: Mutex::new(State::new(setup.page)),
            backlog: Mutex::default(),
            memory,
            threads: Default::default(),
            is_stopped: AtomicBool::new(false),
            has_announced: AtomicBool::new(setup.clock.is_some()),
            start: Instant::now(),
            setup,
        }
    }

    pub fn lock(&self) -> Locked<'_> {
        let (mut state, backlog) = (lock_briefly(&self.state), &self.backlog);
        if mem::take(&mut state.intake.is_open) {
            for round in 0.. {
                let mut backlog = lock_briefly(backlog);
                mem::swap(&mut backlog.notes, &mut state.intake.notes);
                let is_last = state.intake.notes.len() <= FEW_NOTES || round == OPEN_ROUNDS;
                backlog.permit.take_if(|_| is_last);
                drop(backlog);
                state.catch_up();
                if is_last {
                    break;
                }
            }
            self.wake_if_due(&state);
        }
        Locked { state, backlog }
    }

    /// Lets `write` at the backlog, and wakes the pager if that makes it due.
    pub fn with_backlog<T>(&self, write: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = lock_briefly(&self.backlog);
        let (was_due, outcome) = (backlog.is_due(), write(&mut backlog));
        let has_come_due = backlog.is_due() && !was_due;
        drop(backlog);
        if has_come_due {
            self.threads[0].get().map(Thread::unpark);
        }
        outcome
    }

    /// Makes a change, now or from the backlog.
    pub fn make(&self, change: Change) {
        if let Err(change) = self.with_backlog(|it| it.take(change)) {
            let state = &mut *self.lock();
            state.make(change);
            self.wake_if_due(state);
        }
    }

    pub fn now(&self) -> Duration {
        (self.setup.clock.as_ref()).map_or_else(|| self.start.elapsed(), |clock| clock.now())
    }

    pub fn pause(&self, waited: Duration) {
        match &self.setup.clock {
            Some(clock) => clock.pause(),
            None if waited < SPIN => thread::yield_now(),
            None => thread::sleep(LONGEST_NAP.min(waited / 8)),
        }
    }

    /// Takes the mover's steps until the state `is_done`. Returns false if it comes no nearer for
    /// too long, however busy the mover is.
    pub fn drive(&self, mut is_done: impl FnMut(&mut State) -> bool) -> Result<bool, IoError> {
        let (mut since, mut awaited) = (self.now(), 0);
        loop {
            let mut state = self.lock();
            if is_done(&mut state) {
                return Ok(true);
            }
            self.wake_threads(&state);
            let left = state.awaited();
            drop(state);
            if mem::replace(&mut awaited, left) != left {
                since = self.now();
            }
            let waited = self.now() - since;
            if waited > PATIENCE {
                return Ok(false);
            }
            let step = try_lock(&self.mover).map(|mut mover| self.step(&mut mover));
            if step.transpose()? != Some(Step::Worked) {
                self.pause(waited);
            }
        }
    }

    pub fn step(&self, mover: &mut Mover) -> Result<Step, IoError> {
        while self.setup.clock.is_some() && self.pin_ahead() {}
        mover.step(self)
    }

    pub fn wake_threads(&self, state: &State) {
        let wakes = [true, state.lacks_host_pages(self.most_host_pages())];
        for (thread, _) in self.threads.iter().zip(wakes).filter(|it| it.1) {
            thread.get().map(Thread::unpark);
        }
    }

    pub fn most_host_pages(&self) -> u64 {
        self.setup.allowance / self.setup.page
    }

    /// The host pages that the machine and the control group can still spare.
    pub fn host_pages_on_offer(&self) -> u64 {
        self.memory
            .available(Side::Host)
            .saturating_sub(HOST_RESERVE)
            / self.setup.page
    }

    /// Makes a host page if the state `is_short` of one, and says whether it was.
    pub fn pin(&self, is_short: impl Fn(&State) -> bool) -> Result<bool, IoError> {
        let (_pinning, size) = (lock(&self.pinning), self.setup.page);
        if !is_short(&self.lock()) {
            return Ok(false);
        }
        // Other processes may be swapping too, so the host is asked before each page.
        if self.host_pages_on_offer() == 0 {
            return Err(IoError::OutOfMemory { size });
        }
        let page = self.memory.create(Side::Host, size)?;
        self.lock().table.host_pages.add(page);
        Ok(true)
    }

    fn pin_ahead(&self) -> bool {
        let pinned = self.pin(|state| state.lacks_host_pages(self.most_host_pages()));
        // The pages that blocks were admitted with are enough to go on.
        pinned.unwrap_or_else(|_| {
            self.lock().is_host_full = true;
            false
        })
    }

    /// Prints one line, at the first eviction.
    pub fn announce(&self) {
        if !self.has_announced.swap(true, Relaxed) {
            let line = "snugmem: the device is full, so blocks now swap to host memory\n";
            // A closed standard error must not fail the launch.
            _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    /// Starts the mover's thread with `which` as 0, and the pinner's with 1.
    pub fn spawn(self: &Arc<Self>, which: usize) -> Result<JoinHandle<()>, IoError> {
        let threads = [
            ("snugmem-pager", Self::work as fn(&Self) -> _),
            ("snugmem-pinner", Self::pin_ahead),
        ];
        let ((name, work), shared) = (threads[which], Arc::clone(self));
        let run = move || {
            while !shared.is_stopped.load(Relaxed) {
                if !work(&shared) {
                    thread::park();
                }
            }
        };
        let spawned = thread::Builder::new().name(name.into()).spawn(run);
        let failed =
            |error| IoError::Driver(DriverError::new(format!("cannot start a thread: {error}")));
        let handle = spawned.map_err(failed)?;
        _ = self.threads[which].set(handle.thread().clone());
        Ok(handle)
    }

    /// Has the threads end.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        (self.threads.iter().filter_map(OnceLock::get)).for_each(Thread::unpark);
    }

    /// Takes one step that does something, or else returns false.
    fn work(&self) -> bool {
        let start = self.now();
        while !self.is_stopped.load(Relaxed) {
            let step = self.step(&mut lock(&self.mover));
            // It never spins, because each step takes the state's lock and the driver's from launches.
            let waited = self.now() - start;
            let nap = || self.pause(waited.max(4 * SPIN));
            match step {
                Ok(Step::Worked) => return true,
                Ok(Step::Waiting) => nap(),
                Ok(Step::Idle) if waited < ALERT && self.lock().has_chores => nap(),
                Ok(Step::Idle) => break,
                // A gate that needs the call which failed makes it again, and reports it. The step
                // may have woken this very thread, which must not have it try again for ever.
                Err(_) => {
                    thread::park_timeout(Duration::ZERO);
                    break;
                }
            }
        }
        false
    }
}
