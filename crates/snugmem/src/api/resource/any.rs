//! A resource that is chosen at run time.

use alloc::sync::Arc;
use core::fmt;

use super::contract::forward_resource;
use super::{Allocation, MemoryResource, ResourceId};
use crate::pool::Error;
use crate::storage::Stream;

/// Any resource behind one type. Clones share it.
///
/// Its constants are both false, since nothing is known at compile time. Ask
/// [`is_host_accessible`](MemoryResource::is_host_accessible) and
/// [`is_device_accessible`](MemoryResource::is_device_accessible) instead.
#[derive(Clone)]
pub struct AnyMemoryResource(Arc<dyn erased::Resource>);

impl AnyMemoryResource {
    /// Hides the type of `resource`.
    pub fn new(resource: impl MemoryResource + 'static) -> Self {
        Self(Arc::new(erased::Concrete(resource)))
    }
}

// SAFETY: every call goes to the one resource inside.
unsafe impl MemoryResource for AnyMemoryResource {
    const IS_HOST_ACCESSIBLE: bool = false;
    const IS_DEVICE_ACCESSIBLE: bool = false;

    forward_resource!(self => self.0);
}

impl fmt::Debug for AnyMemoryResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyMemoryResource")
            .field(&self.id())
            .finish()
    }
}

mod erased {
    use alloc::boxed::Box;

    use super::{Allocation, Error, MemoryResource, ResourceId, Stream, forward_resource};
    use crate::storage::StreamFences;

    /// [`MemoryResource`] without its constants, which a trait object cannot have.
    pub(super) trait Resource: Send + Sync {
        fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error>;
        unsafe fn deallocate(
            &self,
            at: Allocation,
            bytes: u64,
            alignment: u64,
        ) -> Result<(), Error>;
        fn id(&self) -> ResourceId;
        fn is_host_accessible(&self) -> bool;
        fn is_device_accessible(&self) -> bool;
        fn allocate_on(
            &self,
            bytes: u64,
            alignment: u64,
            stream: Stream,
        ) -> Result<Allocation, Error>;
        fn record_use(&self, allocation: Allocation, stream: Stream) -> Result<(), Error>;
        fn retire_stream(&self, stream: Stream) -> Result<(), Error>;
        fn is_stream_ordered(&self) -> bool;
        fn fences(&self) -> Option<Box<dyn StreamFences + Send>>;
        fn available_memory(&self) -> Option<u64>;
        fn total_memory(&self) -> Option<u64>;
        fn max_allocation_size(&self) -> u64;
    }

    pub(super) struct Concrete<R>(pub(super) R);

    impl<R: MemoryResource> Resource for Concrete<R> {
        forward_resource!(self => self.0);
    }
}
