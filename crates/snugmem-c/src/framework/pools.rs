//! A framework's private pools, which keep every address backed for a captured graph.

use snugmem_framework::cuda;

use super::ordinal;
use crate::arguments::answer;
use crate::status::{Status, guard};

/// A framework's name for a private pool. Zeros mean none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct PoolId {
    /// Any number.
    pub first: u64,
    /// Any number.
    pub second: u64,
}

impl PoolId {
    pub(super) fn private(self) -> Option<snugmem_framework::PoolId> {
        (self != Self::default()).then(|| self.into())
    }

    pub(super) fn of(pool: Option<snugmem_framework::PoolId>) -> Self {
        pool.map_or_else(Self::default, |id| Self {
            first: id.0,
            second: id.1,
        })
    }
}

impl From<PoolId> for snugmem_framework::PoolId {
    fn from(id: PoolId) -> Self {
        Self(id.first, id.second)
    }
}

/// Adds a user to a private pool, which is made if need be.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_retain_pool(device: i32, pool: PoolId) -> Status {
    guard(|| Ok(cuda().retain_pool(ordinal(device)?, pool.into())?))
}

/// Takes a user from a private pool. With none left, its memory comes back when it is needed.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_release_pool(device: i32, pool: PoolId) -> Status {
    guard(|| Ok(cuda().release_pool(ordinal(device)?, pool.into())?))
}

/// Reads how many users a private pool has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn snugmem_framework_get_pool_users(
    device: i32,
    pool: PoolId,
    users: *mut u32,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        answer(users, 0, || {
            Ok(cuda().pool_users(ordinal(device)?, pool.into())?)
        })
    }
}

/// Sets whether a private pool takes the requests that would otherwise fail.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_set_pool_lends(
    device: i32,
    pool: PoolId,
    lends: bool,
) -> Status {
    guard(|| Ok(cuda().set_pool_lends(ordinal(device)?, pool.into(), lends)?))
}

/// Says how many captures, or the like, are sending requests to private pools. While there are
/// any, nothing waits for the whole device.
#[unsafe(no_mangle)]
pub extern "C" fn snugmem_framework_set_diversions(device: i32, count: usize) -> Status {
    guard(|| Ok(cuda().set_diversions(ordinal(device)?, count)?))
}
