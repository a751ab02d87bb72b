//! Handles, bindings and leases, and the notices by which their drops reach the manager.

#![forbid(unsafe_code)]

use core::fmt;
use core::sync::atomic::Ordering;

use super::inbox::{Counted, Inbox};
use super::sync::{AtomicBool, AtomicUsize};
use super::{MemoryBinding, MemoryHandle};
use crate::pool::{BlockId, Error};
use crate::storage::ManagedMemoryBinding;

/// An owner of a block in a [`Manager`](super::Manager). It stays valid when the block moves.
pub struct Handle(Counted<Token, Abandoned>);

/// Keeps a block of a [`Manager`](super::Manager) live for a queued kernel.
#[derive(Clone)]
pub struct Binding(Counted<Token, Abandoned>);

/// Fields drop in order, so the end of a lease always arrives before the free of its block.
struct Lease {
    _end: Counted<Token, Abandoned>,
    _block: Binding,
}

/// A manager's side of its handles: it makes them, and hears of their drops.
pub(super) struct Handles(Inbox<Token, Abandoned>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Notice {
    Freed(BlockId),
    LeaseEnded(BlockId),
}

/// What a block's handles, bindings and leases share. A lease has a second one, to itself.
struct Token {
    block: BlockId,
    size: u64,
    is_for_lease: bool,
    /// Zero if the block counts as [`Abandoned`].
    handles: AtomicUsize,
    /// Set when the manager has freed the block early. Its id may then be another block's.
    is_stale: AtomicBool,
}

/// How many blocks only bindings and leases keep, so that a `sync` may free them.
///
/// A block counts until the manager has heard of its free. Were it to stop at the drop, a request
/// could find neither the memory nor a reason to `sync`.
struct Abandoned(AtomicUsize);

impl Handles {
    pub(super) fn new() -> Self {
        Self(Inbox::new(Abandoned(AtomicUsize::new(0))))
    }

    #[inline]
    pub(super) fn handle(&mut self, block: BlockId, size: u64) -> Handle {
        Handle(self.0.share(Token::new(block, size, false)))
    }

    pub(super) fn lease(&mut self, binding: &Binding) -> ManagedMemoryBinding {
        ManagedMemoryBinding::new(alloc::sync::Arc::new(Lease {
            _end: self.0.share(Token::new(binding.0.block, 0, true)),
            _block: binding.clone(),
        }))
    }

    /// The binding's block, if it is a live one of this manager.
    #[inline]
    pub(super) fn block(&self, binding: &Binding) -> Result<BlockId, Error> {
        if !self.0.has_made(&binding.0) {
            Err(Error::ForeignBinding)
        } else if binding.0.is_stale.load(Ordering::Relaxed) {
            Err(Error::StaleBinding)
        } else {
            Ok(binding.0.block)
        }
    }

    /// The oldest drop that the manager has not heard of.
    #[inline]
    pub(super) fn next_notice(&mut self) -> Option<Notice> {
        loop {
            let token = self.0.next()?;
            let (block, is_stale) = (token.block, token.is_stale.load(Ordering::Relaxed));
            if token.is_for_lease {
                return Some(Notice::LeaseEnded(block));
            }
            if token.handles.load(Ordering::Relaxed) == 0 {
                self.0.common().0.fetch_sub(1, Ordering::Relaxed);
            }
            if !is_stale {
                return Some(Notice::Freed(block));
            }
        }
    }

    pub(super) fn has_abandoned_blocks(&self) -> bool {
        self.0.common().0.load(Ordering::Relaxed) > 0
    }
}

impl Token {
    #[inline]
    fn new(block: BlockId, size: u64, is_for_lease: bool) -> Self {
        Self {
            block,
            size,
            is_for_lease,
            handles: AtomicUsize::new(1),
            is_stale: AtomicBool::new(false),
        }
    }
}

impl Handle {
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

    /// Only the manager sets or reads this.
    pub(super) fn make_stale(self) {
        self.0.is_stale.store(true, Ordering::Relaxed);
    }
}

impl MemoryBinding for Binding {}

impl MemoryHandle<Binding> for Handle {
    #[inline]
    fn can_mut(&self) -> bool {
        self.0.handles.load(Ordering::Acquire) == 1
    }

    #[inline]
    fn binding(&self) -> Binding {
        Binding(self.0.clone())
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        let token = self.0.clone();
        token.handles.fetch_add(1, Ordering::Relaxed);
        Self(token)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        // The common last owner leaves the count at 1, and so is never counted as abandoned.
        if !self.0.is_alone() && self.0.handles.fetch_sub(1, Ordering::Release) == 1 {
            self.0.common().0.fetch_add(1, Ordering::Relaxed);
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
