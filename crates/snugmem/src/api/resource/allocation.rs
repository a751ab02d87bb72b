//! Where some memory is.

use core::ptr::NonNull;

/// The start of some memory from a [`MemoryResource`](super::MemoryResource).
///
/// CPU and CUDA memory has an address. Vulkan and Metal memory has none: it is an offset into an
/// object of the driver's. Either may also have a pointer for the host. Like a raw pointer, this
/// owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allocation {
    place: Place,
    host: Option<NonNull<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Place {
    Host,
    Device { address: u64 },
    Object { handle: u64, offset: u64 },
}

// SAFETY: the pointer is only a value here. Using it is the business of `unsafe` code.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Memory that only the host can reach.
    pub fn on_host(pointer: NonNull<u8>) -> Self {
        Self {
            place: Place::Host,
            host: Some(pointer),
        }
    }

    /// Memory that kernels reach by address.
    pub fn on_device(address: u64) -> Self {
        Self {
            place: Place::Device { address },
            host: None,
        }
    }

    /// Memory within an object of the driver's, such as a `VkDeviceMemory`.
    pub fn in_object(handle: u64, offset: u64) -> Self {
        Self {
            place: Place::Object { handle, offset },
            host: None,
        }
    }

    /// Says that the host reaches this memory's first byte at `pointer`.
    #[must_use]
    pub fn mapped_at(self, pointer: NonNull<u8>) -> Self {
        Self {
            host: Some(pointer),
            ..self
        }
    }

    /// Where the host reaches the first byte, if it can.
    pub fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.host
    }

    /// Where kernels reach the first byte, on a device that has addresses.
    pub fn device_address(&self) -> Option<u64> {
        match self.place {
            Place::Device { address } => Some(address),
            _ => None,
        }
    }

    /// The driver's handle of the object that the memory is in, on a device that has objects.
    pub fn object(&self) -> Option<u64> {
        match self.place {
            Place::Object { handle, .. } => Some(handle),
            _ => None,
        }
    }

    /// Bytes from the start of the [`object`](Self::object), or 0 where there is none.
    pub fn offset(&self) -> u64 {
        match self.place {
            Place::Object { offset, .. } => offset,
            _ => 0,
        }
    }

    /// The memory that starts `bytes` further on, within the same allocation.
    #[must_use]
    pub fn advance(self, bytes: u64) -> Self {
        let place = match self.place {
            Place::Host => Place::Host,
            Place::Device { address } => Place::Device {
                address: address.wrapping_add(bytes),
            },
            Place::Object { handle, offset } => Place::Object {
                handle,
                offset: offset.wrapping_add(bytes),
            },
        };
        let host = self
            .host
            .and_then(|host| NonNull::new(host.as_ptr().wrapping_add(bytes as usize)));
        Self { place, host }
    }
}
