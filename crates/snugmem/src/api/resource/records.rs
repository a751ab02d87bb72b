//! The live allocations of a resource, by which it catches a wrong free.

use alloc::vec::Vec;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use rustc_hash::FxBuildHasher;

use super::Allocation;
use crate::pool::Error;

/// Each allocation's size as it was asked for, and whatever else is needed to free it.
#[derive(Debug)]
pub(crate) struct Table<T>(HashMap<Allocation, (u64, T), FxBuildHasher>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, allocation: Allocation, bytes: u64, record: T) {
        self.0.insert(allocation, (bytes, record));
    }

    pub(crate) fn get(&self, allocation: Allocation) -> Result<&T, Error> {
        self.0
            .get(&allocation)
            .map(|(_, record)| record)
            .ok_or(Error::UnknownAllocation)
    }

    /// Takes out the record of a live allocation of this size.
    pub(crate) fn remove(&mut self, allocation: Allocation, bytes: u64) -> Result<T, Error> {
        match self.0.entry(allocation) {
            Entry::Vacant(_) => Err(Error::UnknownAllocation),
            Entry::Occupied(entry) if entry.get().0 == bytes => Ok(entry.remove().1),
            Entry::Occupied(entry) => Err(Error::WrongSize {
                given: bytes,
                allocated: entry.get().0,
            }),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Allocation, u64, &T)> {
        self.0
            .iter()
            .map(|(&allocation, (bytes, record))| (allocation, *bytes, record))
    }
}

/// A [`Table`] behind a lock.
#[derive(Debug)]
pub(crate) struct Records<T>(Mutex<Table<T>>);

impl<T> Default for Records<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

#[allow(
    dead_code,
    reason = "its users depend on the features and the platform"
)]
impl<T> Records<T> {
    /// Each update is a single step, so poison does no harm.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Table<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn insert(&self, allocation: Allocation, bytes: u64, record: T) {
        self.lock().insert(allocation, bytes, record);
    }

    /// Call this before the memory is freed, or another thread may be given it and record it.
    pub(crate) fn remove(&self, allocation: Allocation, bytes: u64) -> Result<T, Error> {
        self.lock().remove(allocation, bytes)
    }

    pub(crate) fn drain(&self) -> Vec<(Allocation, u64, T)> {
        self.lock()
            .0
            .drain()
            .map(|(allocation, (bytes, record))| (allocation, bytes, record))
            .collect()
    }
}
