//! How the allocator says no.

use std::fmt;

use snugmem::IoError;

use crate::PoolId;

/// Why the allocator could not do what it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room for a block.
    #[error("{0}")]
    OutOfMemory(Box<Shortage>),
    /// The private pool does not exist, or has been released.
    #[error("there is no memory pool ({}, {})", .0.0, .0.1)]
    UnknownPool(PoolId),
    /// The number is not that of a device.
    #[error("there is no GPU {0}")]
    UnknownDevice(usize),
    /// The fraction of a device is not one.
    #[error("the memory fraction must be from 0 to 1, not {0}")]
    BadFraction(f64),
    /// The address is not that of a live block.
    #[error("{0:#x} is not the address of a live block: it is foreign or already freed")]
    UnknownAddress(u64),
    /// A block could not pass between two processes.
    #[error("cannot share GPU memory between processes: {0}")]
    Sharing(#[from] std::io::Error),
    /// The pool or the device failed.
    #[error(transparent)]
    Pool(#[from] snugmem::Error),
}

impl Error {
    /// Whether freeing memory could help.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory(_))
    }
}

impl From<IoError> for Error {
    fn from(error: IoError) -> Self {
        Self::Pool(error.into())
    }
}

/// The state of a device that had no room.
#[derive(Debug)]
pub struct Shortage {
    pub(crate) device: usize,
    pub(crate) requested: u64,
    pub(crate) pool: snugmem::Stats,
    pub(crate) total: u64,
    pub(crate) free: u64,
    pub(crate) limit: u64,
}

impl fmt::Display for Shortage {
    /// Batch-size finders know the error by its first sentence.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device,
            requested,
            pool,
            total,
            free,
            limit,
        } = *self;
        write!(
            f,
            "CUDA out of memory. Tried to allocate {}. GPU {device} has a total capacity of {}, of which {} is free. snugmem holds {}, with {} live and {} pending.",
            size(requested),
            size(total),
            size(free),
            size(pool.held_bytes),
            size(pool.live_bytes),
            size(pool.pending_bytes),
        )?;
        if limit < total {
            write!(f, " This process is allowed {}.", size(limit))?;
        }
        Ok(())
    }
}

fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib if mib < 1024.0 => format!("{mib:.2} MiB"),
        mib => format!("{:.2} GiB", mib / 1024.0),
    }
}
