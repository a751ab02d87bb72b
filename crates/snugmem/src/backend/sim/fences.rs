//! The device as [`StreamFences`].

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::state::State;
use super::streams::Ticket;
use super::{SimDevice, costs};
use crate::storage::{Fence, IoError, Progress, Stream, StreamFences};

#[derive(Debug)]
struct SimFence {
    device: SimDevice,
    /// One for each busy stream that it follows.
    tickets: Vec<Ticket>,
    _token: Arc<()>,
}

impl Fence for SimFence {
    fn has_passed(&self) -> Result<bool, IoError> {
        self.device.state().call(|state| {
            state.charge(costs::FENCE);
            Ok(state
                .streams
                .check_finished(self.tickets.iter().copied())
                .is_ok())
        })
    }

    fn wait(&self) -> Result<(), IoError> {
        self.device.state().call(|state| {
            state.charge(costs::FENCE);
            for &ticket in &self.tickets {
                state.streams.finish_through(ticket);
            }
            Ok(())
        })
    }
}

impl StreamFences for SimDevice {
    fn record(&mut self, stream: Stream) -> Result<Progress, IoError> {
        self.state().call(|state| {
            state.streams.check_exists(stream)?;
            state.charge(costs::CAPTURE_QUERY);
            if state.streams.is_capturing(stream) {
                return Ok(Progress::Capturing);
            }
            Ok(self.fence_after([stream], state))
        })
    }

    /// It follows destroyed streams too, and cannot be had while any stream captures.
    fn record_device(&mut self) -> Result<Progress, IoError> {
        self.state().call(|state| {
            state.charge(costs::CAPTURE_QUERY);
            if state.streams.is_any_capturing() {
                return Ok(Progress::Capturing);
            }
            Ok(self.fence_after(state.streams.busy(), state))
        })
    }

    fn has_stream(&self, stream: Stream) -> bool {
        self.state().streams.check_exists(stream).is_ok()
    }
}

impl SimDevice {
    fn fence_after(
        &self,
        streams: impl IntoIterator<Item = Stream>,
        state: &mut State,
    ) -> Progress {
        state.charge(costs::FENCE);
        let tickets = streams.into_iter();
        let tickets = Vec::from_iter(tickets.filter_map(|it| state.streams.enqueue(it)));
        if tickets.is_empty() {
            return Progress::Idle;
        }
        state.charge(costs::FENCE);
        Progress::Busy(Arc::new(SimFence {
            device: self.clone(),
            tickets,
            _token: Arc::clone(&state.fence_token),
        }))
    }
}
