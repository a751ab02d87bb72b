//! Handles, bindings and leases, and the queue by which their drops reach the manager.

use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam_queue::SegQueue;

use super::{MemoryBinding, MemoryHandle};
use crate::pool::{BlockId, Error};
use crate::storage::ManagedMemoryBinding;

/// One manager's mail. It outlives the manager for as long as any of its handles does.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    pub(super) notices: SegQueue<Notice>,
    /// The blocks that only bindings and leases keep, which a `sync` may therefore free.
    abandoned: AtomicUsize,
}

/// A lease holds its block, so the end of the lease is always queued before the free.
#[derive(Debug)]
pub(super) enum Notice {
    Freed(BlockId),
    LeaseEnded(BlockId),
}

/// What a block's handles, bindings and leases share. Its drop frees the block.
struct Token {
    block: BlockId,
    size: u64,
    inbox: Arc<Inbox>,
    handles: AtomicUsize,
    /// Set when the manager has freed the block early. Its id may then be another block's.
    is_stale: AtomicBool,
}

/// An owner of a block in a [`Manager`](super::Manager). It stays valid when the block moves.
pub struct Handle(Arc<Token>);

/// Keeps a block of a [`Manager`](super::Manager) live for a queued kernel.
#[derive(Clone)]
pub struct Binding(Arc<Token>);

struct Lease(Arc<Token>);

impl Inbox {
    pub(super) fn has_abandoned_blocks(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed) > 0
    }
}

impl Handle {
    #[inline]
    pub(super) fn new(block: BlockId, size: u64, inbox: &Arc<Inbox>) -> Self {
        let (handles, is_stale) = (AtomicUsize::new(1), AtomicBool::new(false));
        Self(Arc::new(Token {
            block,
            size,
            inbox: Arc::clone(inbox),
            handles,
            is_stale,
        }))
    }

    /// The bytes that were asked for.
    pub fn size(&self) -> u64 {
        self.0.size
    }
}

impl Binding {
    /// The bytes that were asked for.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The block, if it is a live one of the manager that owns `inbox`.
    #[inline]
    pub(super) fn block(&self, inbox: &Arc<Inbox>) -> Result<BlockId, Error> {
        if !Arc::ptr_eq(&self.0.inbox, inbox) {
            Err(Error::ForeignBinding)
        } else if self.0.is_stale.load(Ordering::Relaxed) {
            Err(Error::StaleBinding)
        } else {
            Ok(self.0.block)
        }
    }

    /// Only the manager sets or reads this while the token is shared, and dropping the binding
    /// orders it before the token's drop.
    pub(super) fn make_stale(self) {
        self.0.is_stale.store(true, Ordering::Relaxed);
    }

    pub(super) fn lease(&self) -> ManagedMemoryBinding {
        ManagedMemoryBinding::new(Arc::new(Lease(Arc::clone(&self.0))))
    }
}

impl MemoryBinding for Binding {}

impl MemoryHandle<Binding> for Handle {
    fn can_mut(&self) -> bool {
        self.0.handles.load(Ordering::Acquire) == 1
    }

    fn binding(&self) -> Binding {
        Binding(Arc::clone(&self.0))
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(&self.0))
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        // The common last owner leaves the count at 1, and so is never counted as abandoned.
        if Arc::strong_count(&self.0) > 1 && self.0.handles.fetch_sub(1, Ordering::Release) == 1 {
            self.0.inbox.abandoned.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.inbox.notices.push(Notice::LeaseEnded(self.0.block));
    }
}

impl Drop for Token {
    #[inline]
    fn drop(&mut self) {
        if !*self.is_stale.get_mut() {
            self.inbox.notices.push(Notice::Freed(self.block));
        }
        if *self.handles.get_mut() == 0 {
            self.inbox.abandoned.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binding")
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
