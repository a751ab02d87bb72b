//! A stand-in for the CUDA driver, which serves any program's allocations from the runtime's pool.
//!
//! ```text
//! program → libcuda.so.1 (`exports`) → `hooks` → `memory`, `pools`, … → snugmem-runtime
//!                │                        └───────────┬──────────────────────┘
//!                └ what it does not define ─→ the real driver, as libsnugmem-driver.so
//! ```
//!
//! The crate is built twice. With `--cfg stand_in` it is that shared library. As a Rust library it
//! carries the first inside itself, and has the same hooks, for a process whose pool is in the
//! Python package: the stand-in then passes every call there.
//!
//! It has no stable interface.

#![doc(hidden)]

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod elsewhere;
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub use elsewhere::*;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod linux;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use linux::*;

// `build.rs` makes a library of it. Here it is only checked.
#[cfg(all(clippy, target_os = "linux", target_env = "gnu"))]
mod witness;
