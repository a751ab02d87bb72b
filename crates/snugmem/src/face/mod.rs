//! What callers hold. A face adds ownership and waiting to a pool, and no policy.

mod managed;
#[cfg(feature = "std")]
pub(crate) mod resource;
#[cfg(feature = "std")]
mod shared;

pub use managed::{
    Binding, ChunkedManager, Handle, Manager, MemoryBinding, MemoryHandle, MemoryManagement,
    PagedManager,
};
#[cfg(feature = "std")]
pub use resource::*;
#[cfg(feature = "std")]
pub use shared::{Arena, Block, ChunkedPool, PagedPool, Pool};
