//! The Vulkan back end on a real driver. The binary needs no files, so it can run on any machine.
#![cfg(feature = "vulkan")]

mod allocator;
mod conformance;
mod device;
mod gpu;
#[path = "../../examples/vulkan_add/job.rs"]
mod job;
#[path = "../../../snugmem-trace/src/require.rs"]
mod require;
#[path = "../../examples/vulkan_add/runtime.rs"]
mod runtime;
