//! What a device must offer. This layer holds contracts only.

#![deny(unsafe_code)]

mod compute;
mod error;
mod handle;
mod stream;
mod virtual_memory;

pub use compute::ComputeStorage;
pub use error::{DriverError, IoError};
pub use handle::{ManagedMemoryBinding, StorageHandle, StorageId, StorageUtilization};
pub use stream::{Fence, Progress, Stream, StreamFences};
pub use virtual_memory::{AddressRange, HostMapped, VirtualMemory};
