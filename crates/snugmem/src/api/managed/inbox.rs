//! Reference-counted values that come back to their maker, without a lock, when the last owner drops them.
//!
//! ```text
//!          share               last drop             next               next
//!  spare --------> owners > 0 ----------> the stack ------> unread ------------> spare
//!                                 \-----> freed, if the inbox has been dropped
//! ```
//!
//! Any thread pushes onto the stack, and the inbox only ever takes all of it. So a push that finds
//! the top as it last saw it is right, even if that record has been round in between.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{Arc, AtomicPtr, AtomicUsize, Watched};

/// Makes [`Counted`] values, and gets them back. It keeps their records for the next ones.
pub(super) struct Inbox<T, C> {
    post: Arc<Post<T, C>>,
    /// Taken from the stack, newest first.
    unread: Vec<Box<Record<T, C>>>,
    spare: Vec<Box<Record<T, C>>>,
}

/// An owner of a `T`, as an `Arc` is. All the values of one inbox have a `C` in common.
pub(super) struct Counted<T, C>(NonNull<Record<T, C>>);

/// The part of an inbox that lasts as long as any of its records.
struct Post<T, C> {
    /// The top of the stack, which owns its records. Null if it is empty, or else [`closed`].
    newest: AtomicPtr<Record<T, C>>,
    common: C,
}

struct Record<T, C> {
    /// The last owner may leave this at 1.
    owners: AtomicUsize,
    /// The record below, while this one is on the stack.
    older: AtomicPtr<Self>,
    post: Arc<Post<T, C>>,
    value: Watched<T>,
}

// SAFETY: as for an `Arc`, any thread may read both values, and any may be the one to drop them.
unsafe impl<T: Send + Sync, C: Send + Sync> Send for Counted<T, C> {}
// SAFETY: a reference gives no more than a clone does.
unsafe impl<T: Send + Sync, C: Send + Sync> Sync for Counted<T, C> {}

/// The top of the stack of a dropped inbox. It is misaligned, so no record has this address.
fn closed<T, C>() -> *mut Record<T, C> {
    ptr::without_provenance_mut(1)
}

impl<T, C> Inbox<T, C> {
    pub(super) fn new(common: C) -> Self {
        let newest = AtomicPtr::new(ptr::null_mut());
        Self {
            post: Arc::new(Post { newest, common }),
            unread: Vec::new(),
            spare: Vec::new(),
        }
    }

    pub(super) fn common(&self) -> &C {
        &self.post.common
    }

    #[inline]
    pub(super) fn share(&mut self, value: T) -> Counted<T, C> {
        let record = match self.spare.pop() {
            Some(mut record) => {
                record.owners.store(1, Relaxed);
                record.value.set(value);
                record
            }
            None => self.new_record(value),
        };
        Counted(NonNull::from(Box::leak(record)))
    }

    #[inline]
    pub(super) fn has_made(&self, shared: &Counted<T, C>) -> bool {
        Arc::ptr_eq(&self.post, &shared.record().post)
    }

    /// The value that came back first. All that its owners did happens before this.
    #[inline]
    pub(super) fn next(&mut self) -> Option<&T> {
        if self.unread.is_empty() {
            if self.post.newest.load(Relaxed).is_null() {
                return None;
            }
            self.take_stack(ptr::null_mut());
        }
        let record = self.unread.pop()?;
        Some(self.spare.push_mut(record).value.get())
    }

    #[cold]
    fn new_record(&self, value: T) -> Box<Record<T, C>> {
        Box::new(Record {
            owners: AtomicUsize::new(1),
            older: AtomicPtr::new(ptr::null_mut()),
            post: Arc::clone(&self.post),
            value: Watched::new(value),
        })
    }

    #[inline]
    fn take_stack(&mut self, replacement: *mut Record<T, C>) {
        let mut next = self.post.newest.swap(replacement, Acquire);
        while !next.is_null() {
            // SAFETY: the stack is closed only by the inbox's last call, so this is a box that
            // `share` leaked. Its last owner gave it to the stack, and the swap, which is ordered
            // after every push, gave the stack to this call alone.
            let record = unsafe { Box::from_raw(next) };
            next = record.older.load(Relaxed);
            self.unread.push(record);
        }
    }
}

impl<T, C> Drop for Inbox<T, C> {
    fn drop(&mut self) {
        self.take_stack(closed());
    }
}

impl<T, C> Counted<T, C> {
    pub(super) fn common(&self) -> &C {
        &self.record().post.common
    }

    /// Whether there is no other owner. If so there can be no new one, and all that the earlier
    /// ones did happens before this.
    #[inline]
    pub(super) fn is_alone(&mut self) -> bool {
        self.record().owners.load(Acquire) == 1
    }

    #[inline]
    fn record(&self) -> &Record<T, C> {
        // SAFETY: a record is neither freed nor changed, but for its atomics, while it has an owner.
        unsafe { self.0.as_ref() }
    }
}

impl<T, C> Deref for Counted<T, C> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.record().value.get()
    }
}

impl<T, C> Clone for Counted<T, C> {
    #[inline]
    fn clone(&self) -> Self {
        let owners = &self.record().owners;
        // Forgotten clones must not wrap the count round. Each thread passes this by one at most.
        if owners.fetch_add(1, Relaxed) > usize::MAX / 2 {
            owners.fetch_sub(1, Relaxed);
            panic!("a block has too many owners");
        }
        Self(self.0)
    }
}

impl<T, C> Drop for Counted<T, C> {
    /// Another thread may free the record as soon as the count falls or the push succeeds, and
    /// the post with it. So only references to the atomics themselves reach those two calls.
    #[inline]
    fn drop(&mut self) {
        if !self.is_alone() && self.record().owners.fetch_sub(1, AcqRel) > 1 {
            return;
        }
        let (older, newest) = (&self.record().older, &self.record().post.newest);
        let mut top = newest.load(Relaxed);
        while top != closed() {
            older.store(top, Relaxed);
            match newest.compare_exchange_weak(top, self.0.as_ptr(), Release, Relaxed) {
                Ok(_) => return,
                Err(now) => top = now,
            }
        }
        // SAFETY: `share` leaked this box. This is its last owner, and it is not on the stack.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
