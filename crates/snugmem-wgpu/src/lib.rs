//! Pooled and compacted [`wgpu`] buffers.
//!
//! ```no_run
//! use snugmem_wgpu::{WgpuPool, WgpuStorage};
//!
//! # fn main() -> Result<(), snugmem_wgpu::WgpuError> {
//! let storage = WgpuStorage::open()?; // or WgpuStorage::new(device, queue)
//! let mut pool = WgpuPool::new(storage)?;
//!
//! let a = pool.upload(b"hello")?;
//! let b = pool.reserve(5)?;
//! pool.copy(&a, &b)?; // a kernel goes through pool.dispatch
//! assert_eq!(pool.read(&b)?, b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! [`WgpuPool`] keeps uploads, kernels and moves in the right order. A runtime that does so itself
//! needs only [`WgpuStorage`].
//!
//! Nothing blocks in a browser, so blocks never move there, and `open` and `read` do not exist.

#![forbid(unsafe_code)]

mod batch;
mod error;
mod gpu;
mod pool;
mod resource;
mod storage;

pub use error::WgpuError;
pub use pool::WgpuPool;
pub use resource::WgpuResource;
pub use storage::WgpuStorage;
pub use {snugmem, wgpu};
