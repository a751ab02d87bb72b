//! A device-memory manager that holds what is live, plus 2%.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

mod backend;
mod face;
mod placement;
mod pool;
mod storage;

pub use backend::*;
pub use face::*;
pub use pool::{Config, Error, OutOfMemory, Paged, Request, Stats, Strategy};
pub use storage::*;
