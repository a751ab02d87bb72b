//! The least that a compute runtime needs: uploads, downloads, a copy and one kernel.
//!
//! Each call waits for its work. A real runtime would record many, and submit them in `sync`.

use std::error::Error;
use std::io::Cursor;

use snugmem::vulkan::ash::{util, vk};
use snugmem::vulkan::{MemoryUse, VulkanAllocator, VulkanDevice, VulkanSpan};

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const GROUP_SIZE: u64 = 128;

/// Its unsafe methods need each range to be live, not empty, and of its device.
pub struct Runtime {
    device: VulkanDevice,
    staging: VulkanAllocator,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    set_pool: vk::DescriptorPool,
    set: vk::DescriptorSet,
}

impl Runtime {
    pub fn new(device: &VulkanDevice) -> Result<Self> {
        let code = util::read_spv(&mut Cursor::new(include_bytes!("add.spv")))?;
        let (raw, kind) = (device.raw(), vk::DescriptorType::STORAGE_BUFFER);
        let bindings = [0, 1, 2].map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(kind)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        });
        let sizes = [vk::DescriptorPoolSize::default()
            .ty(kind)
            .descriptor_count(3)];
        // SAFETY: the layout is the shader's, and each object is made from those before it.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layouts = [raw.create_descriptor_set_layout(&info, None)?];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts);
            let layout = raw.create_pipeline_layout(&info, None)?;

            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .module(raw.create_shader_module(&info, None)?)
                .stage(vk::ShaderStageFlags::COMPUTE)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default()
                .layout(layout)
                .stage(stage);
            let pipelines = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(stage.module, None);

            let info = vk::DescriptorPoolCreateInfo::default()
                .max_sets(1)
                .pool_sizes(&sizes);
            let set_pool = raw.create_descriptor_pool(&info, None)?;
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(set_pool)
                .set_layouts(&set_layouts);
            Ok(Self {
                device: device.clone(),
                staging: VulkanAllocator::new(device),
                set_layout: set_layouts[0],
                layout,
                pipeline: pipelines.map_err(|(_, error)| error)?[0],
                set_pool,
                set: raw.allocate_descriptor_sets(&info)?[0],
            })
        }
    }

    pub unsafe fn upload(&self, bytes: &[u8], to: vk::DescriptorBufferInfo) -> Result {
        let usage = vk::BufferUsageFlags::TRANSFER_SRC;
        let mut staging = self.staging.buffer(to.range, usage, MemoryUse::Upload)?;
        staging.write(0, bytes)?;
        // SAFETY: the staging buffer is as large as the target, and outlives the copy.
        unsafe { self.copy(to.buffer(staging.raw()).offset(0), to) }
    }

    pub unsafe fn download(&self, from: vk::DescriptorBufferInfo) -> Result<Vec<u8>> {
        let usage = vk::BufferUsageFlags::TRANSFER_DST;
        let staging = self
            .staging
            .buffer(from.range, usage, MemoryUse::Download)?;
        // SAFETY: the staging buffer is as large as the source, and outlives the copy.
        unsafe { self.copy(from, from.buffer(staging.raw()).offset(0)) }?;
        let mut bytes = vec![0; from.range as usize];
        staging.read(0, &mut bytes)?;
        Ok(bytes)
    }

    /// The two ranges may be in one buffer, but must not overlap.
    pub unsafe fn copy(
        &self,
        from: vk::DescriptorBufferInfo,
        to: vk::DescriptorBufferInfo,
    ) -> Result {
        let region = vk::BufferCopy {
            src_offset: from.offset,
            dst_offset: to.offset,
            size: from.range.min(to.range),
        };
        let raw = self.device.raw();
        // SAFETY: the caller vouches for both ranges.
        Ok(unsafe {
            self.device
                .run(|it| raw.cmd_copy_buffer(it, from.buffer, to.buffer, &[region]))
        }?)
    }

    /// `c = a + b`, on floats. The three have one size, and `c` overlaps neither of the others.
    pub unsafe fn add(&mut self, [a, b, c]: [&VulkanSpan; 3]) -> Result {
        let (raw, compute) = (self.device.raw(), vk::PipelineBindPoint::COMPUTE);
        let ranges = [a, b, c].map(VulkanSpan::descriptor);
        let write = vk::WriteDescriptorSet::default()
            .dst_set(self.set)
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .buffer_info(&ranges);
        let groups = u32::try_from((c.size() / 4).div_ceil(GROUP_SIZE))?;
        // SAFETY: the last use of the set has finished, and the caller vouches for the ranges.
        unsafe {
            raw.update_descriptor_sets(&[write], &[]);
            self.device.run(|commands| {
                raw.cmd_bind_pipeline(commands, compute, self.pipeline);
                raw.cmd_bind_descriptor_sets(commands, compute, self.layout, 0, &[self.set], &[]);
                raw.cmd_dispatch(commands, groups, 1, 1);
            })?;
        }
        Ok(())
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let raw = self.device.raw();
        // SAFETY: every call has waited for its work.
        unsafe {
            raw.destroy_descriptor_pool(self.set_pool, None);
            raw.destroy_pipeline(self.pipeline, None);
            raw.destroy_pipeline_layout(self.layout, None);
            raw.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
