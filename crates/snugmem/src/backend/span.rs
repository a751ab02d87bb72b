//! Device addresses, and the table that turns a [`StorageHandle`] into them.

use alloc::collections::BTreeMap;
use alloc::string::ToString;

use crate::storage::{
    DriverError, IoError, ManagedMemoryBinding, StorageHandle, StorageId, StorageUtilization,
};

/// A run of device addresses: what a kernel is given.
///
/// It is only a pair of numbers, and keeps no memory alive. One that comes from
/// [`get_pinned`](crate::ComputeStorage::get_pinned) also keeps its lease, and so do its clones.
#[derive(Clone, Debug)]
pub struct DeviceSpan {
    address: u64,
    size: u64,
    _lease: Option<ManagedMemoryBinding>,
}

impl DeviceSpan {
    /// The `size` bytes from `address`.
    pub fn new(address: u64, size: u64) -> Self {
        Self {
            address,
            size,
            _lease: None,
        }
    }

    /// The first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Bytes in the span.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The same addresses, keeping `lease` for as long as they live.
    pub(crate) fn with_lease(self, lease: ManagedMemoryBinding) -> Self {
        Self {
            _lease: Some(lease),
            ..self
        }
    }
}

/// Why a handle, or a copy between two, is not acceptable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SpanError {
    #[error("the handle names no buffer of this device")]
    Unknown,
    #[error("the handle reaches past the end of its buffer")]
    OutOfBounds,
    #[error("a copy cannot read or write a reserved range")]
    NotABuffer,
    #[error("the source and the target of a copy differ in size")]
    UnequalSizes,
    #[error("the source and the target of a copy overlap")]
    Overlapping,
}

impl From<SpanError> for IoError {
    fn from(error: SpanError) -> Self {
        Self::Driver(DriverError::new(error.to_string()))
    }
}

/// Where each of a device's buffers and reserved ranges lies.
///
/// The two are kept apart because anyone who has an id may copy into a buffer or give it back,
/// while only its owner may change a range.
#[derive(Debug, Default)]
pub(crate) struct SpanTable {
    buffers: BTreeMap<StorageId, DeviceSpan>,
    ranges: BTreeMap<StorageId, DeviceSpan>,
}

impl SpanTable {
    /// Enters a new buffer, and names the whole of it.
    pub(crate) fn insert_buffer(&mut self, address: u64, size: u64) -> StorageHandle {
        let id = StorageId::new();
        self.buffers.insert(id, DeviceSpan::new(address, size));
        StorageHandle::new(id, StorageUtilization::Full(size))
    }

    /// Enters a new reserved range.
    pub(crate) fn insert_range(&mut self, address: u64, size: u64) -> StorageId {
        let id = StorageId::new();
        self.ranges.insert(id, DeviceSpan::new(address, size));
        id
    }

    /// The whole of a buffer. Any other id, a range's too, gives `None`.
    pub(crate) fn buffer(&self, id: StorageId) -> Option<&DeviceSpan> {
        self.buffers.get(&id)
    }

    /// Forgets a buffer. Any other id, a range's too, gives `None` and changes nothing.
    pub(crate) fn remove_buffer(&mut self, id: StorageId) -> Option<DeviceSpan> {
        self.buffers.remove(&id)
    }

    /// Forgets a reserved range.
    pub(crate) fn remove_range(&mut self, id: StorageId) {
        self.ranges.remove(&id);
    }

    /// Forgets every buffer, for a device that is closing.
    pub(crate) fn take_buffers(&mut self) -> impl Iterator<Item = DeviceSpan> + use<> {
        core::mem::take(&mut self.buffers).into_values()
    }

    /// The addresses that `handle` names, in a buffer or a reserved range.
    pub(crate) fn resolve(&self, handle: &StorageHandle) -> Result<DeviceSpan, SpanError> {
        let whole = self
            .buffers
            .get(&handle.id)
            .or_else(|| self.ranges.get(&handle.id))
            .ok_or(SpanError::Unknown)?;
        if !handle.fits_in(whole.size) {
            return Err(SpanError::OutOfBounds);
        }
        let address = whole.address + handle.offset();
        Ok(DeviceSpan::new(address, handle.size()))
    }

    /// The two ends of a copy: in buffers, of one size, and with no byte in common.
    pub(crate) fn resolve_copy(
        &self,
        source: &StorageHandle,
        target: &StorageHandle,
    ) -> Result<(DeviceSpan, DeviceSpan), SpanError> {
        let ends = (self.resolve(source)?, self.resolve(target)?);
        if self.ranges.contains_key(&source.id) || self.ranges.contains_key(&target.id) {
            Err(SpanError::NotABuffer)
        } else if source.size() != target.size() {
            Err(SpanError::UnequalSizes)
        } else if source.overlaps(target) {
            Err(SpanError::Overlapping)
        } else {
            Ok(ends)
        }
    }
}
