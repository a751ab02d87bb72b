//! A program on cudarc that knows nothing of snugmem, to run with and without `snugmem run`.
//!
//! It needs an NVIDIA GPU: `cargo run --example on_cudarc`.

use cudarc::driver::{CudaContext, DriverError};

fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    let streams = [
        context.default_stream(),
        context.new_stream()?,
        context.new_stream()?,
    ];
    let mut values = streams[0].clone_htod(&Vec::from_iter(0..1_000_000u32))?;
    // Each step copies the values to the end of a longer array, on another stream.
    for (step, stream) in (1..100).zip(streams.iter().cycle()) {
        let added = step * 1009;
        let mut longer = stream.alloc_zeros::<u32>(values.len() + added)?;
        stream.memcpy_dtod(&values, &mut longer.slice_mut(added..))?;
        values = longer;
    }
    let values = streams[0].clone_dtoh(&values)?;
    context.synchronize()?;
    let weighted = (0u64..)
        .zip(values)
        .map(|(at, value)| at * u64::from(value));
    println!("{}", weighted.fold(0, u64::wrapping_add));
    Ok(())
}
