//! Telling a pool that swaps which blocks the next work uses.

use std::sync::atomic::Ordering::Relaxed;
use std::vec::Vec;

use super::{Block, PagedPool};
use crate::pool::{Error, Paged};
use crate::storage::VirtualMemory;
use crate::swap::{Launch, Pass};

impl<D: VirtualMemory> PagedPool<D> {
    /// Returns when `blocks` are mapped. Queue the work that uses them, and then drop the pass.
    ///
    /// In a pool that [swaps](crate::Config::swap), all work must come through here: a launch, a
    /// copy or a fill that uses a block without a pass may fault. In any other pool it does nothing.
    ///
    /// ```
    /// # #[cfg(feature = "sim")] {
    /// use snugmem::{Config, PagedPool, Stream, sim::SimDevice};
    ///
    /// let device = SimDevice::new(1 << 30);
    /// let pool = PagedPool::with_config(device, Config::new().swap(8 << 30))?;
    /// let layers = [(); 6].map(|()| pool.allocate(512 << 20).unwrap());
    /// for layer in &layers {
    ///     let pass = pool.gate(Stream::DEFAULT, [layer])?;
    ///     // Launch a kernel on `layer.address()` here.
    ///     drop(pass);
    /// }
    /// assert!(pool.stats().peak_held_bytes <= 1 << 30);
    /// # }
    /// # Ok::<(), snugmem::Error>(())
    /// ```
    ///
    /// Blocks for which the device has no room, beside those of other passes, are mapped from the
    /// host. So a launch never runs out of memory, and two passes never wait for each other.
    ///
    /// # Errors
    ///
    /// When the driver fails. No byte is lost, and the call can be made again.
    pub fn gate<'a>(
        &self,
        launch: impl Into<Launch>,
        blocks: impl IntoIterator<Item = &'a Block<Paged<D>>>,
    ) -> Result<Pass<'_>, Error>
    where
        D: 'a,
    {
        match self.inner.gate {
            Some(_) => self.gate_raw(
                launch,
                &Vec::from_iter(blocks.into_iter().map(Block::address)),
            ),
            None => Ok(Pass::FREE),
        }
    }

    /// As [`gate`](Self::gate), for the blocks that `addresses` lie in. Any that lies in no block
    /// is passed over, so they may be all the words of a kernel's arguments.
    ///
    /// # Errors
    ///
    /// As for [`gate`](Self::gate).
    pub fn gate_raw(
        &self,
        launch: impl Into<Launch>,
        addresses: &[u64],
    ) -> Result<Pass<'_>, Error> {
        match &self.inner.gate {
            Some(gate) => Ok(gate.enter(launch.into(), addresses)?),
            None => Ok(Pass::FREE),
        }
    }

    /// As [`Block::keep_mapped`], for the block that `address` lies in.
    ///
    /// # Errors
    ///
    /// When the driver fails.
    pub fn keep_mapped_raw(&self, address: u64) -> Result<(), Error> {
        Ok((self.inner.gate.as_ref()).map_or(Ok(()), |gate| gate.keep(address))?)
    }

    /// Lets what it gives out as a resource swap too.
    ///
    /// # Safety
    ///
    /// No such memory may be read or written without a pass.
    #[doc(hidden)] // For `snugmem-c`. It has no stable interface.
    pub unsafe fn leave_resources_to_gate(&self) {
        self.inner.keeps_resources.store(false, Relaxed);
    }

    /// A resource's users know of no gate.
    pub(in crate::api) fn keep_resource_mapped(&self, address: u64) -> Result<(), Error> {
        match self.inner.keeps_resources.load(Relaxed) {
            true => self.keep_mapped_raw(address),
            false => Ok(()),
        }
    }

    /// `None` unless it swaps.
    #[doc(hidden)] // For `snugmem-trace`. It has no stable interface.
    pub fn swap_gate(&self) -> Option<&crate::swap::Gate> {
        self.inner.gate.as_ref()
    }
}
