//! What a shared pool needs in order to be a [`MemoryResource`](crate::MemoryResource).

use super::Pool;
use crate::face::{Allocation, ResourceId};
use crate::pool::{Error, Grant, Refusal, Request, Strategy, Terms};
use crate::storage::{ComputeStorage, IoError, Progress, Stream, StreamFences};

impl<P: Strategy> Pool<P> {
    /// Allocates a block that its caller knows by the allocation that `describe` gives.
    pub(in crate::face) fn lend(
        &self,
        request: Request,
        attempt: impl FnMut(&mut P, &Request, Terms<'_>) -> Result<Grant, Refusal>,
        describe: impl FnOnce(&mut P, Grant) -> Allocation,
    ) -> Result<Allocation, Error> {
        let (grant, mut state) = self.serve(&request, attempt)?;
        let allocation = describe(&mut state.engine, grant);
        state.lent.insert(allocation, request.bytes, grant.id);
        Ok(allocation)
    }

    pub(in crate::face) fn take_back(
        &self,
        allocation: Allocation,
        bytes: u64,
    ) -> Result<(), Error> {
        let mut state = self.lock();
        let block = state.lent.remove(allocation, bytes)?;
        state.engine.free(block);
        Ok(())
    }

    pub(in crate::face) fn record_lent_use(
        &self,
        allocation: Allocation,
        stream: Stream,
    ) -> Result<(), Error> {
        let mut state = self.lock();
        let block = *state.lent.get(allocation)?;
        state.engine.record_use(block, stream)
    }

    pub(in crate::face) fn resource_id(&self) -> ResourceId {
        self.lock().id
    }

    pub(in crate::face) fn limit(&self) -> Option<u64> {
        self.lock().engine.ledger().limit()
    }

    pub(crate) fn with_storage<T>(&self, read: impl FnOnce(&mut P::Storage) -> T) -> T {
        read(self.lock().engine.parts().1)
    }

    pub(in crate::face) fn device_fences(&self) -> DeviceFences<P> {
        DeviceFences(self.clone())
    }
}

/// The fences of a pool's device.
pub(in crate::face) struct DeviceFences<P: Strategy>(Pool<P>);

impl<P: Strategy> StreamFences for DeviceFences<P> {
    fn record(&mut self, stream: Stream) -> Result<Progress, IoError> {
        self.0.with_storage(|device| {
            device
                .fences()
                .ok_or(IoError::Unsupported("fences"))?
                .record(stream)
        })
    }

    fn has_stream(&self, stream: Stream) -> bool {
        self.0.with_storage(|device| {
            device
                .fences()
                .is_some_and(|fences| fences.has_stream(stream))
        })
    }
}
