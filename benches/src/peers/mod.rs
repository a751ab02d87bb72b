//! The allocators that are compared. To add one, implement
//! [`Allocator`](crate::replay::Allocator) in a file here and list it below.

#[cfg(feature = "cubecl")]
mod cubecl;
mod offsets;
mod runtime;
mod sim;
mod snugmem;
#[cfg(feature = "vulkan")]
pub mod vulkan;

pub use runtime::RuntimeOnFake;
pub use sim::PoolOnSim;
use snugmem_trace::Trace;

use crate::Result;
use crate::replay::{Figures, measure};

pub struct Peer {
    pub name: &'static str,
    pub measure: fn(&Trace) -> Result<Figures>,
}

pub const PEERS: &[Peer] = &[
    Peer {
        name: "offset-allocator 0.2.0",
        measure: measure::<offsets::OffsetAllocator>,
    },
    Peer {
        name: "snugmem placement",
        measure: measure::<offsets::PlacementAlone>,
    },
    Peer {
        name: "snugmem PagedPool on sim",
        measure: measure::<PoolOnSim>,
    },
    #[cfg(feature = "cubecl")]
    Peer {
        name: "CubeCL 0.11.3",
        measure: measure::<cubecl::Streams>,
    },
    Peer {
        name: "snugmem ChunkedManager",
        measure: measure::<snugmem::Chunked>,
    },
    Peer {
        name: "snugmem ChunkedManager, no relocation",
        measure: measure::<snugmem::Unmoving>,
    },
    Peer {
        name: "snugmem PagedManager",
        measure: measure::<snugmem::Paged>,
    },
];

/// Those that run on a real device, once [`vulkan::open`] has opened it.
#[cfg(feature = "vulkan")]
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
