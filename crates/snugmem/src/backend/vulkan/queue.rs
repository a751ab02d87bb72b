//! The device's queue: its lock, its fences, and commands that run at once.

use alloc::vec::Vec;
use core::mem;
use core::ops::Deref;
use std::sync::{Mutex, MutexGuard};

use ash::vk;

use super::device::{VulkanDevice, lock};
use super::error::failed;
use crate::storage::{Fence, IoError};

const NO_QUEUE: IoError = IoError::Unsupported("commands, as it was wrapped without a queue");

#[derive(Debug)]
pub(super) struct Queue {
    family: u32,
    handle: Mutex<vk::Queue>,
    /// Fences that were dropped before they passed, and so could not be destroyed.
    abandoned: Mutex<Vec<vk::Fence>>,
}

impl Queue {
    pub(super) fn new(family: u32, handle: vk::Queue) -> Self {
        Self {
            family,
            handle: Mutex::new(handle),
            abandoned: Mutex::default(),
        }
    }

    /// Destroys each abandoned fence that passes within `timeout` nanoseconds.
    ///
    /// # Safety
    ///
    /// The queue belongs to `device`.
    pub(super) unsafe fn sweep(&self, device: &ash::Device, timeout: u64) {
        // SAFETY: nothing else has these fences, and the queue has finished with one that passed.
        lock(&self.abandoned).retain(|&fence| unsafe {
            let waited = device.wait_for_fences(&[fence], true, timeout);
            let is_over = matches!(waited, Ok(()) | Err(vk::Result::ERROR_DEVICE_LOST));
            if is_over {
                device.destroy_fence(fence, None);
            }
            !is_over
        });
    }
}

/// The sole use of a device's queue, which Vulkan demands for each call on it.
#[derive(Debug)]
pub struct QueueGuard<'a>(MutexGuard<'a, vk::Queue>);

impl Deref for QueueGuard<'_> {
    type Target = vk::Queue;

    fn deref(&self) -> &vk::Queue {
        &self.0
    }
}

impl VulkanDevice {
    pub(super) fn queue(&self) -> Result<&Queue, IoError> {
        self.0.queue.as_ref().ok_or(NO_QUEUE)
    }

    /// The family of the queue, if there is one.
    pub fn queue_family(&self) -> Option<u32> {
        Some(self.0.queue.as_ref()?.family)
    }

    /// Locks the queue for the caller's own submissions. Drop the guard before any call to a
    /// [`VulkanStorage`](super::VulkanStorage) or to its pool, which may submit too.
    ///
    /// # Errors
    ///
    /// When the device was wrapped without a queue.
    pub fn lock_queue(&self) -> Result<QueueGuard<'_>, IoError> {
        Ok(QueueGuard(lock(&self.queue()?.handle)))
    }

    /// Runs the commands that `record` adds, and waits for them.
    ///
    /// They see all that the queue wrote before. Later commands and the host see what they write.
    ///
    /// # Errors
    ///
    /// When there is no queue, or the driver fails. The commands may still be running then.
    ///
    /// # Safety
    ///
    /// The commands are valid, what they use lives until they finish, and the host does not touch
    /// that memory meanwhile.
    pub unsafe fn run(&self, record: impl FnOnce(vk::CommandBuffer)) -> Result<(), IoError> {
        let device = self.raw();
        let pool = CommandPool::new(self)?;
        let one = vk::CommandBufferAllocateInfo::default()
            .command_pool(pool.handle)
            .command_buffer_count(1);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the pool is this call's alone, and the caller vouches for its own commands.
        let fence = unsafe {
            let commands = (device.allocate_command_buffers(&one))
                .map_err(failed("vkAllocateCommandBuffers"))?[0];
            (device.begin_command_buffer(commands, &once))
                .map_err(failed("vkBeginCommandBuffer"))?;
            self.full_barrier(commands);
            record(commands);
            self.full_barrier(commands);
            (device.end_command_buffer(commands)).map_err(failed("vkEndCommandBuffer"))?;
            self.submit(&[vk::SubmitInfo::default().command_buffers(&[commands])])?
        };
        let waited = fence.wait();
        if may_still_run(&waited) {
            mem::forget(pool);
        }
        waited
    }

    /// # Safety
    ///
    /// `commands` is recording, outside a render pass.
    unsafe fn full_barrier(&self, commands: vk::CommandBuffer) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(Access::MEMORY_WRITE)
            .dst_access_mask(Access::MEMORY_READ | Access::MEMORY_WRITE | Access::HOST_READ);
        let (before, after) = (Stage::ALL_COMMANDS, Stage::ALL_COMMANDS | Stage::HOST);
        let flags = vk::DependencyFlags::empty();
        // SAFETY: every queue has these stages.
        unsafe {
            self.raw()
                .cmd_pipeline_barrier(commands, before, after, flags, &[barrier], &[], &[]);
        }
    }

    /// A fence behind all that the queue has been given.
    pub(super) fn fence(&self) -> Result<QueueFence, IoError> {
        // SAFETY: there are no commands.
        unsafe { self.submit(&[]) }
    }

    /// # Safety
    ///
    /// `batches` is valid for `vkQueueSubmit`.
    unsafe fn submit(&self, batches: &[vk::SubmitInfo<'_>]) -> Result<QueueFence, IoError> {
        let (device, queue) = (self.raw(), self.lock_queue()?);
        // SAFETY: the queue is locked, and the fence is new. One that was never submitted can be
        // destroyed at once.
        unsafe {
            let made = device.create_fence(&vk::FenceCreateInfo::default(), None);
            let handle = made.map_err(failed("vkCreateFence"))?;
            if let Err(result) = device.queue_submit(*queue, batches, handle) {
                device.destroy_fence(handle, None);
                return Err(failed("vkQueueSubmit")(result));
            }
            let device = self.clone();
            Ok(QueueFence { device, handle })
        }
    }
}

/// Whether work may be unfinished after this outcome of waiting for it. A lost device runs none.
pub(super) fn may_still_run(waited: &Result<(), IoError>) -> bool {
    !matches!(waited, Ok(()) | Err(IoError::DeviceLost(_)))
}

struct CommandPool<'a> {
    device: &'a ash::Device,
    handle: vk::CommandPool,
}

impl<'a> CommandPool<'a> {
    fn new(device: &'a VulkanDevice) -> Result<Self, IoError> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::TRANSIENT)
            .queue_family_index(device.queue()?.family);
        let device = device.raw();
        // SAFETY: the device has a queue of this family.
        let handle = unsafe { device.create_command_pool(&info, None) }
            .map_err(failed("vkCreateCommandPool"))?;
        Ok(Self { device, handle })
    }
}

impl Drop for CommandPool<'_> {
    fn drop(&mut self) {
        // SAFETY: a pool whose commands may be running is forgotten, not dropped.
        unsafe { self.device.destroy_command_pool(self.handle, None) };
    }
}

/// A `VkFence` that has been submitted.
#[derive(Debug)]
pub(super) struct QueueFence {
    device: VulkanDevice,
    handle: vk::Fence,
}

impl Fence for QueueFence {
    fn has_passed(&self) -> Result<bool, IoError> {
        // SAFETY: the fence is alive, and any thread may ask about it.
        unsafe { self.device.raw().get_fence_status(self.handle) }
            .map_err(failed("vkGetFenceStatus"))
    }

    fn wait(&self) -> Result<(), IoError> {
        // SAFETY: the fence is alive, and any thread may wait for it.
        unsafe { (self.device.raw()).wait_for_fences(&[self.handle], true, u64::MAX) }
            .map_err(failed("vkWaitForFences"))
    }
}

impl Drop for QueueFence {
    fn drop(&mut self) {
        if let Ok(queue) = self.device.queue() {
            lock(&queue.abandoned).push(self.handle);
            // SAFETY: it is this device's queue.
            unsafe { queue.sweep(self.device.raw(), 0) };
        }
    }
}
