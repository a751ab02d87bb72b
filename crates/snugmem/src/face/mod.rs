//! What callers hold. A face adds ownership and waiting to a pool, and no policy.

#[cfg(feature = "std")]
mod shared;

#[cfg(feature = "std")]
pub use shared::{Arena, Block, PagedPool, Pool};
