//! Keeps streams busy, without ever leaving the replay stuck behind one.
//!
//! A gate opens when the pool waits for its stream, and shuts again behind the work so far. But
//! the driver also blocks where nobody asked it to: when its launch queue is full, or when two
//! streams share a hardware queue. So every driver call is watched, and one that is stuck opens
//! all the gates.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaStream;
use snugmem::{DriverError, IoError, Stream};

use super::kernels::{Gate, Kernels};

/// A call counts as stuck when two looks this far apart find it running.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// The gates of one replay, which makes one call at a time.
pub(super) struct Gates {
    kernels: Arc<Kernels>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The streams that the trace says are busy.
    busy: BTreeMap<Stream, Arc<CudaStream>>,
    /// Between calls, every busy stream has a gate here.
    shut: BTreeMap<Stream, Gate>,
    calls: u64,
    is_in_call: bool,
    /// Why a gate could not be shut. It is no fault of the call that had opened it.
    failure: Option<IoError>,
}

impl Gates {
    pub fn new(kernels: Arc<Kernels>) -> Result<Self, IoError> {
        let state = Arc::default();
        let watched = Arc::downgrade(&state);
        let watchdog = thread::Builder::new().spawn(move || watch(&watched));
        watchdog.map_err(|error| {
            IoError::Driver(DriverError::new(format!("cannot start a thread: {error}")))
        })?;
        Ok(Self { kernels, state })
    }

    /// Makes `stream` busy until it is released.
    pub fn hold(&self, stream: Stream, cuda: &Arc<CudaStream>) {
        self.watched(|| lock(&self.state).busy.insert(stream, Arc::clone(cuda)));
    }

    /// Lets `stream` run for good.
    pub fn release(&self, stream: Stream) {
        let mut state = lock(&self.state);
        state.busy.remove(&stream);
        state.shut.remove(&stream);
    }

    /// Lets every stream run for good.
    pub fn release_all(&self) {
        let mut state = lock(&self.state);
        state.busy.clear();
        state.shut.clear();
    }

    /// Makes a call that waits for `stream`.
    pub fn waiting_for<T>(&self, stream: Stream, call: impl FnOnce() -> T) -> T {
        lock(&self.state).shut.remove(&stream);
        self.watched(call)
    }

    /// Makes a call that waits for the whole device.
    pub fn waiting_for_all<T>(&self, call: impl FnOnce() -> T) -> T {
        lock(&self.state).shut.clear();
        self.watched(call)
    }

    /// Makes a call that is not meant to wait. Afterwards every busy stream has its gate shut.
    pub fn watched<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = lock(&self.state);
        state.calls += 1;
        state.is_in_call = true;
        drop(state);

        let result = call();

        let mut state = lock(&self.state);
        while let Some((stream, cuda)) = state.first_open() {
            // The launch may get stuck too, and the watchdog needs the lock.
            drop(state);
            let gate = self.kernels.shut_gate(&cuda);
            state = lock(&self.state);
            match gate {
                Ok(gate) => drop(state.shut.insert(stream, gate)),
                Err(error) => {
                    state.busy.remove(&stream);
                    state.failure.get_or_insert(error);
                }
            }
        }
        state.is_in_call = false;
        result
    }

    /// Fails if a stream was not kept busy as the trace asked.
    pub fn check(&self) -> Result<(), IoError> {
        let failure = lock(&self.state).failure.clone();
        failure.map_or_else(|| self.kernels.check_gates(), Err)
    }
}

impl State {
    /// A busy stream whose gate is open.
    fn first_open(&self) -> Option<(Stream, Arc<CudaStream>)> {
        if self.shut.len() == self.busy.len() {
            return None;
        }
        let mut busy = self.busy.iter();
        let (&stream, cuda) = busy.find(|(stream, _)| !self.shut.contains_key(stream))?;
        Some((stream, Arc::clone(cuda)))
    }
}

/// Opens every gate whenever a call is stuck, until the replay is over.
fn watch(state: &Weak<Mutex<State>>) {
    let mut calls_seen = 0;
    while let Some(state) = state.upgrade() {
        let mut locked = lock(&state);
        if locked.is_in_call && locked.calls == calls_seen {
            locked.shut.clear();
        }
        calls_seen = locked.calls;
        drop(locked);
        drop(state);
        thread::sleep(WATCH_INTERVAL);
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
