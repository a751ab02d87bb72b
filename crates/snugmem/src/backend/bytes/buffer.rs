//! One allocation, borrowed by range.
//!
//! No reference to the whole buffer ever exists. Each slice is made from the raw pointer, covers
//! one loan, and borrows from the guard that holds that loan.

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;
use core::{fmt, slice};

use crate::storage::IoError;

/// A cache line, and the widest vector load.
pub(super) const ALIGNMENT: usize = 64;

/// The largest buffer that, with its padding, is still a valid allocation.
pub(super) const MAX_SIZE: u64 = (isize::MAX as usize - ALIGNMENT) as u64;

/// Held only to edit a short list, never while the caller's code runs.
#[cfg(feature = "std")]
type Lock<T> = spin::mutex::SpinMutex<T, spin::Yield>;
#[cfg(not(feature = "std"))]
type Lock<T> = spin::mutex::SpinMutex<T, spin::Spin>;

/// Why bytes could not be borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BorrowError {
    /// A [`BytesRef`] covers some of them.
    #[error("some of the bytes are being read")]
    BeingRead,
    /// A [`BytesMut`] covers some of them.
    #[error("some of the bytes are being written")]
    BeingWritten,
}

/// Zeroed, aligned bytes, and the list of who has borrowed which.
pub(super) struct Buffer {
    /// From the global allocator, with `layout`.
    allocation: NonNull<u8>,
    layout: Layout,
    /// A claim for each live or forgotten loan. One that is `mutable` overlaps no other.
    claims: Lock<Vec<Claim>>,
}

// SAFETY: the buffer owns its allocation, which any thread may free.
unsafe impl Send for Buffer {}
// SAFETY: the bytes are reached only through loans, which exclude conflicting access. Taking and
// ending a loan both lock `claims`, which orders one thread's access before the next one's.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates `size` bytes.
    ///
    /// It pads the request and aligns by hand. Asked for a large alignment, the system allocator
    /// writes the zeros itself, and so touches every page before anyone needs it.
    pub(super) fn zeroed(size: u64) -> Result<Self, IoError> {
        let layout = usize::try_from(size)
            .ok()
            .and_then(|size| size.checked_add(ALIGNMENT))
            .and_then(|padded| Layout::array::<u8>(padded).ok())
            .ok_or(IoError::TooLarge {
                size,
                max: MAX_SIZE,
            })?;
        // SAFETY: the padding makes the layout's size greater than zero.
        let allocation = NonNull::new(unsafe { alloc_zeroed(layout) });
        Ok(Self {
            allocation: allocation.ok_or(IoError::OutOfMemory { size })?,
            layout,
            claims: Lock::new(Vec::new()),
        })
    }

    pub(super) fn start(&self) -> *mut u8 {
        let allocation = self.allocation.as_ptr();
        allocation.wrapping_add(allocation.addr().wrapping_neg() % ALIGNMENT)
    }

    pub(super) fn size(&self) -> usize {
        self.layout.size() - ALIGNMENT
    }

    pub(super) fn read(&self, range: Range<usize>) -> Result<BytesRef<'_>, BorrowError> {
        self.loan(range, false).map(BytesRef)
    }

    pub(super) fn write(&self, range: Range<usize>) -> Result<BytesMut<'_>, BorrowError> {
        self.loan(range, true).map(BytesMut)
    }

    fn loan(&self, range: Range<usize>, mutable: bool) -> Result<Loan<'_>, BorrowError> {
        assert!(range.start <= range.end && range.end <= self.size());
        let claim = Claim { range, mutable };
        let mut claims = self.claims.lock();
        match claims.iter().find(|held| held.conflicts_with(&claim)) {
            Some(held) if held.mutable => Err(BorrowError::BeingWritten),
            Some(_) => Err(BorrowError::BeingRead),
            None => {
                claims.push(claim.clone());
                Ok(Loan {
                    buffer: self,
                    claim,
                })
            }
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the allocation and the layout from `zeroed`. Every loan borrows the
        // buffer, so none can still be used.
        unsafe { dealloc(self.allocation.as_ptr(), self.layout) };
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Claim {
    range: Range<usize>,
    mutable: bool,
}

impl Claim {
    fn conflicts_with(&self, other: &Self) -> bool {
        let (a, b) = (&self.range, &other.range);
        (self.mutable || other.mutable) && a.start.max(b.start) < a.end.min(b.end)
    }
}

/// A claim that lies within its buffer, and stays on its list until this is dropped.
#[derive(Debug)]
struct Loan<'a> {
    buffer: &'a Buffer,
    claim: Claim,
}

impl Loan<'_> {
    fn start(&self) -> *mut u8 {
        self.buffer.start().wrapping_add(self.claim.range.start)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the range is initialised memory within the allocation, which outlives the loan.
        // The claim keeps other writers out, and `&self` keeps this loan's own writer out.
        unsafe { slice::from_raw_parts(self.start(), self.claim.range.len()) }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut claims = self.buffer.claims.lock();
        // Equal claims are interchangeable, so any one of them may go.
        if let Some(index) = claims.iter().position(|held| *held == self.claim) {
            claims.swap_remove(index);
        }
    }
}

/// Bytes borrowed for reading. If the guard is forgotten, they can never be written again.
#[derive(Debug)]
#[must_use = "the borrow ends when the guard is dropped"]
pub struct BytesRef<'a>(Loan<'a>);

impl Deref for BytesRef<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// Bytes borrowed for writing. If the guard is forgotten, they can never be borrowed again.
#[derive(Debug)]
#[must_use = "the borrow ends when the guard is dropped"]
pub struct BytesMut<'a>(Loan<'a>);

impl Deref for BytesMut<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for BytesMut<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is initialised memory within the allocation, which outlives the loan.
        // The claim is mutable, so no other loan overlaps it, and `&mut self` makes this the
        // loan's only slice.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.claim.range.len()) }
    }
}
