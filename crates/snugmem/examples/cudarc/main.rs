//! Computes `(a + b) * b` in pooled memory, with cudarc's copies, a kernel and cuBLAS.
//!
//! It needs an NVIDIA GPU and cuBLAS: `cargo run --example cudarc`.

use std::error::Error;

use cudarc::cublas::sys::{cublasOperation_t, is_culib_present};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use snugmem::cuda::{CudaBuffer, CudaDevice, CudaPinnedMemoryResource};
use snugmem::{Config, PagedPool, PooledMemoryResource};

/// The matrices are square, and stored by columns.
const SIDE: usize = 128;
const LEN: usize = SIDE * SIDE;

fn main() -> Result<(), Box<dyn Error>> {
    let device = CudaDevice::open(0)?;
    let context = device.context();
    let (copies, compute) = (context.new_stream()?, context.new_stream()?);
    device.add_stream(copies.clone())?;
    device.add_stream(compute.clone())?;
    let pool = PagedPool::new(device.clone())?;
    let pinned =
        PooledMemoryResource::over(CudaPinnedMemoryResource::new(&device)?, Config::new())?;

    let upload = |values: &[f32]| -> Result<_, Box<dyn Error>> {
        let mut staging = CudaBuffer::zeroed(&pinned, &copies, LEN)?;
        staging.copy_from_slice(values)?;
        let mut matrix = CudaBuffer::<f32, _>::zeroed(&pool, &copies, LEN)?;
        copies.memcpy_htod(&staging, &mut matrix)?;
        Ok(matrix) // `staging` is dropped here, and its pool keeps it until the copy has run
    };
    let download = |matrix: &CudaBuffer<f32, _>| -> Result<_, Box<dyn Error>> {
        let mut staging = CudaBuffer::zeroed(&pinned, &copies, LEN)?;
        copies.memcpy_dtoh(matrix, &mut staging)?;
        Ok(staging.to_vec()?)
    };

    // Small whole numbers keep every sum exact, in whatever order it is added up.
    let host_a: Vec<f32> = (0..LEN).map(|at| (at % 7) as f32).collect();
    let host_b: Vec<f32> = (0..LEN).map(|at| (at % 5) as f32 - 2.0).collect();
    let (a, b) = (upload(&host_a)?, upload(&host_b)?);

    let module = context.load_module(Ptx::from_src(include_str!("add.ptx")))?;
    let add = module.load_function("add_arrays")?;
    let mut sum = CudaBuffer::<f32, _>::zeroed(&pool, &compute, LEN)?;
    let count = LEN as u32;
    let mut launch = compute.launch_builder(&add);
    launch.arg(a.arg(&compute)?).arg(b.arg(&compute)?);
    launch.arg(sum.arg_mut(&compute)?).arg(&count);
    // SAFETY: these are the kernel's parameters, and each array has `count` elements.
    unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
    drop(a); // the pool knows that `compute` may still read it

    let host_sum: Vec<f32> = host_a.iter().zip(&host_b).map(|(a, b)| a + b).collect();
    expect("the kernel's sum", &download(&sum)?, &host_sum)?;

    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { is_culib_present() } {
        return Err("cuBLAS was not found: add its folder to the library search path".into());
    }
    let blas = CudaBlas::new(compute.clone())?;
    let mut product = CudaBuffer::<f32, _>::zeroed(&pool, &compute, LEN)?;
    // SAFETY: all three matrices have the shape that the configuration gives.
    unsafe { blas.gemm(square_product(), &sum, &b, &mut product) }?;
    expect(
        "cuBLAS's product",
        &download(&product)?,
        &multiply(&host_sum, &host_b),
    )?;

    let stats = pool.stats();
    println!(
        "{}: {} bytes live, {} held",
        device.name(),
        stats.live_bytes,
        stats.held_bytes
    );
    Ok(())
}

fn square_product() -> GemmConfig<f32> {
    let (side, as_is) = (SIDE as i32, cublasOperation_t::CUBLAS_OP_N);
    GemmConfig {
        transa: as_is,
        transb: as_is,
        m: side,
        n: side,
        k: side,
        alpha: 1.0,
        lda: side,
        ldb: side,
        beta: 0.0,
        ldc: side,
    }
}

fn multiply(left: &[f32], right: &[f32]) -> Vec<f32> {
    let term = |at: usize, k: usize| left[k * SIDE + at % SIDE] * right[at / SIDE * SIDE + k];
    (0..LEN)
        .map(|at| (0..SIDE).map(|k| term(at, k)).sum())
        .collect()
}

fn expect(what: &str, found: &[f32], expected: &[f32]) -> Result<(), String> {
    if found != expected {
        return Err(format!("{what} is wrong"));
    }
    println!("{what} is right");
    Ok(())
}
