//! Adds two vectors in pooled blocks, before and after a compaction moves one of them.

use snugmem_wgpu::{WgpuError, WgpuPool, WgpuStorage, wgpu};

const LEN: u32 = 1 << 20;
const SIZE: u64 = 4 * LEN as u64;

const ADD: &str = "
@group(0) @binding(0) var<storage, read> a: array<u32>;
@group(0) @binding(1) var<storage, read> b: array<u32>;
@group(0) @binding(2) var<storage, read_write> c: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    c[id.x] = a[id.x] + b[id.x];
}";

fn multiples_of(step: u32) -> Vec<u8> {
    (0..LEN).flat_map(|i| (i * step).to_le_bytes()).collect()
}

fn main() -> Result<(), WgpuError> {
    let mut pool = WgpuPool::new(WgpuStorage::open()?)?;
    let device = pool.device();
    println!("on {}", device.adapter_info().name);
    let add = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("add"),
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(ADD.into()),
        }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });

    // `a` reuses the buffer of this freed block, which is larger than it needs.
    drop(pool.reserve(SIZE + SIZE / 4)?);
    let a = pool.upload(&multiples_of(1))?;
    let b = pool.upload(&multiples_of(2))?;
    let c = pool.reserve(SIZE)?;
    pool.dispatch(&add, &[&a, &b, &c], [LEN / 64, 1, 1])?;
    assert!(pool.read(&c)? == multiples_of(3));
    println!(
        "c = a + b is right, with {} bytes held",
        pool.stats().held_bytes
    );

    let compaction = pool.compact(u64::MAX)?;
    println!("compaction moved {} bytes", compaction.moved_bytes);

    pool.copy(&c, &b)?;
    pool.dispatch(&add, &[&a, &b, &c], [LEN / 64, 1, 1])?;
    assert!(pool.read(&c)? == multiples_of(4));
    println!(
        "b = c, c = a + b is right, with {} bytes held",
        pool.stats().held_bytes
    );
    Ok(())
}
