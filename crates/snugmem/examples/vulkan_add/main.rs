//! Adds two tensors on a Vulkan device, compacts the pool, and adds again.
//!
//! Run it with `cargo run --example vulkan_add`.

mod job;
mod runtime;

use snugmem::vulkan::VulkanDevice;

fn main() -> runtime::Result {
    let device = VulkanDevice::open(0)?;
    println!("on {}", device.name());
    let moved = job::run(&device)?;
    println!("the sums are right, though {moved} of the 4 tensors moved between them");
    Ok(())
}
