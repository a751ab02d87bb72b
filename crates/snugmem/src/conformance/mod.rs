//! Checks of the storage and the resource contracts, for their authors to call from a test.
//!
//! ```
//! use snugmem::{BytesStorage, conformance};
//!
//! conformance::check(
//!     BytesStorage::new(),
//!     |resource, bytes| resource.write().copy_from_slice(bytes),
//!     |resource| resource.read().to_vec(),
//! )?;
//! # Ok::<(), conformance::Failure>(())
//! ```

mod buffers;
#[cfg(feature = "std")]
mod clones;
mod failure;
mod fences;
mod managed;
mod probe;
mod relocation;
#[cfg(feature = "std")]
mod resource;

use alloc::boxed::Box;
use alloc::vec::Vec;

use self::probe::Probe;
use crate::storage::ComputeStorage;

#[cfg(feature = "std")]
pub use clones::check_clones;
pub use failure::{Failure, Rule};
#[cfg(feature = "std")]
pub use resource::{Contents, HostContents, check_resource};

/// Checks each [`Rule`] for one storage in turn, and ends with a short run of a memory manager.
///
/// `write` fills a resource with the given bytes. It may only queue that work on the default
/// stream, and the check is stricter if it does. `read` waits for the earlier writes, and returns
/// all the bytes of a resource. It should not wait for relocation's copies. Both see only ranges
/// whose offset and size are multiples of the storage's alignment.
///
/// The check needs 64 MiB of the device, in buffers of up to 16 MiB, and never fills it. A panic
/// in the storage or in a closure is not caught.
///
/// # Errors
///
/// The first rule that the storage breaks, and how.
pub fn check<S: ComputeStorage>(
    mut storage: S,
    mut write: impl FnMut(&S::Resource, &[u8]),
    mut read: impl FnMut(&S::Resource) -> Vec<u8>,
) -> Result<(), Failure> {
    let probe = &mut Probe::new(&mut write, &mut read, 0);
    let device = &mut storage;

    Rule::Properties.judge(buffers::properties(device))?;
    Rule::Size.judge(buffers::sizes(device))?;
    Rule::UniqueIds.judge(buffers::unique_ids(device))?;
    Rule::Contents.judge(buffers::contents(device, probe))?;
    Rule::Dealloc.judge(buffers::dealloc(device, probe))?;
    Rule::Refusal.judge(buffers::refusal(device))?;
    Rule::Lease.judge(buffers::lease(device, probe))?;
    Rule::Fences.judge(fences::default_stream(device, probe))?;
    if device.supports_relocation() {
        Rule::Relocation.judge(relocation::copies(device, probe))?;
    } else {
        Rule::NoRelocation.judge(relocation::refusal(device))?;
    }

    let erased: Box<dyn ComputeStorage<Resource = S::Resource> + '_> = Box::new(storage);
    Rule::Managed.judge(managed::run(erased, probe))
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/storage.md")]
struct StorageGuide;
