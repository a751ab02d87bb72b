//! `c = a + b` and a copy on pooled blocks, before and after a compaction.

use snugmem::vulkan::{VulkanDevice, VulkanSpan, VulkanStorage};
use snugmem::{ChunkedManager, Handle, MemoryHandle, MemoryManagement};

use super::runtime::{Result, Runtime};

const FLOATS: u32 = 100_000;
const BYTES: u64 = FLOATS as u64 * 4;

fn floats(value: impl Fn(f32) -> f32) -> Vec<u8> {
    (0..FLOATS)
        .flat_map(|i| value(i as f32).to_ne_bytes())
        .collect()
}

/// Runs the job, and gives the number of its four blocks that the compaction moved.
pub fn run(device: &VulkanDevice) -> Result<usize> {
    let mut runtime = Runtime::new(device)?;
    let mut manager = ChunkedManager::new(VulkanStorage::new(device)?)?;

    // Four tensors among many that are then freed, so that each is left alone in its chunk.
    let all = (0..64).map(|_| manager.reserve(BYTES, || ()));
    let all = all.collect::<std::result::Result<Vec<_>, _>>()?;
    let tensors = [10, 25, 40, 55].map(|index| all[index].clone());
    drop(all);

    // A span is good only until the next call that may move blocks.
    let spans = |manager: &mut ChunkedManager<_>| -> [VulkanSpan; 4] {
        tensors
            .each_ref()
            .map(|it: &Handle| manager.get(it.binding()))
    };
    let before = spans(&mut manager);
    let [a, b, c, d] = &before;
    // SAFETY: the four blocks are live and apart, and have one size.
    let sum = unsafe {
        runtime.upload(&floats(|i| i), a.descriptor())?;
        runtime.upload(&floats(|i| 2.0 * i), b.descriptor())?;
        runtime.add([a, b, c])?;
        runtime.copy(c.descriptor(), d.descriptor())?;
        runtime.download(d.descriptor())?
    };
    if sum != floats(|i| 3.0 * i) {
        return Err("the sum is wrong before the compaction".into());
    }

    let held = manager.stats().held_bytes;
    let compaction = manager.compact(u64::MAX, || ())?;
    println!(
        "moved {} blocks, and went from {held} bytes held to {}",
        compaction.moved_blocks,
        manager.stats().held_bytes
    );

    let after = spans(&mut manager);
    let [a, b, c, d] = &after;
    // SAFETY: as above.
    let (kept, sum) = unsafe {
        let kept = runtime.download(c.descriptor())?;
        runtime.add([a, d, c])?;
        runtime.add([b, c, d])?;
        runtime.copy(d.descriptor(), a.descriptor())?;
        (kept, runtime.download(a.descriptor())?)
    };
    if kept != floats(|i| 3.0 * i) || sum != floats(|i| 6.0 * i) {
        return Err("the sum is wrong after the compaction".into());
    }

    let place = |span: &VulkanSpan| (span.buffer(), span.offset());
    let pairs = before.iter().zip(&after);
    Ok(pairs.filter(|(old, new)| place(old) != place(new)).count())
}
