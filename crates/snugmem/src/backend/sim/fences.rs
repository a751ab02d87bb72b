//! The device as [`StreamFences`].

use alloc::sync::Arc;

use super::streams::Ticket;
use super::{SimDevice, costs};
use crate::storage::{Fence, IoError, Progress, Stream, StreamFences};

#[derive(Debug)]
struct SimFence {
    device: SimDevice,
    ticket: Ticket,
    _token: Arc<()>,
}

impl Fence for SimFence {
    fn has_passed(&self) -> Result<bool, IoError> {
        self.device.state().call(|state| {
            state.charge(costs::FENCE);
            Ok(!state.streams.is_unfinished(self.ticket))
        })
    }

    fn wait(&self) -> Result<(), IoError> {
        self.device.state().call(|state| {
            state.charge(costs::FENCE);
            state.streams.finish_through(self.ticket);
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
            state.charge(costs::FENCE);
            let Some(ticket) = state.streams.enqueue(stream) else {
                return Ok(Progress::Idle);
            };
            state.charge(costs::FENCE);
            Ok(Progress::Busy(Arc::new(SimFence {
                device: self.clone(),
                ticket,
                _token: Arc::clone(&state.fence_token),
            })))
        })
    }

    fn has_stream(&self, stream: Stream) -> bool {
        self.state().streams.check_exists(stream).is_ok()
    }
}
