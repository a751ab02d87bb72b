//! What callers hold. This layer adds ownership and waiting to a pool, and no policy.

#[cfg(feature = "std")]
pub(crate) mod guarded;
mod managed;
#[cfg(feature = "std")]
mod pool;
#[cfg(feature = "std")]
pub(crate) mod resource;

pub use managed::{
    Binding, ChunkedManager, Handle, Manager, MemoryBinding, MemoryHandle, MemoryManagement,
    PagedManager,
};
#[cfg(feature = "std")]
pub use pool::{Arena, Block, ChunkedPool, PagedPool, Pool};
#[cfg(feature = "std")]
pub use resource::*;
