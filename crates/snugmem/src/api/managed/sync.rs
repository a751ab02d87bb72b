//! What the threads of a manager share memory through. The `loom` tests put their own in its place.

pub(super) use chosen::{Arc, AtomicBool, AtomicPtr, AtomicUsize, Watched};

#[cfg(not(all(test, loom)))]
mod chosen {
    pub use alloc::sync::Arc;
    pub use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

    /// A plain value. Under `loom` it reports a change that is not ordered with every other use.
    pub struct Watched<T>(T);

    impl<T> Watched<T> {
        pub fn new(value: T) -> Self {
            Self(value)
        }

        pub fn get(&self) -> &T {
            &self.0
        }

        pub fn set(&mut self, value: T) {
            self.0 = value;
        }
    }
}

#[cfg(all(test, loom))]
mod chosen {
    use core::ops::Deref;
    use core::sync::atomic::Ordering;

    use loom::cell::Cell;
    pub use loom::sync::Arc;
    use loom::sync::atomic;
    pub use loom::sync::atomic::AtomicBool;

    /// `loom` tries a write before the latest access only. If that is the writer's own load, the
    /// other threads' loads are never tried after the write. An exchange that changes nothing is
    /// tried in every order, so it stands in for each load.
    pub struct Reordered<A>(A);

    pub type AtomicUsize = Reordered<atomic::AtomicUsize>;
    pub type AtomicPtr<T> = Reordered<atomic::AtomicPtr<T>>;

    impl AtomicUsize {
        pub fn new(value: usize) -> Self {
            Self(atomic::AtomicUsize::new(value))
        }

        pub fn load(&self, order: Ordering) -> usize {
            let (Ok(value) | Err(value)) = self.compare_exchange(0, 0, order, order);
            value
        }
    }

    impl<T> AtomicPtr<T> {
        pub fn new(value: *mut T) -> Self {
            Self(atomic::AtomicPtr::new(value))
        }

        pub fn load(&self, order: Ordering) -> *mut T {
            let null = core::ptr::null_mut();
            let (Ok(value) | Err(value)) = self.compare_exchange(null, null, order, order);
            value
        }
    }

    impl<A> Deref for Reordered<A> {
        type Target = A;

        fn deref(&self) -> &A {
            &self.0
        }
    }

    pub struct Watched<T>(T, Cell<()>);

    // SAFETY: the cell has no bytes, and `loom` runs one thread at a time.
    unsafe impl<T: Sync> Sync for Watched<T> {}

    impl<T> Watched<T> {
        pub fn new(value: T) -> Self {
            Self(value, Cell::new(()))
        }

        pub fn get(&self) -> &T {
            self.1.get();
            &self.0
        }

        pub fn set(&mut self, value: T) {
            self.1.set(());
            self.0 = value;
        }
    }

    impl<T> Drop for Watched<T> {
        fn drop(&mut self) {
            if !std::thread::panicking() {
                self.1.set(());
            }
        }
    }
}
