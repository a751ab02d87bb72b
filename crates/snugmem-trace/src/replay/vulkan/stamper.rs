//! The shader that writes and checks blocks on the device, and its batches of work.

use std::io::Cursor;

use snugmem::vulkan::ash::{self, vk};
use snugmem::vulkan::{DeviceSetup, MemoryUse, VulkanAllocator, VulkanBuffer, VulkanDevice};
use snugmem::{DriverError, Error, IoError};

const SHADER: &[u8] = include_bytes!("stamp.spv");
const GROUP_SIZE: u32 = 128;
const WORD: u64 = 4;
/// Words from one stamp to the next: 64 KiB. A block up to this size is filled whole.
const STRIDE: u32 = 16 << 10;
/// Words in a stamp.
const STAMP: u32 = 16;

/// The shader's push constants, in its order.
type Constants = [u32; 10];

/// A fill or a check of one block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) address: u64,
    pub(super) marks: Marks,
    pub(super) is_check: bool,
}

/// Which words of a block carry what. They stay the same if the block moves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Marks {
    tag: u32,
    words: u32,
    /// The first word at a multiple of the stride in the block's first buffer. Two blocks that
    /// share a stride of memory so write over each other's stamp, wherever they start.
    phase: u32,
}

impl Marks {
    /// For a block that is filled at `offset` in its buffer. A pool rounds sizes up, so a short
    /// last word is the block's own in full.
    pub(super) fn new(tag: u64, offset: u64, size: u64) -> Result<Self, IoError> {
        let too_large = |_| IoError::Unsupported("verifying a block of 8 GiB, or 4 billion blocks");
        Ok(Self {
            tag: tag.try_into().map_err(too_large)?,
            words: i32::try_from(size.div_ceil(WORD))
                .map_err(too_large)?
                .cast_unsigned(),
            phase: ((offset / WORD).wrapping_neg() % u64::from(STRIDE)) as u32,
        })
    }

    /// The first word, the length and the count of each series of runs.
    fn series(self) -> Vec<(u32, u32, u32)> {
        if self.words <= STRIDE {
            return vec![(0, self.words, 1)];
        }
        let stamps = (self.words - self.phase).div_ceil(STRIDE);
        let ends = [0, self.words - STAMP].map(|first| (first, STAMP, 1));
        vec![ends[0], (self.phase, STAMP, stamps), ends[1]]
    }
}

/// A word that was not as it had been written.
pub(super) struct Damage {
    pub(super) tag: u64,
    pub(super) offset: u64,
}

pub(super) struct Stamper {
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    report: VulkanBuffer,
    device: VulkanDevice,
}

impl Stamper {
    pub(super) fn new(device: &VulkanDevice) -> Result<Self, IoError> {
        if !device.has_device_addresses() {
            return Err(IoError::Unsupported(
                "buffer addresses, which verification needs",
            ));
        }
        let (raw, setup) = (device.raw(), DeviceSetup::new().device_addresses(true));
        // A second handle has its own count, which keeps the report out of the replay's figures.
        // SAFETY: the device has addresses, and the stamper drops the report before the device.
        let apart =
            unsafe { VulkanDevice::wrap(device.instance(), device.physical_device(), raw, setup) }?;
        let usage =
            vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
        let made = VulkanAllocator::new(&apart).buffer(2 * WORD, usage, MemoryUse::Download);
        let mut stamper = Self {
            layout: vk::PipelineLayout::null(),
            pipeline: vk::Pipeline::null(),
            report: made.map_err(refused)?,
            device: device.clone(),
        };
        stamper.report.write(0, &[0; 8]).map_err(refused)?;
        stamper.build_pipeline().map_err(|result| {
            IoError::Driver(DriverError::new(format!(
                "making a pipeline gave {result:?}"
            )))
        })?;
        Ok(stamper)
    }

    fn build_pipeline(&mut self) -> Result<(), vk::Result> {
        let device = self.device.raw();
        let code = ash::util::read_spv(&mut Cursor::new(SHADER)).expect("the shader is SPIR-V");
        let constants = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(size_of::<Constants>() as u32)];
        let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&constants);
        // SAFETY: the shader needs only Vulkan 1.2, addresses and these constants.
        unsafe {
            self.layout = device.create_pipeline_layout(&layout, None)?;
            let module = vk::ShaderModuleCreateInfo::default().code(&code);
            let module = device.create_shader_module(&module, None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage)
                .layout(self.layout);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            self.pipeline = made.map_err(|(_, result)| result)?[0];
        }
        Ok(())
    }

    /// Runs the jobs in order, in one submission, and gives the first damage found so far.
    ///
    /// # Safety
    ///
    /// Each job's block lies in a buffer that lives until this returns.
    pub(super) unsafe fn run(&self, jobs: &[Job]) -> Result<Option<Damage>, IoError> {
        use vk::AccessFlags as Access;
        let (device, stage) = (self.device.raw(), vk::PipelineStageFlags::COMPUTE_SHADER);
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(Access::SHADER_WRITE)
            .dst_access_mask(Access::SHADER_READ | Access::SHADER_WRITE)];
        // SAFETY: the shader stays within each job's block and the report. Where two series of
        // one job meet, they write the same values.
        unsafe {
            self.device.run(|commands| {
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, self.pipeline);
                for job in jobs {
                    self.dispatch(commands, job);
                    let flags = vk::DependencyFlags::empty();
                    device.cmd_pipeline_barrier(commands, stage, stage, flags, &barrier, &[], &[]);
                }
            })?;
        }
        let mut report = [[0; WORD as usize]; 2];
        (self.report.read(0, report.as_flattened_mut())).map_err(refused)?;
        let [tag, word] = report.map(|bytes| u64::from(u32::from_ne_bytes(bytes)));
        let offset = word * WORD;
        Ok((tag != 0).then_some(Damage { tag, offset }))
    }

    /// # Safety
    ///
    /// `commands` is recording, with the pipeline bound.
    unsafe fn dispatch(&self, commands: vk::CommandBuffer, job: &Job) {
        let halves = |address: u64| (address as u32, (address >> 32) as u32);
        let report = self.report.device_address().filter(|_| job.is_check);
        let (block, report) = (halves(job.address), halves(report.unwrap_or(0)));
        let Marks { tag, words, .. } = job.marks;
        for (first, run, runs) in job.marks.series() {
            let constants: Constants = [
                block.0, block.1, report.0, report.1, tag, first, STRIDE, run, runs, words,
            ];
            let bytes = constants.map(u32::to_ne_bytes);
            let (device, stage) = (self.device.raw(), vk::ShaderStageFlags::COMPUTE);
            // SAFETY: the layout has these constants, and the largest block needs 16,384 groups.
            unsafe {
                device.cmd_push_constants(commands, self.layout, stage, 0, bytes.as_flattened());
                device.cmd_dispatch(commands, (run * runs).div_ceil(GROUP_SIZE), 1, 1);
            }
        }
    }
}

impl Drop for Stamper {
    fn drop(&mut self) {
        // SAFETY: `run` has waited for the work that used them. Either may be null.
        unsafe {
            self.device.raw().destroy_pipeline(self.pipeline, None);
            self.device.raw().destroy_pipeline_layout(self.layout, None);
        }
    }
}

fn refused(error: Error) -> IoError {
    match error {
        Error::Device(error) => error,
        other => IoError::Driver(DriverError::new(other.to_string())),
    }
}
