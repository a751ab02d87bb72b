//! Checked access to what the caller's pointers point to.

use std::ptr::{self, NonNull};
use std::slice;

use crate::status::{Failure, Outcome, Status, guard};

/// No struct will grow past this, so a larger size was never set.
const MAX_STRUCT_SIZE: usize = 4096;

fn non_null<T>(pointer: *const T, name: &str) -> Outcome<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| Failure::bad_argument(format!("{name} is null")))
}

/// # Safety
///
/// `handle` is null, or valid for `'a`.
pub(crate) unsafe fn borrow<'a, T>(handle: *const T, name: &str) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { non_null(handle, name)?.as_ref() })
}

/// Stores what `make` gives in `out`. After a failure, `out` has `fallback`.
///
/// # Safety
///
/// `out` is null, or valid for a write.
pub(crate) unsafe fn answer<T>(
    out: *mut T,
    fallback: T,
    make: impl FnOnce() -> Outcome<T>,
) -> Status {
    guard(|| {
        let out = non_null(out, "the place for the result")?;
        // SAFETY: the caller's promise.
        let store = |value| unsafe { out.write(value) };
        store(fallback);
        make().map(store)
    })
}

/// Runs `make`, and writes its count to `out` unless that is null.
///
/// # Safety
///
/// `out` is null, or valid for a write.
pub(crate) unsafe fn count(out: *mut u64, make: impl FnOnce() -> Outcome<u64>) -> Status {
    let mut unwanted = 0;
    let out = if out.is_null() {
        &raw mut unwanted
    } else {
        out
    };
    // SAFETY: the caller's promise, or a local.
    unsafe { answer(out, 0, make) }
}

/// Stores a new handle in `out`, or null after a failure.
///
/// # Safety
///
/// As for [`answer`].
pub(crate) unsafe fn create<T>(out: *mut *mut T, make: impl FnOnce() -> Outcome<T>) -> Status {
    let boxed = || Ok(Box::into_raw(Box::new(make()?)));
    // SAFETY: the caller's promise.
    unsafe { answer(out, ptr::null_mut(), boxed) }
}

/// # Safety
///
/// `handle` is null, or came from [`create`] and is not used again.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop(NonNull::new(handle).map(|it| unsafe { Box::from_raw(it.as_ptr()) }));
        Ok(())
    });
}

/// A struct that later versions may add fields to. A field that the caller lacks counts as zero.
///
/// # Safety
///
/// It is `repr(C)` with no padding, starts with its size as a `u64`, and may be all zeros.
pub(crate) unsafe trait Growable: Copy {
    /// Its size when it was first published.
    const FIRST_SIZE: usize;

    /// As `SNUGMEM_INIT` makes it.
    fn empty() -> Self {
        // SAFETY: zeros are valid, and the first field is the size.
        unsafe {
            let mut it: Self = std::mem::zeroed();
            (&raw mut it).cast::<u64>().write(size_of::<Self>() as u64);
            it
        }
    }
}

/// The caller's struct, which may be older or newer than ours.
pub(crate) struct Versioned<'a, T> {
    start: NonNull<T>,
    size: usize,
    name: &'a str,
}

impl<'a, T: Growable> Versioned<'a, T> {
    /// # Safety
    ///
    /// `start` is null, or valid for the size that it starts with for as long as the result lives.
    pub unsafe fn new(start: *const T, name: &'a str) -> Outcome<Self> {
        let start = non_null(start, name)?;
        // SAFETY: every version starts with its size.
        let given = unsafe { start.cast::<u64>().read() };
        match usize::try_from(given) {
            Ok(size) if (T::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size) => {
                Ok(Self { start, size, name })
            }
            _ => Err(Failure::bad_argument(format!(
                "{name} has a struct_size of {given}: start it with SNUGMEM_INIT"
            ))),
        }
    }

    /// Reads it, unless it sets a field that this version would pass over.
    pub fn read(&self) -> Outcome<T> {
        // SAFETY: `new` was promised these bytes, and no version has padding.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr().cast::<u8>(), self.size) };
        let (known, unknown) = bytes.split_at(self.size.min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let message = format!("{} sets a field that this snugmem lacks", self.name);
            return Err(Failure::new(Status::Unsupported, message));
        }
        let mut value = T::empty();
        // SAFETY: `known` is no longer than `value`, and holds the same fields.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len()) };
        Ok(value)
    }

    /// Fills it in, keeping its size. Fields that this version lacks become zero.
    ///
    /// # Safety
    ///
    /// The struct is writable.
    pub unsafe fn write(&self, value: T) {
        // SAFETY: the caller's promise, for the first element.
        unsafe { self.write_at(0, value) }
    }

    /// As [`write`](Self::write), in an array that starts with this struct.
    ///
    /// # Safety
    ///
    /// The array is writable, and has more than `index` elements.
    pub unsafe fn write_at(&self, index: usize, value: T) {
        let known = self.size.min(size_of::<T>());
        // SAFETY: the element has `self.size` bytes, and `value` has at least `known`.
        unsafe {
            let start = self.start.as_ptr().cast::<u8>().add(index * self.size);
            start.copy_from_nonoverlapping((&raw const value).cast(), known);
            start.add(known).write_bytes(0, self.size - known);
            start.cast::<u64>().write_unaligned(self.size as u64);
        }
    }
}

/// Fills in the struct at `out` with what `make` gives. `make` runs only if that can be done.
///
/// # Safety
///
/// `out` is null, or writable for the size that it starts with.
pub(crate) unsafe fn fill<T: Growable>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        unsafe { Versioned::new(out, "the struct for the result")?.write(make()?) };
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second version of a struct whose first had only `old`.
    #[derive(Clone, Copy, Debug)]
    #[repr(C)]
    struct Grown {
        struct_size: u64,
        old: u64,
        new: u64,
    }

    // SAFETY: it is three integers, of which the first is the size.
    unsafe impl Growable for Grown {
        const FIRST_SIZE: usize = 16;
    }

    fn read(words: [u64; 4]) -> Result<(u64, u64), Status> {
        // SAFETY: each size that these tests give is refused, or is within the array.
        let given = unsafe { Versioned::new(words.as_ptr().cast::<Grown>(), "it") };
        let read = given.and_then(|it| it.read());
        read.map(|it| (it.old, it.new)).map_err(|it| it.status)
    }

    fn written(size: u64) -> [u64; 4] {
        let (mut words, mut value) = ([size, 9, 9, 9], Grown::empty());
        (value.old, value.new) = (1, 2);
        // SAFETY: the size is within the array.
        unsafe { fill(words.as_mut_ptr().cast(), || Ok(value)) };
        words
    }

    #[test]
    fn an_older_struct_is_not_overrun() {
        assert_eq!(read([16, 1, 2, 3]), Ok((1, 0)));
        assert_eq!(written(16), [16, 1, 9, 9]);
    }

    #[test]
    fn a_newer_struct_works_until_it_asks_for_more() {
        assert_eq!(read([32, 1, 2, 0]), Ok((1, 2)));
        assert_eq!(read([32, 1, 2, 3]), Err(Status::Unsupported));
        assert_eq!(written(32), [32, 1, 2, 0]);
    }

    #[test]
    fn a_size_that_was_never_set_is_refused() {
        assert_eq!(read([0; 4]), Err(Status::BadArgument));
        assert_eq!(read([u64::MAX; 4]), Err(Status::BadArgument));
    }
}
