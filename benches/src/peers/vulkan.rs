//! gpu-allocator and snugmem on one real Vulkan device, counted at `vkAllocateMemory`.

use std::sync::{Arc, Mutex, OnceLock};

use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan as peer;
use snugmem::vulkan::ash::{self, vk};
use snugmem::vulkan::{
    DeviceSetup, MemoryUse, VulkanAllocator, VulkanBlock, VulkanDevice, VulkanStorage,
};
use snugmem::{ChunkedManager, Handle, MemoryManagement};

use crate::Result;
use crate::meter::{Buffers, Meter};
use crate::replay::Allocator;

/// Driver calls are real here, and an allocator that makes many takes long.
const WARM_PASSES: usize = 1;

static DEVICE: OnceLock<VulkanDevice> = OnceLock::new();
/// The memory of the allocator that is being measured.
static MEMORY: Mutex<Option<Buffers<vk::DeviceMemory>>> = Mutex::new(None);

/// Opens the device for all the runs, and gives its name.
pub fn open() -> Result<&'static str> {
    let device = VulkanDevice::open(0)?;
    Ok(DEVICE.get_or_init(|| device).name())
}

fn real() -> &'static VulkanDevice {
    DEVICE.get().expect("the device has been opened")
}

/// The device, with its allocations and frees counted on `meter`.
fn metered(meter: &Arc<Meter>) -> ash::Device {
    fn count(change: impl FnOnce(&mut Buffers<vk::DeviceMemory>)) {
        change(MEMORY.lock().unwrap().as_mut().expect("there is a meter"));
    }

    unsafe extern "system" fn allocate_memory(
        device: vk::Device,
        info: *const vk::MemoryAllocateInfo<'_>,
        callbacks: *const vk::AllocationCallbacks<'_>,
        memory: *mut vk::DeviceMemory,
    ) -> vk::Result {
        // SAFETY: the arguments are those of the real call.
        unsafe {
            let result = (real().raw().fp_v1_0().allocate_memory)(device, info, callbacks, memory);
            if result == vk::Result::SUCCESS {
                count(|all| all.insert(*memory, (*info).allocation_size));
            }
            result
        }
    }

    unsafe extern "system" fn free_memory(
        device: vk::Device,
        memory: vk::DeviceMemory,
        callbacks: *const vk::AllocationCallbacks<'_>,
    ) {
        count(|all| all.remove(memory));
        // SAFETY: the arguments are those of the real call.
        unsafe { (real().raw().fp_v1_0().free_memory)(device, memory, callbacks) }
    }

    *MEMORY.lock().unwrap() = Some(Buffers::new(meter));
    let raw = real().raw();
    let counted = ash::DeviceFnV1_0 {
        allocate_memory,
        free_memory,
        ..raw.fp_v1_0().clone()
    };
    let later = (
        raw.fp_v1_1().clone(),
        raw.fp_v1_2().clone(),
        raw.fp_v1_3().clone(),
    );
    ash::Device::from_parts_1_3(raw.handle(), counted, later.0, later.1, later.2)
}

fn ours(meter: &Arc<Meter>) -> Result<VulkanDevice> {
    let (real, family) = (real(), real().queue_family().ok_or("there is no queue")?);
    let setup = DeviceSetup::new().queue(family, *real.lock_queue()?);
    let (instance, physical) = (real.instance(), real.physical_device());
    // SAFETY: the device is never closed, and only this thread uses its queue.
    Ok(unsafe { VulkanDevice::wrap(instance, physical, &metered(meter), setup) }?)
}

fn requirements(bytes: u64) -> vk::MemoryRequirements {
    vk::MemoryRequirements {
        size: bytes.max(1),
        alignment: 256,
        memory_type_bits: u32::MAX,
    }
}

pub struct GpuAllocator(peer::Allocator);

impl Allocator for GpuAllocator {
    const WARM_PASSES: usize = WARM_PASSES;
    type Block = peer::Allocation;

    fn new(meter: &Arc<Meter>, _streams: usize) -> Result<Self> {
        Ok(Self(peer::Allocator::new(&peer::AllocatorCreateDesc {
            instance: real().instance().clone(),
            device: metered(meter),
            physical_device: real().physical_device(),
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: Default::default(),
        })?))
    }

    fn allocate(&mut self, bytes: u64, _stream: usize) -> Result<Self::Block> {
        Ok(self.0.allocate(&peer::AllocationCreateDesc {
            name: "",
            requirements: requirements(bytes),
            location: MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme: peer::AllocationScheme::GpuAllocatorManaged,
        })?)
    }

    fn free(&mut self, block: Self::Block) {
        self.0.free(block).expect("the block is live");
    }
}

pub struct Unmoving(VulkanAllocator);

impl Allocator for Unmoving {
    const WARM_PASSES: usize = WARM_PASSES;
    type Block = VulkanBlock;

    fn new(meter: &Arc<Meter>, _streams: usize) -> Result<Self> {
        Ok(Self(VulkanAllocator::new(&ours(meter)?)))
    }

    fn allocate(&mut self, bytes: u64, _stream: usize) -> Result<VulkanBlock> {
        Ok(self.0.block(requirements(bytes), MemoryUse::DeviceLocal)?)
    }
}

pub struct Relocating(ChunkedManager<VulkanStorage>);

impl Allocator for Relocating {
    const WARM_PASSES: usize = WARM_PASSES;
    type Block = Handle;

    fn new(meter: &Arc<Meter>, _streams: usize) -> Result<Self> {
        Ok(Self(ChunkedManager::new(VulkanStorage::new(&ours(
            meter,
        )?)?)?))
    }

    fn allocate(&mut self, bytes: u64, _stream: usize) -> Result<Handle> {
        Ok(self.0.reserve(bytes, || ())?)
    }
}
