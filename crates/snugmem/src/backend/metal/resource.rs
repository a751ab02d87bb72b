//! Shared and private storage as a memory resource.

use core::marker::PhantomData;
use core::ptr;

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::MTLBuffer;

use super::MetalDevice;
use super::buffer::Raw;
use crate::api::resource::{Records, check_request};
use crate::{
    Allocation, Error, HostAccessible, HostVisible, MemoryKind, MemoryResource, ResourceId,
};

/// The live allocations of one kind. They are the device's, so that equal resources share them.
#[derive(Debug)]
pub(super) struct Heap {
    id: ResourceId,
    records: Records<Raw>,
}

impl Heap {
    pub fn new() -> Self {
        Self {
            id: ResourceId::unique(),
            records: Records::default(),
        }
    }
}

/// Metal's private storage if `K` is [`DeviceLocal`](crate::DeviceLocal), and its shared storage
/// if `K` is [`HostVisible`].
///
/// An allocation is a [buffer](buffer_of) and an offset. In shared storage it also has a host
/// pointer. The resource has no fences, so free a pooled block only when its work has finished.
/// Resources of one kind are equal if they were made from clones of one [`MetalDevice`].
#[derive(Clone, Debug)]
pub struct MetalMemoryResource<K> {
    device: MetalDevice,
    _kind: PhantomData<fn() -> K>,
}

impl<K: MemoryKind> MetalMemoryResource<K> {
    /// The memory of `device`.
    pub fn new(device: &MetalDevice) -> Self {
        Self {
            device: device.clone(),
            _kind: PhantomData,
        }
    }

    fn heap(&self) -> &Heap {
        &self.device.shared.heaps[usize::from(K::IS_HOST_VISIBLE)]
    }
}

/// The buffer that an allocation lies in, at its [`offset`](Allocation::offset).
///
/// # Safety
///
/// The allocation must be live, and from a [`MetalMemoryResource`] or a pool over one. Only its
/// own bytes of the buffer may be used, and not by the GPU while the host borrows them.
pub unsafe fn buffer_of(allocation: Allocation) -> Option<Retained<ProtocolObject<dyn MTLBuffer>>> {
    let buffer = ptr::with_exposed_provenance_mut(allocation.object()? as usize);
    // SAFETY: the handle is the address of a buffer, which the resource's record keeps alive.
    unsafe { Retained::retain(buffer) }
}

// SAFETY: each allocation lies in a buffer of its own. The buffer lives until it is deallocated or
// the device closes, and every equal resource keeps the device open.
unsafe impl<K: MemoryKind> MemoryResource for MetalMemoryResource<K> {
    const IS_HOST_ACCESSIBLE: bool = K::IS_HOST_VISIBLE;
    const IS_DEVICE_ACCESSIBLE: bool = true;

    fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error> {
        let size = check_request(bytes, alignment)?;
        let mut buffer = self.device.new_buffer::<K>(size)?;
        if K::IS_HOST_VISIBLE && !(buffer.contents().addr().get() as u64).is_multiple_of(alignment)
        {
            drop(buffer);
            buffer = self.device.new_aligned_buffer(size, alignment)?;
        }
        let handle = Retained::as_ptr(&buffer.0).expose_provenance() as u64;
        let mut allocation = Allocation::in_object(handle, 0);
        if K::IS_HOST_VISIBLE {
            allocation = allocation.mapped_at(buffer.contents());
        }
        self.heap().records.insert(allocation, bytes, buffer);
        Ok(allocation)
    }

    unsafe fn deallocate(
        &self,
        allocation: Allocation,
        bytes: u64,
        _alignment: u64,
    ) -> Result<(), Error> {
        self.heap().records.remove(allocation, bytes).map(drop)
    }

    fn id(&self) -> ResourceId {
        self.heap().id
    }

    fn available_memory(&self) -> Option<u64> {
        Some(self.device.available())
    }

    fn total_memory(&self) -> Option<u64> {
        Some(self.device.total())
    }

    fn max_allocation_size(&self) -> u64 {
        self.device.max_size()
    }
}

// SAFETY: shared storage always has a host pointer, and only `buffer_of` lets the GPU at it.
unsafe impl HostAccessible for MetalMemoryResource<HostVisible> {}
