//! What a [`VulkanAllocator`](super::VulkanAllocator) gives: blocks, buffers and images.

use core::ptr::NonNull;

use ash::vk::{self, Handle};

use super::device::VulkanDevice;
use super::heap::Heap;
use super::memory::{Cache, Memory};
use super::object::Object;
use super::properties::{MemoryType, UNIT};
use crate::storage::IoError;
use crate::{Allocation, Block, Chunked, Error};

/// What keeps a block's memory.
#[derive(Debug)]
pub(super) enum Backing {
    Pooled(Block<Chunked<Heap>>),
    Dedicated(Memory),
}

/// A range of a `VkDeviceMemory`, which never moves. Drop it only when its work has finished.
#[derive(Debug)]
pub struct VulkanBlock {
    device: VulkanDevice,
    memory_type: MemoryType,
    start: Allocation,
    size: u64,
    backing: Backing,
}

impl VulkanBlock {
    pub(super) fn new(
        device: &VulkanDevice,
        memory_type: MemoryType,
        size: u64,
        backing: Backing,
    ) -> Self {
        let start = match &backing {
            Backing::Pooled(block) => block.resource().expect("no empty block is asked for"),
            Backing::Dedicated(memory) => memory.start(),
        };
        Self {
            device: device.clone(),
            memory_type,
            start,
            size,
            backing,
        }
    }

    /// The memory, which other blocks may share. It must not be mapped, unmapped or freed.
    pub fn memory(&self) -> vk::DeviceMemory {
        vk::DeviceMemory::from_raw(self.start.object().unwrap_or_default())
    }

    /// Bytes from the start of the memory.
    pub fn offset(&self) -> u64 {
        self.start.offset()
    }

    /// The size of its buffer, or else the bytes that were required.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The index of its memory type.
    pub fn memory_type_index(&self) -> u32 {
        self.memory_type.index
    }

    /// The properties of its memory type, which show whether a full heap forced a worse one.
    pub fn memory_properties(&self) -> vk::MemoryPropertyFlags {
        self.memory_type.flags
    }

    /// Where the host reaches its first byte, if it can. See [`flush`](Self::flush) and
    /// [`invalidate`](Self::invalidate).
    pub fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.start.host_ptr()
    }

    /// Copies `bytes` to `offset` within the block, where the device sees them.
    ///
    /// # Errors
    ///
    /// When the host cannot reach the memory, the bytes do not fit, or the driver fails.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let (target, size) = (self.reach(offset, bytes.len())?, bytes.len() as u64);
        // A flush writes whole atoms, so the rest of the two at the ends must not be stale.
        if !offset.is_multiple_of(UNIT) || !size.is_multiple_of(UNIT) {
            self.sync_cache(Cache::Invalidate, offset, size)?;
        }
        // SAFETY: the range is mapped and the block's own, and `&mut self` rules out other access.
        unsafe { (target.as_ptr()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.sync_cache(Cache::Flush, offset, size)
    }

    /// Fills `bytes` from `offset` within the block, as the device left it.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write).
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let source = self.reach(offset, bytes.len())?;
        self.sync_cache(Cache::Invalidate, offset, bytes.len() as u64)?;
        // SAFETY: the range is mapped and the block's own, and `&self` rules out a write.
        unsafe { (source.as_ptr()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Lets the device see what was written through [`host_ptr`](Self::host_ptr).
    ///
    /// # Errors
    ///
    /// When the host cannot reach the memory, or the driver fails.
    pub fn flush(&self) -> Result<(), Error> {
        self.reach(0, 0)?;
        self.sync_cache(Cache::Flush, 0, self.size)
    }

    /// Lets reads through [`host_ptr`](Self::host_ptr) see what the device wrote.
    ///
    /// # Errors
    ///
    /// As for [`flush`](Self::flush).
    pub fn invalidate(&self) -> Result<(), Error> {
        self.reach(0, 0)?;
        self.sync_cache(Cache::Invalidate, 0, self.size)
    }

    fn reach(&self, offset: u64, len: usize) -> Result<NonNull<u8>, Error> {
        if (offset.checked_add(len as u64)).is_none_or(|end| end > self.size) {
            return Err(Error::BadSetting {
                name: "offset",
                reason: "the bytes must lie within the block",
            });
        }
        let unreachable = IoError::Unsupported("host access to this memory");
        Ok((self.start.advance(offset).host_ptr()).ok_or(unreachable)?)
    }

    /// The range must have passed [`reach`](Self::reach).
    fn sync_cache(&self, action: Cache, offset: u64, mut size: u64) -> Result<(), Error> {
        if self.memory_type.is_coherent() {
            return Ok(());
        }
        if let Backing::Dedicated(memory) = &self.backing
            && size > 0
            && (offset + size).next_multiple_of(UNIT) > memory.size
        {
            size = vk::WHOLE_SIZE;
        }
        let offset = self.offset() + offset;
        // SAFETY: the range is mapped, and the short last atom of a dedicated memory is seen to.
        Ok(unsafe { self.device.sync_cache(action, self.memory(), offset, size) }?)
    }
}

/// A `VkBuffer` that is bound to its memory. Drop it only when its work has finished.
#[derive(Debug)]
pub struct VulkanBuffer {
    pub(super) object: Object,
    pub(super) block: VulkanBlock,
    pub(super) size: u64,
    pub(super) address: Option<u64>,
}

impl VulkanBuffer {
    /// The buffer, which must not be destroyed.
    pub fn raw(&self) -> vk::Buffer {
        self.object.buffer
    }

    /// The bytes that it was made with.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Its address, if it was made with the usage `SHADER_DEVICE_ADDRESS`.
    pub fn device_address(&self) -> Option<u64> {
        self.address
    }

    /// Its memory.
    pub fn block(&self) -> &VulkanBlock {
        &self.block
    }

    /// As [`VulkanBlock::write`].
    ///
    /// # Errors
    ///
    /// When the host cannot reach the memory, the bytes do not fit, or the driver fails.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.block.write(offset, bytes)
    }

    /// As [`VulkanBlock::read`].
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write).
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.block.read(offset, bytes)
    }
}

/// A `VkImage` that is bound to its memory. Drop it only when its work has finished.
#[derive(Debug)]
pub struct VulkanImage {
    pub(super) object: Object,
    pub(super) block: VulkanBlock,
}

impl VulkanImage {
    /// The image, which must not be destroyed.
    pub fn raw(&self) -> vk::Image {
        self.object.image
    }

    /// Its memory.
    pub fn block(&self) -> &VulkanBlock {
        &self.block
    }
}
