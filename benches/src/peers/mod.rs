//! The allocators that are compared. To add one, implement
//! [`Allocator`](crate::replay::Allocator) in a file here and list it below.

mod cubecl;
mod snugmem;
pub mod vulkan;

use snugmem_trace::Trace;

use crate::Result;
use crate::replay::{Figures, measure};

pub struct Peer {
    pub name: &'static str,
    pub measure: fn(&Trace) -> Result<Figures>,
}

pub const PEERS: &[Peer] = &[
    Peer {
        name: "CubeCL 0.11.3",
        measure: measure::<cubecl::Streams>,
    },
    Peer {
        name: "snugmem chunked",
        measure: measure::<snugmem::Chunked>,
    },
    Peer {
        name: "snugmem chunked, no relocation",
        measure: measure::<snugmem::Unmoving>,
    },
    Peer {
        name: "snugmem paged",
        measure: measure::<snugmem::Paged>,
    },
];

/// Those that run on a real device, once [`vulkan::open`] has opened it.
pub const VULKAN_PEERS: &[Peer] = &[
    Peer {
        name: "gpu-allocator 0.28.0",
        measure: measure::<vulkan::GpuAllocator>,
    },
    Peer {
        name: "snugmem VulkanAllocator",
        measure: measure::<vulkan::Unmoving>,
    },
    Peer {
        name: "snugmem VulkanStorage, relocating",
        measure: measure::<vulkan::Relocating>,
    },
];
