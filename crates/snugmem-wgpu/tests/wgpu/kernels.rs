//! Kernels and copies on blocks that move.

use snugmem::{Config, Handle, StorageId};
use snugmem_wgpu::WgpuPool;

use crate::gpu::{KIB, MIB, add_kernel, on_gpu, ramp};

const SIZE: u64 = 256 * KIB;

fn buffer_of(pool: &mut WgpuPool, block: &Handle) -> StorageId {
    pool.pin(block).unwrap().id()
}

/// Starts with `a` and `b` as ramps of 1 and 2, and runs `c = a + b; b = c` around a compaction.
fn add_and_copy_around_a_compaction(pool: &mut WgpuPool, access: &str, [a, b, c]: [&Handle; 3]) {
    let add = add_kernel(pool.device(), access);
    let step = |pool: &mut WgpuPool| {
        pool.dispatch(&add, &[a, b, c], [1; 3]).unwrap();
        pool.copy(c, b).unwrap();
    };
    let expect = |pool: &mut WgpuPool, sum| {
        for (block, step) in [(a, 1), (b, sum), (c, sum)] {
            assert!(pool.read(block).unwrap() == ramp(SIZE, step));
        }
    };
    step(pool);
    expect(pool, 3);

    let before = [a, b, c].map(|block| buffer_of(pool, block));
    step(pool);
    assert!(pool.compact(u64::MAX).unwrap().released_bytes > 0);
    let after = [a, b, c].map(|block| buffer_of(pool, block));
    let moved = before.iter().zip(after).filter(|(old, new)| *old != new);
    assert!(moved.count() >= 2, "{before:?} became {after:?}");
    expect(pool, 4);

    step(pool);
    expect(pool, 5);
}

#[test]
fn read_only_inputs_work_by_default_before_and_after_a_compaction() {
    on_gpu(|storage| {
        let mut pool = WgpuPool::new(storage).unwrap();
        drop([(); 3].map(|()| pool.reserve(SIZE + SIZE / 4).unwrap()));
        let [a, b, c] = [1, 2, 0].map(|step| pool.upload(&ramp(SIZE, step)).unwrap());
        add_and_copy_around_a_compaction(&mut pool, "read", [&a, &b, &c]);
        assert_eq!(pool.stats().held_bytes, 3 * SIZE);
    });
}

#[test]
fn shared_buffers_work_before_and_after_a_compaction() {
    on_gpu(|storage| {
        let mut pool = WgpuPool::with_shared_buffers(storage, Config::new()).unwrap();
        let mut fillers = Vec::new();
        let [a, b, c] = [1, 2, 0].map(|step| {
            fillers.extend([(); 7].map(|()| pool.reserve(SIZE).unwrap()));
            pool.upload(&ramp(SIZE, step)).unwrap()
        });
        drop(fillers);
        add_and_copy_around_a_compaction(&mut pool, "read_write", [&a, &b, &c]);
        assert_eq!(buffer_of(&mut pool, &b), buffer_of(&mut pool, &c));
    });
}

#[test]
fn read_only_inputs_in_a_shared_buffer_are_an_error() {
    on_gpu(|storage| {
        let mut pool = WgpuPool::with_shared_buffers(storage, Config::new()).unwrap();
        let add = add_kernel(pool.device(), "read");
        let [a, b, c] = [1, 2, 9].map(|step| pool.upload(&ramp(KIB, step)).unwrap());
        pool.dispatch(&add, &[&a, &b, &c], [1; 3]).unwrap();
        let error = pool.submit().unwrap_err().to_string();
        assert!(error.contains("conflicting usages"), "{error}");
        assert_eq!(pool.read(&c).unwrap(), ramp(KIB, 9));
    });
}

#[test]
fn a_pinned_block_stays_in_place() {
    on_gpu(|storage| {
        let mut pool = WgpuPool::new(storage).unwrap();
        drop(pool.reserve(SIZE + SIZE / 4).unwrap());
        let block = pool.reserve(SIZE).unwrap();
        let pinned = pool.pin(&block).unwrap();
        assert_eq!(pool.compact(u64::MAX).unwrap().moved_blocks, 0);
        drop(pinned);
        assert_eq!(pool.compact(u64::MAX).unwrap().moved_blocks, 1);
    });
}

/// The limit is tight, so requests move blocks and give buffers back under recorded work.
#[test]
fn random_work_at_the_limit_takes_effect_in_order() {
    for is_shared in [false, true] {
        on_gpu(|storage| {
            let make = if is_shared {
                WgpuPool::with_shared_buffers
            } else {
                WgpuPool::with_config
            };
            let mut pool = make(storage.clone(), Config::new().limit(4 * MIB)).unwrap();
            let mut state = 1u64;
            let mut random = |below: u64| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                (state >> 33) % below
            };
            let mut blocks: Vec<(Handle, u32)> = Vec::new();
            for step in 1..400 {
                while pool.stats().live_bytes > 3 * MIB + 256 * KIB {
                    let (block, step) = blocks.swap_remove(random(blocks.len() as u64) as usize);
                    if random(16) == 0 {
                        assert!(pool.read(&block).unwrap() == ramp(block.size(), step));
                    }
                }
                let size = 1 + random(100 * KIB);
                let source = pool.upload(&ramp(size, step)).unwrap();
                let target = pool.reserve(size).unwrap();
                pool.copy(&source, &target).unwrap();
                blocks.push((target, step));
            }
            for (block, step) in &blocks {
                assert!(pool.read(block).unwrap() == ramp(block.size(), *step));
            }
            let stats = pool.stats();
            let upheavals = if is_shared {
                stats.barriers
            } else {
                stats.device_releases
            };
            assert!(upheavals > 0, "{stats:?}");
            drop(pool);
            assert_eq!(storage.usage().held_bytes, 0);
        });
    }
}
