//! Typed buffers, and the pinned pool under queued copies.
//!
//! Each race runs twice. Without fences the same steps must corrupt the copy.

use snugmem::cuda::{CudaBuffer, CudaDevice, CudaPinnedMemoryResource, CudaResource};
use snugmem::{
    Allocation, Buffer, Config, Error, HostVisible, MemoryResource, PagedPool,
    PooledMemoryResource, ResourceId,
};

use crate::gpu::{Gpu, Lane, MIB};

/// Several buffers of this length share the smallest chunk, so no pool grows behind a gate.
const LEN: usize = 256 << 10;
const OLD: u8 = 1;
const NEW: u8 = 2;

/// Pinned memory that hides its fences, so that a pool over it reuses blocks at once.
struct Unfenced(CudaPinnedMemoryResource);

// SAFETY: its allocations are those of the resource within.
unsafe impl MemoryResource for Unfenced {
    const IS_HOST_ACCESSIBLE: bool = true;
    const IS_DEVICE_ACCESSIBLE: bool = true;

    fn allocate(&self, bytes: u64, alignment: u64) -> Result<Allocation, Error> {
        self.0.allocate(bytes, alignment)
    }
    unsafe fn deallocate(&self, at: Allocation, bytes: u64, alignment: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise holds for the resource within.
        unsafe { self.0.deallocate(at, bytes, alignment) }
    }
    fn id(&self) -> ResourceId {
        self.0.id()
    }
}

// SAFETY: this breaks the rule on fences on purpose. A gate keeps the host's writes and the
// device's reads apart in time, and the memory outlives both.
unsafe impl CudaResource for Unfenced {
    type Kind = HostVisible;

    fn cuda_device(&self) -> CudaDevice {
        self.0.cuda_device()
    }
}

fn pinned(gpu: &Gpu) -> CudaPinnedMemoryResource {
    CudaPinnedMemoryResource::new(&gpu.device).unwrap()
}

fn pooled<R: MemoryResource>(resource: R) -> PooledMemoryResource<R> {
    PooledMemoryResource::over(resource, Config::new()).unwrap()
}

fn filled<R: CudaResource<Kind = HostVisible>>(
    pool: R,
    lane: &Lane,
    byte: u8,
) -> CudaBuffer<u8, R> {
    let mut buffer = CudaBuffer::zeroed(pool, &lane.cuda, LEN).unwrap();
    buffer.copy_from_slice(&vec![byte; LEN]).unwrap();
    buffer
}

fn on_device(gpu: &Gpu, lane: &Lane) -> CudaBuffer<u8, PagedPool<CudaDevice>> {
    let pool = PagedPool::new(gpu.device.clone()).unwrap();
    let buffer = CudaBuffer::zeroed(pool, &lane.cuda, LEN).unwrap();
    lane.finish();
    buffer
}

/// Frees a block that a stalled copy has yet to read, and fills the next. Gives the byte that the
/// copy then delivered.
fn race(gpu: &Gpu, source: impl CudaResource<Kind = HostVisible>, on_own_stream: bool) -> u8 {
    let (pool, slow, other) = (pooled(source), gpu.lane(), gpu.lane());
    let owner = if on_own_stream { &slow } else { &other };
    let mut target = on_device(gpu, &slow);
    let _keeps_the_chunk = filled(&pool, owner, 0);
    let old = filled(&pool, owner, OLD);

    let gate = slow.stall();
    slow.cuda.memcpy_htod(&old, &mut target).unwrap();
    drop(old);
    let _new = filled(&pool, owner, NEW);
    drop(gate);

    assert_eq!(gpu.verdict(), None);
    let delivered = slow.cuda.clone_dtoh(&target).unwrap();
    assert!(delivered.iter().all(|&byte| byte == delivered[0]));
    delivered[0]
}

#[test]
fn a_pinned_block_is_kept_for_a_copy_on_its_own_stream() {
    let Some(gpu) = Gpu::open() else { return };
    assert_eq!(race(&gpu, pinned(&gpu), true), OLD);
    assert_eq!(race(&gpu, Unfenced(pinned(&gpu)), true), NEW);
}

#[test]
fn a_pinned_block_is_kept_for_a_copy_on_another_stream() {
    let Some(gpu) = Gpu::open() else { return };
    assert_eq!(race(&gpu, pinned(&gpu), false), OLD);
    assert_eq!(race(&gpu, Unfenced(pinned(&gpu)), false), NEW);
}

#[test]
fn the_pinned_pool_does_not_round_to_a_power_of_two() {
    let Some(gpu) = Gpu::open() else { return };
    let pool = pooled(pinned(&gpu));
    let _buffer = Buffer::new(&pool, 65 * MIB, 1).unwrap();
    let held = pool.stats().held_bytes;
    assert!((65 * MIB..=66 * MIB).contains(&held), "it holds {held}");
}

#[test]
fn another_stream_and_then_the_host_wait_for_the_writer() {
    let Some(gpu) = Gpu::open() else { return };
    let (pool, slow, fast) = (pooled(pinned(&gpu)), gpu.lane(), gpu.lane());
    let (source, mut result) = (filled(&pool, &slow, NEW), filled(&pool, &fast, OLD));
    let mut middle = on_device(&gpu, &slow);

    let gate = slow.stall();
    slow.cuda.memcpy_htod(&source, &mut middle).unwrap();
    fast.cuda.memcpy_dtoh(&middle, &mut result).unwrap();
    let opener = std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        drop(gate);
    });
    assert!(result.to_vec().unwrap() == [NEW; LEN]);
    opener.join().unwrap();
    assert_eq!(gpu.verdict(), None);
}

#[test]
fn a_stream_that_was_not_added_copies_but_cannot_launch_or_allocate() {
    let Some(gpu) = Gpu::open() else { return };
    let (lane, stranger) = (gpu.lane(), gpu.device.context().new_stream().unwrap());
    let mut buffer = on_device(&gpu, &lane);
    let source = filled(pinned(&gpu), &lane, NEW);
    stranger.memcpy_htod(&source, &mut buffer).unwrap();
    assert!(lane.cuda.clone_dtoh(&buffer).unwrap() == [NEW; LEN]);

    let refusal = buffer.arg(&stranger).unwrap_err();
    assert!(refusal.to_string().contains("has not been added"));
    let outcome = CudaBuffer::<u8, _>::zeroed(pinned(&gpu), &stranger, 1);
    assert_eq!(outcome.unwrap_err(), refusal);
}

#[test]
fn a_reused_block_is_zeroed_and_odd_lengths_are_handled() {
    let Some(gpu) = Gpu::open() else { return };
    let (pool, lane) = (PagedPool::new(gpu.device.clone()).unwrap(), gpu.lane());
    let zeroed = |len| CudaBuffer::<u32, _>::zeroed(&pool, &lane.cuda, len);
    for _ in 0..2 {
        let mut buffer = zeroed(3).unwrap();
        assert_eq!(lane.cuda.clone_dtoh(&buffer).unwrap(), [0; 3]);
        lane.cuda.memcpy_htod(&[7; 3], &mut buffer).unwrap();
    }
    assert!(zeroed(0).unwrap().is_empty());
    assert!(zeroed(usize::MAX / 4 + 2).is_err());
    assert!(
        filled(pinned(&gpu), &lane, 0)
            .copy_from_slice(&[1])
            .is_err()
    );
}
