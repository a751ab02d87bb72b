//! The traits that a runtime can be generic over.

use core::fmt::Debug;

use crate::pool::Error;
use crate::storage::ComputeStorage;

/// Keeps a block live for a kernel that has been queued and has not yet been launched.
pub trait MemoryBinding: Clone + Debug + Send + Sync {}

/// An owner of a block. Clones are cheap, and share the block.
pub trait MemoryHandle<Binding>: Clone + Debug + Send + Sync {
    /// Whether no other handle to the block exists, so that an operation may work in place.
    /// Bindings do not count: their kernels run first.
    fn can_mut(&self) -> bool;

    /// Makes a binding for a queued kernel.
    fn binding(&self) -> Binding;
}

/// Finds room on a storage and resolves it. It never touches contents except to move them.
///
/// A block is free when its last handle, binding and lease are dropped, on any thread.
///
/// A `sync` closure must launch whatever the caller has queued, and wait for the device to finish
/// it. It runs at most once, and only when blocks must move or pending memory is needed. If it
/// panics, the manager stays usable. It cannot call the manager, so resolve a kernel's bindings
/// when the kernel is queued: nothing moves before `sync` has returned.
pub trait MemoryManagement<Storage: ComputeStorage>: Send + Debug {
    /// An owner of a block.
    type Handle: MemoryHandle<Self::Binding>;

    /// What a queued kernel keeps.
    type Binding: MemoryBinding;

    /// Finds room for `size` bytes in the pool, for the default stream.
    ///
    /// # Errors
    ///
    /// When there is no room even after `sync`, the size makes no sense, or the device fails.
    fn reserve(&mut self, size: u64, sync: impl FnOnce()) -> Result<Self::Handle, Error>;

    /// Where a block is now. The block may move once a later call has run its `sync`.
    ///
    /// # Panics
    ///
    /// When the binding is another manager's, or its buffer has been deallocated.
    fn get(&mut self, binding: Self::Binding) -> Storage::Resource;

    /// Makes a buffer for one block, past the pool but counted and limited. It never moves, and
    /// goes back to the storage when the block is freed.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](Self::reserve).
    fn alloc(&mut self, size: u64, sync: impl FnOnce()) -> Result<Self::Handle, Error>;

    /// Gives back a buffer from [`alloc`](Self::alloc) now, or if the device still uses it, when
    /// that work has finished. Its other handles and bindings become stale.
    ///
    /// # Errors
    ///
    /// When the binding is foreign or stale, or its block is pooled or leased. Nothing changes.
    fn dealloc(&mut self, binding: Self::Binding) -> Result<(), Error>;

    /// The storage, for flushing or changing its mode.
    fn storage(&mut self) -> &mut Storage;
}
